"""Speculative decoding on llama.cpp: the methods that suit a job, and their flags."""

from dataclasses import replace
from pathlib import Path

from launcher.backend import Job, Model, Setup, Speculation, StokerError

from .. import common
from .install import features
from .server_flags import UserFlags, runs_heads

# Builds from before this flag report a log-probability of 0 for every token that they guessed.
SINCE = "--spec-draft-sampling"
TYPES = {"ngram": "ngram-simple", "mtp": "draft-mtp", "draft": "draft-simple"}
DRAFTER_TYPES = {"mtp": "draft-mtp", "eagle3": "draft-eagle3", "dflash": "draft-dflash"}
LOOKUP_TOKENS = 48  # its default
VOCABULARY_SLACK = 128
# With a draft that it cannot use, it says this and serves without.
FATAL_OUTPUT = {"target and draft vocabs are not compatible": "draft-mismatch"}
OWN_METHOD = ("--spec-type", "--spec-default", "--spec-draft-model", "--spec-draft-hf")
NO_MEMORY = Speculation("no memory is spare for more")


def choices(job: Job, is_recent: bool, slots: int) -> tuple[Speculation, ...]:
    """The methods, best first. `is_recent`: the build has `SINCE`. `slots`: the highest concurrency."""
    flags = UserFlags(job.settings.engine_args)
    if flags.has(*OWN_METHOD):
        return (_as_given(job, flags),)
    if not is_recent:
        why = "older builds lose log-probabilities with it"
        install = "serve install llamacpp --from-source"
        if job.draft:
            message = f"The installed llamacpp is too old for --draft: {why}."
            raise StokerError("draft-unsupported", message, f"Take it off PATH, and run `{install}`.")
        return (Speculation(f"{why}; `{install}` makes a new one"),)
    lookup = Speculation("text that repeats is checked at once", ("ngram",), _lookup_tokens(flags))
    objection = _against_lookup(job, flags, slots * (1 + lookup.tokens))
    if job.draft:
        draft = Speculation("--draft asks for it", ("draft",), flags.draft_tokens, _draft_quantize(job))
        return (draft,) if objection else (_with_lookup(draft, lookup), draft)
    if own := own_method(job.model):
        own = replace(own, tokens=flags.draft_tokens)
        return (own, NO_MEMORY) if objection else (_with_lookup(own, lookup), own, lookup, NO_MEMORY)
    return (Speculation(objection),) if objection else (lookup, NO_MEMORY)


def own_method(model: Model) -> Speculation | None:
    """Speculation with what was published for it: the model's prediction heads, or else its drafter."""
    if model.weights.prediction_layers and runs_heads(model):
        return Speculation("the model has them", ("mtp",))
    drafter = model.drafter
    if drafter and not _against_drafter(drafter, model):
        return Speculation("it is published with the model", ("draft",))
    return None


def _against_drafter(drafter: Model, model: Model) -> str | None:
    table = features.read_table()
    for feature in features.features_of(drafter):
        if feature not in features.known_features():
            return f"drafters with the {feature.kind} {feature.name}"
    if drafter.architecture == model.architecture and not runs_heads(model):
        return f"the prediction heads of {model.architecture}"
    is_hidden = model.weights.format == "gguf" and model.architecture not in table["shows hidden states"]
    if drafter.drafts_by != "mtp" and is_hidden:
        return f"{drafter.drafts_by} drafters for {model.architecture}"
    return None


def _type_of(method: str, job: Job) -> str:
    drafts_by = job.for_draft().model.drafts_by if method == "draft" else None
    return DRAFTER_TYPES[drafts_by] if drafts_by else TYPES[method]


def flags_for(job: Job, setup: Setup, draft: Path | None) -> dict[str, object]:
    flags: dict[str, object] = {}
    if setup.speculation.methods and not setup.speculation.by_arguments:
        flags["--spec-type"] = ",".join(_type_of(method, job) for method in setup.speculation.methods)
    if draft:
        flags["--spec-draft-model"] = draft
        flags["--spec-draft-ngl"] = "0" if setup.device.kind == "cpu" else "all"
    return flags


def _with_lookup(speculation: Speculation, lookup: Speculation) -> Speculation:
    """Add n-gram lookup to a method. The server tries the lookup first, since it is free."""
    tokens = max(speculation.tokens, lookup.tokens)
    return replace(speculation, methods=(*speculation.methods, "ngram"), tokens=tokens)


def _against_lookup(job: Job, flags: UserFlags, step_tokens: int) -> str | None:
    if job.model.shape.hybrid:
        return "each lookup would copy the model's recurrent state"
    if step_tokens > flags.batch_tokens:  # It fails requests whose guesses it must split.
        return "the lookups of so many requests would not fit in one batch"
    return None


def _lookup_tokens(flags: UserFlags) -> int:
    return flags.count("--spec-ngram-simple-size-m") or LOOKUP_TOKENS


def _as_given(job: Job, flags: UserFlags) -> Speculation:
    types = set((flags.text("--spec-type") or "").split(",")) - {"", "none"}
    given = Speculation("the arguments after `--` decide it", by_arguments=True)
    length = flags.draft_tokens
    if flags.has("--spec-draft-model", "--spec-draft-hf"):
        why = f"{given.why}; the plan does not count that draft's memory"
        given = replace(given, why=why, methods=("custom",), tokens=length)
    elif job.draft and _type_of("draft", job) in types:
        given = replace(given, methods=("draft",), tokens=length, draft_quantize=_draft_quantize(job))
    elif TYPES["mtp"] in types:
        given = replace(given, methods=("mtp",), tokens=length)
    if flags.has("--spec-default") or any(name.startswith("ngram") for name in types):
        return _with_lookup(given, Speculation(tokens=_lookup_tokens(flags)))
    return given


def _draft_quantize(job: Job) -> str | None:
    """The draft's precision: eight bits halve its time. Refuses a draft that the server would refuse."""
    rule = f"llamacpp allows a difference of {VOCABULARY_SLACK}"
    draft = common.require_like_vocabulary(job, VOCABULARY_SLACK, rule)
    if draft.drafts_by and (unsupported := _against_drafter(draft, job.model)):
        message = f"llamacpp does not support {unsupported}."
        job.predict_failure("architecture-unsupported", message, "Leave out --draft.")
    return None if draft.weights.format == "gguf" else "8bit"
