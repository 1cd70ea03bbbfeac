"""Plans against what other people measured on real cards. With -s, each test prints its errors."""

import json
import re
import runpy
from functools import cache

import pytest
from support.models import SEVEN_B, write_model

import launcher
from launcher.units import GIB

pytestmark = pytest.mark.slow

OVERHEADS = ("cuda_context_gib", "non_torch_gib", "activation_gib", "graph_gib")
LIMITS = {"weights": (-0.02, 0.06), "kv_cache_min": (-0.005, 0.10), "overhead": (-0.10, 0.35)}
# A row's model, and a sample of the same shape.
SAMPLES = {
    "Llama-3-8B": "meta-llama--Llama-3.1-8B-Instruct",
    "Llama-3-70B": "meta-llama--Llama-3.1-70B-Instruct",
    "Llama.2.7B": "codellama--CodeLlama-7b-hf",
    "Qwen2.5-(Coder-)?7B": "Qwen--Qwen2.5-7B-Instruct",
    "Qwen2.5-32B": "Qwen--Qwen2.5-32B",
    "Qwen2.5-72B": "Qwen--Qwen2.5-72B-Instruct",
    "30B-A3B": "Qwen--Qwen3-30B-A3B",
    "35B-A3B": "Qwen--Qwen3.5-35B-A3B",
    "gemma-3-4b": "google--gemma-3-4b-it",
    "gemma-4-26B": "google--gemma-4-26B-A4B",
}
QWEN_KEYS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads".split()
SMALL_QWENS = {
    "0.5B": (24, 896, 4864, 14, 2),
    "1.5B": (28, 1536, 8960, 12, 2),
    "3B": (36, 2048, 11008, 16, 2),
    "14B": (48, 5120, 13824, 40, 8),
}
CARDS = {"cuda": 'kind = "cuda"\ncapability = "8.6"', "metal": 'kind = "mps"'}
CARDS |= {"A100": 'kind = "cuda"\ncapability = "8.0"'}
CARDS |= dict.fromkeys(("rocm", "vulkan"), 'kind = "rocm"\ngfx = "gfx1100"')


@pytest.fixture(scope="module")
def scorer(shared):
    return runpy.run_path(str(shared / "measured/score.py"))


@pytest.fixture(scope="module")
def sample(scorer, tmp_path_factory):
    return cache(lambda name, bits: scorer["build"](name, bits, tmp_path_factory.mktemp("sample") / "model"))


def rows(shared, name):
    return [json.loads(line) for line in (shared / "measured" / name).read_text().splitlines()]


def test_vllms_memory(shared, scorer, sample, tmp_path):
    (profile := tmp_path / "profile.toml").write_text(scorer["PROFILE"])
    errors = {part: [] for part in (*LIMITS, "total")}
    for row in (row for row in rows(shared, "memory.jsonl") if "config" in row):
        words = ["-tp", row["cards"], "--max-num-batched-tokens", row["settings"]["max_num_batched_tokens"]]
        memory = launcher.plan(
            sample(row["config"], row["bits"]),
            profile=profile,
            backend="vllm",
            force=True,
            context=row["context"],
            concurrency=row["settings"].get("max_num_seqs") or 8,
            quantize="8bit" if (row["bits"], row.get("quantization")) == (16, "fp8") else None,
            dtype="float32" if row["dtype"] == "float32" else None,
            engine_args=list(map(str, words)),
        ).memory
        overhead = set(OVERHEADS) <= set(row) and sum(row[part] for part in OVERHEADS)
        measured = dict(
            zip(LIMITS, (row["weights_gib"], row.get("kv_for_one_request_gib"), overhead), strict=True)
        )
        measured = {part: gibibytes * GIB for part, gibibytes in measured.items() if gibibytes}
        for part, amount in measured.items():
            errors[part].append(memory[part] / amount - 1)
        errors["total"].append(sum(memory[part] for part in measured) / sum(measured.values()) - 1)
    for part, found in errors.items():
        print(f"{part}: {len(found)} rows, {min(found):+.1%} to {max(found):+.1%}")
        least, most = LIMITS.get(part, (-0.02, 0.10))
        assert least <= min(found) <= max(found) <= most


def model_for(row, bits, sample, folder):
    if name := next(
        (name for pattern, name in SAMPLES.items() if re.search(pattern, row["model"], re.I)), None
    ):
        return sample(name, bits)
    if not (size := re.search(r"Qwen2\.5-([\d.]+B)", row["model"])):
        return None
    config = SEVEN_B | dict(zip(QWEN_KEYS, SMALL_QWENS[size[1]], strict=True)) | {"vocab_size": 151936}
    stored = {"quantization_config": {"quant_method": "gptq", "bits": bits}} if bits < 16 else {}
    return write_model(folder, **config, **stored)


def test_speed(shared, sample, tmp_path):
    held, measured = {}, rows(shared, "speed.jsonl")
    for row in measured:
        bits = 16 if "F16" in row["quantization"] else 8 if "8" in row["quantization"] else 4
        backend = row["engine"].replace(".", "")
        converts = backend == "llamacpp" and bits < 16
        if not (model := model_for(row, 16 if converts else bits, sample, tmp_path / row["id"])):
            continue
        host = 'cores = 16\nmemory = "2048 GiB"\ndriver_cuda = "13.0"\n'
        kind = CARDS["A100" if re.match("[AH]100", row["card"]) else row["backend"]]
        kind = kind.replace("gfx1100", "gfx1151") if row["card"] in ("Strix Halo", "Radeon 780M") else kind
        card = f'[[accelerator]]\n{kind}\nname = "{row["card"]}"\nmemory = "400 GiB"\n'
        (profile := tmp_path / "card.toml").write_text(host + card)
        quantize = f"{bits}bit" if converts else "none"
        speed = launcher.plan(
            model, profile=profile, backend=backend, quantize=quantize, context=2048, force=True
        ).speed
        assert speed["high"] <= 2 * speed["low"]
        held[row["id"]] = speed["low"] <= row["tokens_per_s"] <= speed["high"]
        if not held[row["id"]]:
            print(row["id"], row["engine"], row["model"], row["card"], row["tokens_per_s"], speed)
    print(f"speed: {sum(held.values())} of {len(held)} rows in range, of {len(measured)}")
    assert sum(held.values()) >= 0.85 * len(held) > 50
