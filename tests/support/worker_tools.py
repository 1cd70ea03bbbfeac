"""Drives the transformers worker's own classes on small random models. Runs in the engine's environment."""

import gc
import json
import random
import sys
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers import AutoConfig, AutoModelForCausalLM

sys.path.append(str(Path(__file__).parents[2] / "launcher"))

from workers.openai_api.parameters import Sampling
from workers.transformers_engine.packed import PackedModel
from workers.transformers_engine.scheduler import WORKER_STEP_TOKENS, Chunk
from workers.transformers_engine.serial import SerialRunner


def build(config):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).eval()


def read_in_chunks(packed, sequence_id, length):
    for start in range(0, length, WORKER_STEP_TOKENS):
        packed.forward([Chunk(sequence_id, start, [5] * min(WORKER_STEP_TOKENS, length - start))])


def generate_alone(model, length):
    sequence = SimpleNamespace(
        tokens=[5] * length, prompt=SimpleNamespace(image_inputs={}), max_tokens=2, sampling=Sampling()
    )
    sequence.random, sequence.ended = random.Random(0), False
    sequence.matcher, sequence.is_scoring, sequence.is_unread = None, False, False
    sequence.accept, sequence.finish = lambda sampled: sequence.tokens.append(sampled.token), lambda _: None
    SerialRunner(model)._generate(sequence)


def peaks(cases):
    """For each config, context and cache: whether it batches, and the most bytes in tensors besides weights."""
    found = []
    for config, context, capacity in cases:
        model = build(config)
        gc.collect()  # Or the last model's bytes would be taken off this one's.
        with torch.profiler.profile(profile_memory=True) as profile:
            # The backend rules out rope that depends on the length, which a short trial would pass.
            packed = (
                None if "rope_parameters" in config else PackedModel.if_possible(model, context, capacity)
            )
            if packed:
                read_in_chunks(packed, 0, context)
            else:
                generate_alone(model, context - 2)
        events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        found.append([packed is not None, max(accumulate(changes))])
        if packed:
            packed._cache.discard()
    return found


def worst_error_in_a_crowd(config, capacity):
    """Sequences join, grow and leave at random. Each step's logits are compared with the model's own."""
    model, alone, dice = build(config), build(config), random.Random(0)
    packed, running, worst = PackedModel.if_possible(model, capacity, capacity), {}, 0.0
    for step in range(150):
        new = {sequence_id: [dice.randrange(100)] for sequence_id in running}
        if dice.random() < 0.15 or not running:
            running[step], new[step] = [], dice.choices(range(100), k=dice.choice([2, 20, 120]))
        while sum(len(running[key]) + len(new[key]) for key in running) > capacity:
            leaving = dice.choice(list(running))
            packed.release(leaving, failed=dice.random() < 0.5)
            del running[leaving], new[leaving]
        logits = packed.forward([Chunk(key, len(running[key]), new[key]) for key in running])
        for key, row in zip(running, logits, strict=True):
            running[key] += new[key]
            worst = max(worst, float((row - alone(torch.tensor([running[key]])).logits[0, -1]).abs().max()))
    return worst


def lone_request(config, capacity):
    """The slots that a request reads once its neighbours have left, and the memory that the cache then takes."""
    model, read, attention = build(config), [], sys.modules["workers.transformers_engine.shared_cache"]
    read_in_chunks(
        PackedModel.if_possible(build(config), 512, 512), 0, 300
    )  # So that torch's own pages are in.
    before = psutil.Process().memory_info().rss
    packed = PackedModel.if_possible(model, 512, capacity)
    for sequence_id in range(3):
        read_in_chunks(packed, sequence_id, 300)
    for length in range(300, 340):
        packed.forward([Chunk(sequence_id, length, [5]) for sequence_id in range(3)])
    packed.release(1, failed=False)
    packed.release(2, failed=False)
    kernel = attention.scaled_dot_product_attention
    attention.scaled_dot_product_attention = lambda *given, **more: (
        read.append(given[1]) or kernel(*given, **more)
    )
    packed.forward([Chunk(0, 340, [5])])
    return {"slots": read[0].shape[2], "bytes": psutil.Process().memory_info().rss - before}


class OneDeviceAtATime(torch.overrides.TorchFunctionMode):
    """Refuses what two cards would. The meta device is more lenient."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        given = torch.utils._pytree.tree_leaves((arguments, options))
        devices = {value.device for value in given if torch.is_tensor(value) and value.dim()}
        assert len(devices) < 2, f"{function} mixes devices"
        return function(*arguments, **(options or {}))


def logits_on_two_devices(config):
    """With accelerate's hooks as on two cards: the CPU is the first, and the meta device the second."""
    model = build(config)
    packed = PackedModel.if_possible(model, 64, 64)
    packed._cache.discard()  # The trial put every layer's cache on the CPU.
    add_hook_to_module(model, AlignDevicesHook("cpu"))
    for module in (model.model.layers[-1], model.model.norm, model.lm_head):
        add_hook_to_module(module.to("meta"), AlignDevicesHook("meta"))
    with OneDeviceAtATime():
        packed.forward([Chunk(0, 0, [5] * 4), Chunk(1, 0, [5] * 3)])
        packed.release(0, failed=True)
        logits = packed.forward([Chunk(1, 3, [5]), Chunk(2, 0, [5] * 3)])
    return [logits.device.type, *logits.shape]


if __name__ == "__main__":
    torch.set_num_threads(1)  # The models are too small to gain from more.
    with torch.inference_mode():
        print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
