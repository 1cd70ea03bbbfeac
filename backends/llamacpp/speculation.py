"""Which tokens llama.cpp guesses ahead, and the flags that say so."""

from dataclasses import replace
from pathlib import Path

from launcher.backend import Job, Setup, Speculation, StokerError

from .flags import RUN_THEIR_HEADS, UserFlags

# Builds from before this flag report a log-probability of 0 for every token that they guessed.
SINCE = "--spec-draft-sampling"
TYPES = {"ngram": "ngram-simple", "mtp": "draft-mtp", "draft": "draft-simple"}
LOOKUP_TOKENS = 48  # its default
VOCABULARY_SLACK = 128
# With a draft that it cannot use, it says this and serves without.
FATAL_OUTPUT = {"target and draft vocabs are not compatible": "draft-mismatch"}
OWN_METHOD = ("--spec-type", "--spec-default", "--spec-draft-model", "--spec-draft-hf")
NO_MEMORY = "no memory is spare for more"


def choices(job: Job, is_recent: bool, slots: int) -> tuple[Speculation, ...]:
    """Best first. `is_recent`: the build has `SINCE`. `slots`: the most that the plan may ask for."""
    flags, model = UserFlags(job.arguments), job.model
    if any(map(flags.has, OWN_METHOD)):
        return (_as_given(job),)
    if not is_recent:
        why, install = "older builds lose log-probabilities with it", "serve install llamacpp --from-source"
        if job.draft:
            message = f"The installed llamacpp is too old for --draft: {why}."
            raise StokerError("draft-unsupported", message, f"Take it off PATH, and run `{install}`.")
        return (Speculation(f"{why}; `{install}` makes a new one"),)
    length = flags.draft_tokens
    found, least = [], Speculation(NO_MEMORY)
    if job.draft:
        least = Speculation("--draft asks for it", ("draft",), length, _draft_quantize(job))
    elif model.weights.prediction_layers and model.text_type in RUN_THEIR_HEADS:
        found.append(Speculation("the model has them", ("mtp",), length))
    lookup = Speculation("text that repeats is checked at once", ("ngram",), _lookup_tokens(flags))
    if objection := _against_lookup(job, slots * (1 + lookup.tokens)):
        return (*found, least if found or job.draft else Speculation(objection))
    if job.draft:
        return _with_lookup(least, lookup), least
    return (*(_with_lookup(heads, lookup) for heads in found), *found, lookup, least)


def flags_for(setup: Setup, draft: Path | None) -> tuple[tuple[str, ...], ...]:
    """Groups of words. Those that the user gave are left out later."""
    speculation = setup.speculation
    types = () if speculation.by_arguments else [TYPES[method] for method in speculation.methods]
    return (
        ("--spec-type", ",".join(types)) if types else (),
        ("--spec-draft-model", str(draft)) if draft else (),
        ("--spec-draft-ngl", "0" if setup.device.kind == "cpu" else "all") if draft else (),
    )


def _with_lookup(speculation: Speculation, lookup: Speculation) -> Speculation:
    """The server tries the lookup first, since it is free."""
    tokens = max(speculation.tokens, lookup.tokens)
    return replace(speculation, methods=(*speculation.methods, "ngram"), tokens=tokens)


def _against_lookup(job: Job, step_tokens: int) -> str | None:
    if job.model.shape.hybrid:
        return "each lookup would copy the model's recurrent state"
    if step_tokens > UserFlags(job.arguments).batch_tokens:  # It fails requests whose guesses it must split.
        return "the lookups of so many requests would not fit in one batch"
    return None


def _lookup_tokens(flags: UserFlags) -> int:
    return flags.count("--spec-ngram-simple-size-m") or LOOKUP_TOKENS


def _as_given(job: Job) -> Speculation:
    flags = UserFlags(job.arguments)
    types = set((flags.text("--spec-type") or "").split(",")) - {"", "none"}
    has_own_draft = flags.has("--spec-draft-model") or flags.has("--spec-draft-hf")
    given = Speculation("the arguments after `--` decide it", by_arguments=True)
    length = flags.draft_tokens
    if has_own_draft:
        why = f"{given.why}; the plan does not count that draft's memory"
        given = replace(given, why=why, methods=("custom",), tokens=length)
    elif job.draft and TYPES["draft"] in types:
        given = replace(given, methods=("draft",), tokens=length, draft_quantize=_draft_quantize(job))
    elif TYPES["mtp"] in types:
        given = replace(given, methods=("mtp",), tokens=length)
    if flags.has("--spec-default") or any(name.startswith("ngram") for name in types):
        return _with_lookup(given, Speculation(tokens=_lookup_tokens(flags)))
    return given


def _draft_quantize(job: Job) -> str | None:
    """Refuses a draft that the server would. Eight bits halve a draft's time, and cannot change an answer."""
    draft = job.for_draft()
    ours, theirs = job.model.shape.vocabulary, draft.model.shape.vocabulary
    if abs(ours - theirs) > VOCABULARY_SLACK:
        message = (
            f"The draft {draft.model.origin.name} has {theirs} tokens and the model {ours}; "
            f"llamacpp allows a difference of {VOCABULARY_SLACK}."
        )
        raise StokerError("draft-mismatch", message)
    return None if draft.model.weights.format == "gguf" else "8bit"
