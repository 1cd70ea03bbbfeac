"""Speculative decoding on vLLM: the methods that suit a job, and --speculative-config."""

import json
from pathlib import Path
from typing import Any, Literal

from launcher.backend import Job, PythonNeeds, Setup, Speculation, StokerError, parse_version

from .. import common
from .releases import NEWEST, Release

FLAGS = ("--speculative-config", "-sc")
# Releases before it refuse min_p and logit_bias while they speculate.
KEEPS_ITS_SAMPLING = (0, 35)
# Every request pays for each guess in every step, so a busy server does best with few.
HEAD_TOKENS = 1
DRAFT_TOKENS = 3
RUN_THEIR_HEADS = """
    deepseek_v3 deepseek_v32 glm4_moe glm4_moe_lite glm_moe_dsa qwen3_5_moe_text qwen3_5_text qwen3_next
""".split()


def choices(job: Job, release: Release, needs: PythonNeeds) -> tuple[Speculation, ...]:
    """The methods that suit the job, best first."""
    given = (word.replace("_", "-").partition("=")[0].partition(".")[0] for word in job.arguments.words)
    if any(flag in FLAGS for flag in given):
        return (_as_given(job),)
    found = needs.pick(job)
    version = parse_version(found.packages.get("vllm", "")) if found else ()
    keeps_sampling = version >= KEEPS_ITS_SAMPLING if version else release is NEWEST
    if job.draft:
        _require_usable_draft(job, release)
        loss = "" if keeps_sampling else "; this release then refuses min_p and logit_bias"
        return (Speculation(f"--draft asks for it{loss}", ("draft",), DRAFT_TOKENS),)
    if not keeps_sampling:
        return (Speculation("this release would then refuse min_p and logit_bias"),)
    if not (job.model.weights.prediction_layers and job.model.text_type in RUN_THEIR_HEADS):
        return (Speculation("vLLM's lookup checks guesses in every step, which slows a busy server"),)
    if job.settings.nodes > 1 or job.device.kind == "cpu":
        return (Speculation("the model's heads are used only on the GPUs of one node"),)
    heads = Speculation("the model has them", ("mtp",), HEAD_TOKENS)
    return heads, Speculation("no memory is spare for more")


def for_setup(setup: Setup, draft: Path | None) -> str | None:
    """The value of --speculative-config."""
    speculation = setup.speculation
    if speculation.by_arguments or not speculation.methods:
        return None
    method = {"method": "draft_model", "model": str(draft)} if draft else {"method": "mtp"}
    return json.dumps({**method, "num_speculative_tokens": speculation.tokens})


def _as_given(job: Job) -> Speculation:
    given = _given_config(job)
    name = str(given.get("method"))
    method: Literal["ngram", "mtp", "custom"] = "custom"
    if name.startswith("ngram"):
        method = "ngram"
    elif name.endswith("mtp"):
        method = "mtp"
    why = "the arguments after `--` decide it"
    if given.get("model"):
        why += "; the plan does not count that draft's memory"
    tokens = str(given.get("num_speculative_tokens"))
    length = int(tokens) if tokens.isdecimal() and len(tokens) < 5 else DRAFT_TOKENS
    return Speculation(why, (method,), length, by_arguments=True)


def _given_config(job: Job) -> dict[str, Any]:
    """The user's --speculative-config. Each key can also be a flag of its own, after a dot."""
    try:
        given = dict(json.loads(job.arguments.text(*FLAGS) or "{}"))
    except (ValueError, TypeError, RecursionError):
        fix = """Write, say, '{"method": "mtp", "num_speculative_tokens": 1}'."""
        raise StokerError("usage", f"{FLAGS[0]} is not a JSON object.", fix) from None
    for key in ("method", "model", "num_speculative_tokens"):
        if text := job.arguments.text(*(f"{flag}.{key.replace('_', '-')}" for flag in FLAGS)):
            given[key] = text
    return given


def _require_usable_draft(job: Job, release: Release) -> None:
    model = job.model
    draft = common.require_like_vocabulary(job, slack=0, rule="vllm needs them equal")
    # All of the draft's layers must share one table of blocks.
    is_plain = not draft.shape.hybrid and len({cache.window for cache in draft.shape.caches}) == 1
    objections = {
        "for a model that reads images": model.vision or draft.vision,
        "with recurrent layers, or windows in only some": not is_plain or model.shape.hybrid,
        "on several nodes": job.settings.nodes > 1,
        "with old 4-bit weights": common.has_legacy_weights(draft),
        f"of the class {draft.architecture}": draft.weights.format != "gguf"
        and draft.architecture not in common.architectures(release.architectures),
    }
    for why, holds in objections.items():
        if holds:
            job.predict_failure("draft-unsupported", f"vllm does not support a draft {why}.")
