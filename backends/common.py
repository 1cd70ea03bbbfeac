"""Facts, estimates and stages that several of the built-in backends share."""

import importlib.util
import json
from dataclasses import replace
from functools import cache
from pathlib import Path

from launcher.backend import MIB, Api, Device, Job, Model, Pace, Setup, Site, StokerError, parse_version
from launcher.backend.api import BackendStage, Events, Request

SAMPLER_BYTES = 15.3  # for each sequence and each token of the vocabulary; measured on vLLM
VISION_ENCODER = 768 * MIB
MOST_HEAD_BYTES_ON_TURING = 512
MOST_CLIENTS_TO_GUESS_FOR = 32
EAGLE3_STATES = 3
WSL_RESERVE = 700 * MIB
POOLING_MODES = {"mean": "mean", "cls": "cls", "lasttoken": "last"}  # as llama.cpp and vLLM name them


def worker_variables(site: Site) -> dict[str, str]:
    """The environment variables of our own workers, which use the launcher's copy of llguidance."""
    found = importlib.util.find_spec("llguidance")
    folder = Path(found.origin).parents[1] if found and found.origin else ""
    return {"STOKER_ENGINE_KEY": site.key, "STOKER_LLGUIDANCE": str(folder)}


def end_tokens(site: Site) -> str | None:
    """The ids of the model's end tokens, as a JSON list."""
    return json.dumps(list(site.rules.end_tokens)) if site.rules.end_tokens else None


class SendEndTokens(BackendStage):
    """For an engine that knows only some of the model's end tokens, and takes `stop_token_ids`."""

    def __call__(self, request: Request) -> Events:
        ends = self.engine.rules.end_tokens
        if not ends or request.fields.get("ignore_eos"):
            return self.inner(request)
        return self.inner(request.changed(stop_token_ids=[*request.fields.get("stop_token_ids", ()), *ends]))


def with_tools_if(api: Api, has_tools: bool) -> Api:
    """Tools need a place in the prompt (`Model.shows_tools`), and a parser for the calls."""
    return api if has_tools else replace(api, lacks=api.lacks | {"tools"})


def suits_reasoning_parsers(model: Model, site: Site) -> bool:
    """Whether vLLM's and lmdeploy's reasoning parsers work: each marker must be a single token."""
    markers = model.reasoning.markers
    tokenizer = site.model / "tokenizer.json"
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
    """Whether the model brings code for transformers 4, which seldom runs on 5."""
    return model.needs_code and was_saved_by_transformers_4(model)


def was_saved_by_transformers_4(model: Model) -> bool:
    return parse_version(str(model.config.get("transformers_version") or "")) < (5,)


def has_legacy_weights(model: Model) -> bool:
    return bool(model.weights.quantization and model.weights.quantization.legacy)


def wsl_reserve(job: Job) -> int:
    """The memory that NVML reports as free under WSL2, but that torch cannot get."""
    return WSL_RESERVE if job.machine.wsl and job.device.kind == "cuda" else 0


def computes_in_fp8(device: Device) -> bool:
    """Whether the card multiplies FP8 values. Older ones only store them, and widen them for each step."""
    if device.kind == "rocm":
        return device.gfx.startswith(("gfx94", "gfx95", "gfx12"))
    return device.kind == "cuda" and device.capability >= (8, 9)


def widest_head(model: Model) -> int:
    return max(model.shape.head_size, int(model.text_config.get("global_head_dim") or 0))


def has_room_for_heads(job: Job, value_bytes: int) -> bool:
    """Whether Triton's attention can hold a tile of each head in shared memory: Turing has 64 KiB."""
    is_turing = job.device.kind == "cuda" and job.device.capability < (8, 0)
    return not is_turing or widest_head(job.model) * value_bytes <= MOST_HEAD_BYTES_ON_TURING


def require_room_for_heads(job: Job, in_float32: bool = False) -> None:
    if not has_room_for_heads(job, 4 if in_float32 else 2):
        heads = f"attention heads of {widest_head(job.model)} {'float32 ' if in_float32 else ''}values"
        message = f"{job.engine} does not support {heads} on the {job.device.name}."
        job.predict_failure("device-unsupported", message, "Use a GGUF file of this model.")


