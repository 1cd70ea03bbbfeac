"""A key that a plain conversion would lose is carried over, limits the context, or is refused."""

from collections.abc import Iterator

from launcher.backend import Change, ContextLimit, Job, Model

from ..install.binary import LlamaServer
from ..workers.config_spellings import ASSUMED
from .lost_keys import LostKey, differs, lost_keys
from .rope import rope_table

SHORTEST_LIMIT = 256  # A context that nobody asked for must hold a conversation.
# Builds with this flag have granite_swa, the architecture in which a Mistral keeps its window.
KEEPS_WINDOWS = "--kv-unified-per-slot"
# Upstream's converter writes no RoPE base or scale for these.
WITH_UNWRITTEN_ROPE = ("falcon", "gemma", "gemma2", "gpt_neox", "minicpm3", "phi", "stablelm")
UPSTREAM_ROPE_BASE = 10000
# No build follows this key, and gpt-oss is published for llama.cpp as well. It moves YaRN's ramp slightly.
TOLERATED = {"gpt_oss": "truncate"}


def require_same_model(job: Job, server: LlamaServer) -> ContextLimit | None:
    """Refuse a model that llama.cpp would compute differently. If only past some length, return that."""
    model = job.model
    if model.pooling and model.text_config.get("use_bidirectional_attention"):
        return None  # It becomes another architecture, which pooling_models.py checks.
    fix = "Use --backend transformers."
    if differs(model):
        message = f"llamacpp computes {model.architecture} differently from transformers."
        job.predict_failure("architecture-unsupported", message, fix)
    limits = []
    for lost in _losses(model, server):
        why = f"llamacpp does not follow this model's {lost}"
        if lost.agrees_up_to >= min(job.settings.context or SHORTEST_LIMIT, SHORTEST_LIMIT):
            limits.append(ContextLimit(lost.agrees_up_to, why))
        else:
            job.predict_failure("architecture-unsupported", f"{why}, and would give other answers.", fix)
    return min(limits, key=lambda limit: limit.tokens, default=None)


def _losses(model: Model, server: LlamaServer) -> Iterator[LostKey]:
    is_carried = bool(carried_window(model)) and server.has_flag(KEEPS_WINDOWS)
    for lost in lost_keys(model):
        if not (lost.is_window and is_carried) and lost.key != TOLERATED.get(model.text_type):
            yield lost


def notes(model: Model) -> Iterator[Change]:
    for lost in lost_keys(model):
        if lost.key == TOLERATED.get(model.text_type):
            yield Change(lost.key, lost.value, True, "llamacpp rounds YaRN's ramp to whole dimensions")


def carried_window(model: Model) -> int:
    """The window of a Mistral, which the conversion keeps for a context that is longer. Otherwise 0."""
    if model.weights.format == "gguf" or model.architecture != "MistralForCausalLM" or model.pooling:
        return 0
    return next((lost.agrees_up_to for lost in lost_keys(model) if lost.is_window), 0)


def carried_keys(model: Model, context: int) -> list[str]:
    """The keys that our worker carries over, and upstream's converter by itself would lose."""
    keys = [key for key in ASSUMED.get(model.text_type, {}) if key not in model.text_config]
    if 0 < carried_window(model) < context:
        keys.append("sliding_window")
    rope = rope_table(model)
    if model.text_type in WITH_UNWRITTEN_ROPE:
        if rope.get("rope_theta", UPSTREAM_ROPE_BASE) != UPSTREAM_ROPE_BASE:
            keys.append("rope_theta")
        if rope.get("rope_type") == "linear":
            keys.append("rope_type")
    if rope.get("rope_type") == "yarn" and not model.shape.has_latent_attention:
        keys += [key for key in ("attention_factor", "mscale_all_dim") if rope.get(key) is not None]
    return keys
