"""Predicted against measured memory and speed on an NVIDIA GPU, on random weights of real shapes."""

import argparse
import random
import statistics
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import pynvml
from harness import TOKENS, commands, engines, note, post_all, publish, smollm, table
from support.real_shapes import REAL_SHAPES

# Model, --quantize, and the GiB left free (None: the whole card).
CASES = {
    "transformers": [
        ("opt-1.3b", None, 5.7),
        ("Llama-3.2-1B", None, 5.7),
        ("Llama-3.1-8B", None, None),
        ("Llama-3.1-8B", "4bit", None),
        ("gemma-3-4b", None, None),
        ("OLMoE-1B-7B", None, None),
        ("Qwen3.5-4B", None, None),
        ("Llama-3.1-8B", "8bit", None),
    ],
    "llamacpp": [
        ("Llama-3.2-1B", None, 5.7),
        ("Llama-3.1-8B", None, None),
        ("Llama-3.1-8B", "4bit", None),
        ("gemma-3-4b", None, None),
        ("OLMoE-1B-7B", None, None),
        ("Qwen3.5-4B", None, None),
        ("Llama-3.1-8B", "4bit", 4.5),
    ],
}
# The plan gives no speed. These are fits to other people's figures for the A100 and H100.
LLAMACPP_BANDWIDTH_SHARE, LLAMACPP_SECONDS_PER_TOKEN, TRANSFORMERS_SECONDS_PER_LAYER = 0.53, 2.9e-3, 0.9e-3
HOLD_MEMORY = """
import sys, torch
torch.ones(1, device="cuda")
held = torch.empty(torch.cuda.mem_get_info()[0] - int(sys.argv[1]), dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def leaving_free(gibibytes, python):
    """Another process holds the rest of the card, so the plan and the engine both meet a small one."""
    if gibibytes is None:
        yield
        return
    command = [python, "-c", HOLD_MEMORY, str(int(gibibytes * 2**30))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield


@contextmanager
def memory_samples(card):
    """A growing list of the bytes that the card has given out since the start."""
    before, samples, done = pynvml.nvmlDeviceGetMemoryInfo(card).used, [], threading.Event()

    def sample():
        while not done.wait(0.02):
            samples.append(pynvml.nvmlDeviceGetMemoryInfo(card).used - before)

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def predicted_speed(plan, config, card):
    if plan["backend"] == "transformers":
        return 1 / (TRANSFORMERS_SECONDS_PER_LAYER * config["num_hidden_layers"])
    if any(change["what"] == "layers on the CPU" for change in plan["changes"]):
        return None
    megahertz = pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM)
    bandwidth = 2 * megahertz * 1e6 * pynvml.nvmlDeviceGetMemoryBusWidth(card) / 8
    active = plan["memory"]["weights"] * config.get("num_experts_per_tok", 1) / config.get("num_experts", 1)
    return 1 / (active / (LLAMACPP_BANDWIDTH_SHARE * bandwidth) + LLAMACPP_SECONDS_PER_TOKEN)


def tokens_per_second(url, clients):
    body = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    replies, seconds = post_all(url, [{"prompt": f"{n} bottles", **body} for n in range(clients)])
    return sum(reply["usage"]["completion_tokens"] for reply in replies) / seconds


def measure(backend, folder, quantize, card):
    flags = ["--backend", backend, *(["--quantize", quantize] if quantize else [])]
    with memory_samples(card) as samples, commands.Server(folder, *flags) as server:
        url, plan, dice = f"{server.url}/v1/completions", server.plan, random.Random(0)
        note(server.log)
        one = statistics.median(tokens_per_second(url, 1) for _ in range(3))
        eight = tokens_per_second(url, 8)
        filling = [dice.randrange(100, 40_000) for _ in range(plan["context"] - 16)]
        _, seconds = post_all(url, [{"prompt": filling, "max_tokens": 8, "ignore_eos": True}])
        predicted, peak = plan["memory"]["total"], max(samples)
    speed = predicted_speed(plan, REAL_SHAPES[folder.name], card)
    return [
        plan["quantization"] or plan["dtype"],
        plan["context"],
        f"{predicted >> 20} / {peak >> 20}",
        f"{predicted / peak - 1:+.0%}",
        f"{f'{speed:.0f}' if speed else '-'} / {one:.0f}",
        f"{eight:.0f}",
        f"{len(filling) / seconds:.0f}",
    ]


def main(options):
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    python, tokenizer = engines.install("transformers"), options.tokenizer or smollm("135M")
    for backend in [options.backend] if options.backend else CASES:
        rows = []
        for name, quantize, free in CASES[backend]:
            if options.only and name not in options.only:
                continue
            folder = options.models / name
            if not folder.exists():
                engines.in_torch(python, "make_full_size", tokenizer, folder, REAL_SHAPES[name])
            try:
                with leaving_free(free, python):
                    cells = measure(backend, folder, quantize, card)
            except Exception as error:  # One failure must not cost the other rows.
                note(name, error)
                cells = ["**failed**", *[""] * 6]
            rows.append([name, free or "all", *cells])
            note(rows[-1])
        head = ["Model", "Free, GiB", "Weights", "Context", "MiB, predicted / peak", "Excess"]
        head += ["1 client, predicted / measured", "8 clients", "Prompt"]
        machine = f"{pynvml.nvmlDeviceGetName(card)}, driver {pynvml.nvmlSystemGetDriverVersion()}"
        publish(f"gpu {backend}", table(head, *rows), machine=machine)


with tempfile.TemporaryDirectory() as scratch:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=CASES)
    parser.add_argument("--only", nargs="+", choices=REAL_SHAPES, help="only these models")
    parser.add_argument("--models", type=Path, default=scratch, help="keep the random models in this folder")
    parser.add_argument("--tokenizer", type=Path, help="a folder with SmolLM2's tokenizer, to run offline")
    parser.add_argument("--write", action="store_true")
    main(parser.parse_args())