def require_8bit_cache_allowed(job: Job) -> None:
    """For an engine that always takes the FP8 cache which a checkpoint asks for."""
    asked = job.settings.cache_bits
    if asked == 16 or (job.settings.strict and asked is None):
        flag = "--cache-bits 16" if asked else "--strict"
        message = f"{job.engine} would take the FP8 cache that the checkpoint asks for, which {flag} forbids."
        job.predict_failure("quantization-unsupported", message, f"Leave out {flag}.")


def require_exact_pooling(job: Job, own_difference: str | None) -> None:
    """Refuse what llama.cpp and vLLM would compute differently from sentence-transformers."""
    pooling = job.model.pooling
    difference = own_difference
    if pooling and (len(pooling.modes) > 1 or not POOLING_MODES.keys() >= set(pooling.modes)):
        difference = f"pooling by {' and '.join(pooling.modes)}"
    elif pooling and not pooling.includes_prompt and any(pooling.prompts.values()):
        difference = "pooling that leaves out the prompt"
    if difference:
        message = f"{job.engine} does not support {difference}."
        raise StokerError("architecture-unsupported", message, "Use --backend transformers.")


def require_like_vocabulary(job: Job, slack: int, rule: str) -> Model:
    """Return the draft. Refuse one whose vocabulary's size differs from the model's by more than `slack`."""
    draft = job.for_draft().model
    if abs(draft.shape.vocabulary - job.model.shape.vocabulary) > slack:
        sizes = f"{draft.shape.vocabulary} tokens and the model {job.model.shape.vocabulary}"
        raise StokerError("draft-mismatch", f"The draft {draft.origin.name} has {sizes}; {rule}.")
    return draft


def draft_lengths(draft: Model, usual: int) -> list[int]:
    """The tokens that a draft may guess in a step: what it was made for, then fewer, to save memory."""
    longest = draft.drafter_facts.tokens or usual
    return sorted({longest, max(longest // 2, min(longest, usual)), min(longest, usual)}, reverse=True)


def hidden_state_bytes(draft: Model, setup: Setup, tokens: int) -> int:
    """The model's hidden states that a drafter reads in a step. They are kept, and then joined."""
    if not draft.drafts_by:
        return 0
    facts = draft.drafter_facts
    states = len(facts.read_layers) or EAGLE3_STATES
    return (2 * states + 1) * tokens * facts.target_hidden * setup.value_bytes


def expects_many_clients(job: Job) -> bool:
    """Whether batches will be so large that checking a guess for every request costs more than it saves."""
    return job.preference == "throughput" or (job.settings.asked_concurrency or 0) > MOST_CLIENTS_TO_GUESS_FOR


def pace_with_graphs(job: Job, setup: Setup) -> Pace:
    """The pace of an engine that uses CUDA graphs, fitted to vLLM on an A100."""
    if setup.device.kind == "cpu":
        return Pace(0.7, seconds_per_layer=1e-3, unread_bytes=unread_bytes(job.model, setup))
    return Pace(0.87, seconds_per_layer=0.11e-3, unread_bytes=unread_bytes(job.model, setup))


def unread_bytes(model: Model, setup: Setup) -> int:
    """The weights that a text token does not read: the vision encoder and the input embedding."""
    embedding = model.shape.vocabulary * model.shape.hidden if model.weights.has_output_layer else 0
    return (embedding + model.weights.vision_values) * setup.value_bytes


def activation_bytes(model: Model, setup: Setup, tokens: int) -> int:
    """The activations on each device for this many tokens, and for an image if the model takes them."""
    vision = VISION_ENCODER if model.vision else 0
    return forward_bytes(model, setup, min(tokens, setup.cache_tokens)) + vision


def forward_bytes(model: Model, setup: Setup, tokens: int) -> int:
    shape = model.shape
    return tokens * (3 * shape.intermediate // setup.tensor_parallel + 6 * shape.hidden) * setup.value_bytes
