"""Facts and estimates that several of the built-in backends share."""

import importlib.util
from functools import cache
from pathlib import Path

from launcher.backend import MIB, Job, Model, Pace, Setup, Site, parse_version

SAMPLER_BYTES = 15.3  # for each sequence and each token of the vocabulary; measured on vLLM
VISION_ENCODER = 768 * MIB
MOST_HEAD_BYTES_ON_TURING = 512
WSL_RESERVE = 700 * MIB


def worker_variables(site: Site) -> dict[str, str]:
    """For our own worker, which borrows the launcher's llguidance."""
    found = importlib.util.find_spec("llguidance")
    folder = Path(found.origin).parents[1] if found and found.origin else ""
    return {"STOKER_ENGINE_KEY": site.key, "STOKER_LLGUIDANCE": str(folder)}


def suits_reasoning_parsers(model: Model, site: Site) -> bool:
    """The reasoning parsers of vLLM and lmdeploy need each marker to be one token, and see no command."""
    markers, tokenizer = model.reasoning.markers, site.model / "tokenizer.json"
    if markers is None or model.reasoning.reads_command:
        return False
    if not tokenizer.is_file():
        return not site.model.exists()  # A plan comes before the download.
    return f'"{markers.closer}"'.encode() in tokenizer.read_bytes()


@cache
def architectures(table: str) -> frozenset[str]:
    lines = (Path(__file__).parent / "architectures" / f"{table}.txt").read_text().splitlines()
    return frozenset(name for line in lines if not line.startswith("#") for name in line.split())


def has_old_code(model: Model) -> bool:
    """Model code that was written for transformers 4 seldom runs on 5."""
    return model.needs_code and was_saved_by_transformers_4(model)


def was_saved_by_transformers_4(model: Model) -> bool:
    return parse_version(str(model.config.get("transformers_version") or "")) < (5,)


def has_legacy_weights(model: Model) -> bool:
    return bool(model.weights.quantization and model.weights.quantization.legacy)


def wsl_reserve(job: Job) -> int:
    """Under WSL2, torch finds this much less free than NVML does."""
    return WSL_RESERVE if job.machine.wsl and job.device.kind == "cuda" else 0


def widest_head(model: Model) -> int:
    return max(model.shape.head_size, int(model.text_config.get("global_head_dim") or 0))


def has_room_for_heads(job: Job, value_bytes: int) -> bool:
    """Triton's attention keeps a tile of each head in shared memory, of which Turing has only 64 KiB."""
    is_turing = job.device.kind == "cuda" and job.device.capability < (8, 0)
    return not is_turing or widest_head(job.model) * value_bytes <= MOST_HEAD_BYTES_ON_TURING


def require_room_for_heads(job: Job, in_float32: bool = False) -> None:
    if not has_room_for_heads(job, 4 if in_float32 else 2):
        heads = f"attention heads of {widest_head(job.model)} {'float32 ' if in_float32 else ''}values"
        message = f"{job.engine} does not support {heads} on the {job.device.name}."
        job.predict_failure("device-unsupported", message, "Use a GGUF file of this model.")


def pace_with_graphs(job: Job, setup: Setup) -> Pace:
    """Fitted to vLLM on an A100. The other engines that replay captured graphs are taken to be like it."""
    if setup.device.kind == "cpu":
        return Pace(0.7, seconds_per_layer=1e-3, unread_bytes=unread_bytes(job.model, setup))
    return Pace(0.87, seconds_per_layer=0.11e-3, unread_bytes=unread_bytes(job.model, setup))


def unread_bytes(model: Model, setup: Setup) -> int:
    """A token of text reads neither the vision encoder nor, but for one row, the input embedding."""
    embedding = model.shape.vocabulary * model.shape.hidden if model.weights.has_output_layer else 0
    return (embedding + model.weights.vision_values) * setup.value_bytes


def activation_bytes(model: Model, setup: Setup, tokens: int) -> int:
    """For each device, in a forward pass over at most this many tokens, with an image if it reads them."""
    return forward_bytes(model, setup, min(tokens, setup.cache_tokens)) + (
        VISION_ENCODER if model.vision else 0
    )


def forward_bytes(model: Model, setup: Setup, tokens: int) -> int:
    shape = model.shape
    return tokens * (3 * shape.intermediate // setup.tensor_parallel + 6 * shape.hidden) * setup.value_bytes
