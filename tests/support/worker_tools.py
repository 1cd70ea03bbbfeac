"""Drives the transformers worker's own classes on small random models. Runs in the engine's environment."""

# ruff: noqa: E402
import gc
import json
import os
import random
import sys
import tempfile
from array import array
from itertools import accumulate, count
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import check_device_map
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForTextEncoding,
)

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))

from launcher.workers.importing import BarePackageFinder

sys.meta_path.insert(0, BarePackageFinder(ROOT / "backends"))

from stoker_backend.transformers.workers import attention, linear
from stoker_backend.transformers.workers.batching.packed import PackedModel
from stoker_backend.transformers.workers.batching.scheduler import STEP_TOKENS, Chunk, Scheduler
from stoker_backend.transformers.workers.device_map import even_device_map
from stoker_backend.transformers.workers.encoder_decoder import EncoderDecoderRunner
from stoker_backend.transformers.workers.heads import vector_head
from stoker_backend.transformers.workers.loading import _placement
from stoker_backend.transformers.workers.pooling_runner import PoolingRunner
from stoker_backend.transformers.workers.serial import SerialRunner
from stoker_backend.transformers.workers.threads import follow_free_cores

from launcher.workers.openai_api.batches import Input
from launcher.workers.openai_api.parameters import Sampling
from launcher.workers.openai_api.prompts import Prompt
from launcher.workers.openai_api.sequence import Events, Sequence, WaitingQueue


def build(config):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).eval()


def read_in_chunks(packed, sequence_id, length):
    for start in range(0, length, STEP_TOKENS):
        packed.forward([Chunk(sequence_id, start, [5] * min(STEP_TOKENS, length - start))])


def request(tokens, max_tokens=4, scores=False):
    """A real sequence, whose text is always empty."""
    parameters = SimpleNamespace(
        sampling=Sampling(temperature=0, logprobs=0),
        ignore_eos=True,
        stream=False,
        stop=(),
        stop_token_ids=(),
        cache_salt="",
    )
    return Sequence(
        0,
        Prompt(list(tokens), echo="" if scores else None),
        parameters,
        max_tokens=max_tokens,
        eos=(),
        prompt_builder=SimpleNamespace(decode=lambda *_, **__: "", has_encoder=False),
        continues_text=False,
        matcher=None,
        events=Events(),
    )


def error_of(sequence, model):
    """How far its log-probabilities are from the model's own, or its tokens from the likeliest."""
    sampled = [each for each in sequence._events.get().sampled_tokens if each.logprob is not None]
    logprobs = model(torch.tensor([sequence.tokens[:-1]])).logits[0].log_softmax(-1)
    assert len(sampled) == (len(logprobs) if sequence.prompt.echo is not None else sequence.generated)
    pairs = list(zip(sampled, logprobs[-len(sampled) :], strict=True))
    errors = [row[each.token] - each.logprob for each, row in pairs]
    errors += [row.max() - row[each.token] for each, row in pairs[-sequence.generated :]]
    return float(torch.stack(errors).abs().nan_to_num(1).max())


class Batching:
    """A scheduler that counts the tokens that it computes, on a cache whose unwritten slots are NaN."""

    def __init__(self, model, capacity, concurrency=8):
        self.packed, self.queue = PackedModel.if_possible(model, capacity, capacity), WaitingQueue()
        self.scheduler = Scheduler(self.packed, capacity, concurrency, self.packed.cache)
        self.computed = 0
        model.register_forward_pre_hook(self._count, with_kwargs=True)
        for keys, values in self.packed.cache._layers:
            keys[:] = values[:] = torch.nan

    def _count(self, model, arguments, keywords):
        self.computed += keywords["input_ids"].numel()

    def finish(self, *sequences):
        """The tokens that were computed, and those that each found in the cache."""
        self.computed = 0
        self.queue.submit(list(sequences))
        while not all(sequence.ended for sequence in sequences):
            self.scheduler.advance(self.queue)
        return [self.computed, *(sequence.cached_tokens for sequence in sequences)]


