"""Speculative decoding on vLLM: the methods that suit a job, and --speculative-config."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from launcher.backend import Job, PythonNeeds, Setup, Speculation, StokerError, Version, parse_version

from .. import common
from .releases import NEWEST, Release

FLAGS = ("--speculative-config", "-sc")
# Releases before it refuse min_p and logit_bias while they speculate, and guess as much in any batch.
KEEPS_ITS_SAMPLING = (0, 35)
DRAFT_TOKENS = 3
# The models whose heads it runs, and the tokens that vLLM's recipes have them guess.
HEAD_TOKENS = {
    "deepseek_v3": 1,
    "deepseek_v32": 3,
    "glm4_moe": 1,
    "glm4_moe_lite": 1,
    "glm_moe_dsa": 3,
    "qwen3_5_moe_text": 3,
    "qwen3_5_text": 3,
    "qwen3_next": 2,
}
# Each guess takes a request's share of a step. On a desktop's card that stops paying near 8 requests.
FULL_LENGTH_REQUESTS = 8
DATA_CENTRE_FACTOR = 4
SHORT_LENGTH_FACTOR = 4  # Up to this many times as many requests, a third as many tokens are guessed.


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
        lengths = common.draft_lengths(job.draft, DRAFT_TOKENS)
        return tuple(Speculation(f"--draft asks for it{loss}", ("draft",), length) for length in lengths)
    if not keeps_sampling:
        return (Speculation("this release would then refuse min_p and logit_bias"),)
    if not (job.model.weights.prediction_layers and job.model.text_type in HEAD_TOKENS):
        return (Speculation("vLLM's lookup checks guesses in every step, which slows a busy server"),)
    if job.settings.nodes > 1 or job.device.kind == "cpu":
        return (Speculation("the model's heads are used only on the GPUs of one node"),)
    if common.expects_many_clients(job):
        return (Speculation("with many clients the model's heads cost more than they save"),)
    one = Speculation("the model has them", ("mtp",), 1)
    heads = job.model.weights.prediction_layers
    tokens = HEAD_TOKENS[job.model.text_type]
    if tokens > heads:  # It runs all heads equally often.
        tokens -= tokens % heads
    # Copies must keep in step, so they cannot guess less as the load grows.
    longer = (replace(one, tokens=tokens, needs_one_copy=True),) if tokens > 1 else ()
    return *longer, one, Speculation("no memory is spare for more")


def for_setup(job: Job, setup: Setup, draft: Path | None, version: Version) -> str | None:
    """The value of --speculative-config."""
    speculation = setup.speculation
    if speculation.by_arguments or not speculation.methods:
        return None
    config: dict[str, Any] = {"method": "mtp"}
    if job.draft:
        config = {"method": job.draft.drafts_by or "draft_model", "model": str(draft)}
    config["num_speculative_tokens"] = speculation.tokens
    schedule = _schedule(setup)
    if version >= KEEPS_ITS_SAMPLING and setup.copies == 1 and len(schedule) > 1:
        config["num_speculative_tokens_per_batch_size"] = schedule
    return json.dumps(config)


def _schedule(setup: Setup) -> list[tuple[int, int, int]]:
    """Ranges of the number of running requests, each with the tokens to guess."""
    tokens = setup.speculation.tokens
    full = FULL_LENGTH_REQUESTS * (DATA_CENTRE_FACTOR if setup.device.is_for_data_centres else 1)
    short = SHORT_LENGTH_FACTOR * full
    ranges = [(1, full, tokens), (full + 1, short, max(1, tokens // 3)), (short + 1, setup.concurrency, 0)]
    return [each for each in ranges if each[0] <= setup.concurrency]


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
    objections = {
        "on several nodes": job.settings.nodes > 1,
        "with old 4-bit weights": common.has_legacy_weights(draft),
    }
    if not draft.drafts_by:  # All of a draft model's layers must share one table of blocks.
        is_plain = not draft.shape.hybrid and len({cache.window for cache in draft.shape.caches}) == 1
        is_known = draft.architecture in common.architectures(release.architectures)
        objections |= {
            "for a model that reads images": model.vision or draft.vision,
            "with recurrent layers, or windows in only some": not is_plain or model.shape.hybrid,
            f"of the class {draft.architecture}": draft.weights.format != "gguf" and not is_known,
        }
    for why, holds in objections.items():
        if holds:
            job.predict_failure("draft-unsupported", f"vllm does not support a draft {why}.")