def peak_of(profile):
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def batch_peaks(cases):
    """For each config, context and batch: the most bytes in tensors besides weights. No batch: it generates."""
    found = []
    for config, context, batch_tokens in cases:
        config = AutoConfig.for_model(**config)
        if batch_tokens:
            model = (AutoModelForTextEncoding if config.is_encoder_decoder else AutoModel).from_config(config)
            pooling = {"modes": ["mean", "max"], "dense": [], "normalize": True, "dimensions": 8}
            tokenizer = SimpleNamespace(pad_token_id=0, encode=lambda _: [5])
            pooler = PoolingRunner(model.eval(), vector_head(pooling, Path(), "cpu"), tokenizer)
        else:
            runner = EncoderDecoderRunner(AutoModelForSeq2SeqLM.from_config(config).eval())
        gc.collect()
        with torch.profiler.profile(profile_memory=True) as profile:
            for longest in (context, min(context, batch_tokens // 2)) if batch_tokens else ():
                lengths = range(longest, 0, -1)[: max(1, batch_tokens // longest)]
                pooler.compute([Input(array("i", [5] * length)) for length in lengths])
            if not batch_tokens:
                runner.answer(request([5] * context, 2))
        found.append(peak_of(profile))
    return found


def peaks(cases):
    """For each config, context, cache and way to read: whether it batches, and the most bytes in tensors besides weights."""
    found = []
    for config, context, capacity, in_chunks in cases:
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
                SerialRunner(model, STEP_TOKENS if in_chunks else None).answer(
                    request([5] * (context - 2), 2)
                )
        found.append([packed is not None, peak_of(profile)])
        if packed:
            packed.cache.discard()
    return found


def crowd(config, capacity, seed):
    """Requests branch off earlier ones, score, fail and leave at random, in a cache that is too small."""
    model, alone, dice, poison = build(config), build(config), random.Random(seed), 999
    model.get_input_embeddings().weight[poison] = torch.nan
    model.lm_head.weight[poison] = alone.lm_head.weight[poison] = 0  # so that it is never the likeliest
    engine, sent, left = Batching(model, capacity, 5), [request([1])], []
    engine.finish(*sent)
    for step in count():
        is_idle = all(sequence.ended for sequence in sent)
        if is_idle and step > 250:
            break
        for _ in range(dice.choice([1, 1, 3]) if step <= 250 and (is_idle or dice.random() < 0.08) else 0):
            start = [token for token in dice.choice(sent[-6:]).tokens if token != poison]
            start = start[: dice.choice([0, dice.randrange(len(start) + 1), len(start), len(start)])]
            more = dice.choices(range(100), k=dice.choice([0, 2, 20, 120])) + [poison] * (dice.random() < 0.1)
            tokens = (start + more)[: capacity - 50] or [7]
            sent.append(request(tokens, dice.choice([1, 5, 50]), scores=dice.random() < 0.15))
            engine.queue.submit(sent[-1:])
        engine.scheduler.advance(engine.queue)
        if dice.random() < 0.03 and not (leaving := dice.choice(sent[-4:])).ended:
            leaving.ended = True
            left.append(leaving)
    stayed = [sequence for sequence in sent if sequence not in left]
    return {
        "error": max(error_of(sequence, alone) for sequence in stayed if not sequence.failed),
        "only the poisoned failed": all(each.failed == (poison in each.prompt.tokens) for each in stayed),
        "reused": sum(bool(sequence.cached_tokens) for sequence in stayed) > 5,
    }


def savings(config):
    engine, system, found = Batching(build(config), 1024), list(range(100, 400)), {}
    users = [request([*system, user, 5, 5], 4) for user in range(3)]
    found["together"] = engine.finish(*users[:2])
    found["afterwards"] = engine.finish(users[2])
    found["later turn"] = engine.finish(request([*users[1].tokens, 6, 6], 1))
    found["scored"] = engine.finish(request(users[1].prompt.tokens, 1, scores=True))
    old, new = [7] * 400, [8] * 400
    for tokens in (old, new, old, [9] * 296):
        engine.finish(request(tokens, 1))
    found["used last"] = engine.finish(request(old, 1))
    found["used first"] = engine.finish(request(new, 1))
    found["whole cache"] = engine.finish(request([10] * 1020, 4))
    spoilt = request([11] * 100 + [999] + [11] * 400)
    engine.packed._model.get_input_embeddings().weight[999] = torch.nan
    engine.queue.submit([spoilt])
    engine.scheduler.advance(engine.queue)
    spoilt.ended = True
    found["after a NaN"] = engine.finish(request([11] * 100, 1))[1:]
    return found


def reading(config, capacity):
    """The slots that a step's tokens read, the calls that it takes, and the memory that the cache takes."""
    model, read = build(config), []
    # So that torch's own pages are in.
    read_in_chunks(PackedModel.if_possible(build(config), 512, 512), 0, 300)
    before = psutil.Process().memory_info().rss
    packed, lengths = PackedModel.if_possible(model, 2048, capacity), [20, 1500, 30, 300, 40, 1000]
    for sequence_id, length in enumerate(lengths):
        read_in_chunks(packed, sequence_id, length)
    kernel = attention.scaled_dot_product_attention

    def counted(rows, keys, *more, **options):
        read.append(rows.shape[:3].numel() * keys.shape[2] // config["num_attention_heads"])
        return kernel(rows, keys, *more, **options)

    attention.scaled_dot_product_attention = counted
    packed.forward([Chunk(sequence_id, lengths[sequence_id], [5]) for sequence_id in (0, 2, 4, 3, 5)])
    attention.scaled_dot_product_attention = kernel
    calls = len(read) // config["num_hidden_layers"]
    return {"slots": read[:calls], "bytes": psutil.Process().memory_info().rss - before}


def turns_alone(config, forgets=False):
    """The cached tokens of a first turn, a later one, another user and one with an image; the worst error."""
    model, alone = build(config), build(config)
    if forgets:  # its past, when it is given two tokens at once

        def forget(module, arguments, options):
            if (states := options["hidden_states"]).shape[1] == 2:
                return (), {"hidden_states": states}
            return None

        model.model.layers[0].conv.register_forward_pre_hook(forget, with_kwargs=True)
    runner, sent = SerialRunner(model), [request(range(100, 140))]
    runner.answer(sent[0])
    sent += [request([*sent[0].tokens, 6, 7, 8]), request([*range(100, 130), 9, 9]), request(range(100, 130))]
    sent[-1].prompt.image_inputs["attention_mask"] = torch.ones(1, 30, dtype=torch.long)
    for sequence in sent[1:]:
        runner.answer(sequence)
    return [*(each.cached_tokens for each in sent), max(error_of(each, alone) for each in sent) < 1e-4]


def widened(config):
    """As on a CPU without float16, for each runner: the worst error, and the dtypes of a last token's attention."""
    attention.multiplies_natively = linear.multiplies_natively = lambda _: False
    attention.WIDENED_VALUES = 3000  # One head at a time, but for the shortest.
    kernel, dtypes, found = attention.scaled_dot_product_attention, [], []
    attention.scaled_dot_product_attention = lambda rows, *more, **options: (
        dtypes.append(str(rows.dtype)) or kernel(rows, *more, **options)
    )
    for is_batched in (True, False):
        model, exact = build(config).half(), build(config).half().float()
        linear.speed_up_on_cpu(model, torch.float16)
        sent = [request(range(length, 2 * length), length // 50 + 4) for length in (5, 30, 40, 300)]
        if is_batched:
            Batching(model, 512).finish(*sent)
        else:
            list(map(SerialRunner(model).answer, sent))
        found.append([dtypes[-1], max(error_of(each, exact) for each in sent)])
    attention.scaled_dot_product_attention = torch.nn.functional.scaled_dot_product_attention = kernel
    return found


def widened_tiles():
    """The dtype of each call for three tiles in float16, and the worst error."""
    query, key, value = torch.randn(3, 3, 4, 20, 16).half()
    kernel, dtypes = attention.scaled_dot_product_attention, []
    attention.scaled_dot_product_attention = lambda rows, *more, **options: (
        dtypes.append(str(rows.dtype)) or kernel(rows, *more, **options)
    )
    output = attention._widened_if_unmasked(query, key, value, attn_mask=None, scale=0.3)
    attention.scaled_dot_product_attention = kernel
    return [
        dtypes,
        float((output - kernel(query.float(), key.float(), value.float(), scale=0.3)).abs().max()),
    ]


def split_in_three(config):
    """With a large vocabulary on the meta device: the fullest device's excess over a third, in layers."""
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**config))
    device_map = even_device_map(model, 3)
    check_device_map(model, device_map)
    held = [0, 0, 0]
    for name, weight in model.named_parameters():
        held[next(device for part, device in device_map.items() if f"{name}.".startswith(f"{part}."))] += (
            weight.numel()
        )
    layer = sum(weight.numel() for weight in model.get_decoder().layers[0].parameters())
    is_tied = device_map["lm_head"] == device_map["model.language_model.embed_tokens"]
    return [(max(held) - sum(held) / 3) / layer, is_tied]


def loaded_by_our_map(config):
    """Whether transformers loads a checkpoint by our map's names, with the CPU for each device."""
    model, tokens = build(config), torch.tensor([[5, 6, 7]])
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        options = SimpleNamespace(devices=2, even_split=True, model=folder)
        device_map = _placement(options, AutoModelForCausalLM)["device_map"]
        loaded = AutoModelForCausalLM.from_pretrained(folder, device_map=dict.fromkeys(device_map, "cpu"))
        return [
            sorted(set(device_map.values())),
            torch.allclose(loaded(tokens).logits, model(tokens).logits, atol=1e-5),
        ]


def leaving(config):
    """The forward passes that a client costs who leaves after the second chunk; and the next one's error."""
    model, alone, passes = build(config), build(config), []
    runner, gone, later = SerialRunner(model, 8), request(range(100, 180)), request(range(100, 150))

    def note(*_):
        passes.append(None)
        gone.ended = len(passes) >= 2

    with model.register_forward_hook(note):
        runner.answer(gone)
    runner.answer(later)
    return [len(passes), error_of(later, alone) < 1e-4]


def kernel_between_steps(config):
    """Whether oneDNN is on during a single token's step, and after it, when a vision encoder would run."""
    linear.multiplies_natively, natively = lambda _: True, linear.multiplies_natively
    model, during = build(config), []
    linear.speed_up_on_cpu(model, torch.bfloat16)
    linear.multiplies_natively = natively
    model.lm_head.register_forward_hook(lambda *_: during.append(torch.backends.mkldnn.enabled))
    model(input_ids=torch.tensor([[5]]))
    return [*during, torch.backends.mkldnn.enabled]


def threads_on_one_core(config):
    """How many of two threads are left, once they have had to share a core."""
    model, cores = build(config), os.sched_getaffinity(0)
    os.environ["STOKER_ADAPT_THREADS"] = "1"
    os.sched_setaffinity(0, {min(cores)})
    torch.set_num_threads(2)
    follow_free_cores(model)
    for _ in range(100):
        model(torch.tensor([[5] * 256]))
        if (left := torch.get_num_threads()) == 1:
            break
    torch.set_num_threads(1)
    os.sched_setaffinity(0, cores)
    return left


def several(calls):
    """One process for all, since starting it takes longer than they do."""
    return {name: globals()[function](*arguments) for name, (function, *arguments) in calls.items()}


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
    packed.cache.discard()  # The trial put every layer's cache on the CPU.
    add_hook_to_module(model, AlignDevicesHook("cpu"))
    for module in (model.model.layers[-1], model.model.norm, model.lm_head):
        add_hook_to_module(module.to("meta"), AlignDevicesHook("meta"))
    with OneDeviceAtATime():
        packed.forward([Chunk(0, 0, [5] * 4), Chunk(1, 0, [5] * 3)])
        packed.release(0)
        packed.cache.copy(1, 2, 2)
        logits = packed.forward([Chunk(1, 3, [5]), Chunk(2, 2, [5])])
    return [logits.device.type, *logits.shape]


if __name__ == "__main__":
    torch.set_num_threads(1)  # The models are too small to gain from more.
    with torch.inference_mode():
        print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
