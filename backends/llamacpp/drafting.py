"""Speculative decoding on llama.cpp: the methods that suit a job, and their flags."""

from dataclasses import replace
from pathlib import Path

from launcher.backend import Job, Model, Setup, Speculation, StokerError

from .. import common
from .conversion.convertible import has_projector
from .install import features
from .install.binary import LlamaServer
from .request_limit import gguf_architecture
from .server_flags import DRAFT_TOKENS, UserFlags, runs_heads

# Builds from before this flag lose the log-probabilities of drafted tokens; see answers/drafted_tokens.py.
SINCE = "--spec-draft-sampling"
# From this flag on, all slots share one draft model, and a request cannot turn speculation off.
LENGTH_FLAG = "--spec-draft-n-max"
OLD_LOOKUP_FLAG = "--spec-ngram-size-m"
HEADS_BEFORE_SINCE = ("qwen35", "qwen35moe")
TYPES = {"ngram": "ngram-simple", "mtp": "draft-mtp", "draft": "draft-simple"}
DRAFTER_TYPES = {"mtp": "draft-mtp", "eagle3": "draft-eagle3", "dflash": "draft-dflash"}
LOOKUP_TOKENS = 48  # its default
VOCABULARY_SLACK = 128
# With a draft that it cannot use, it says this and serves without.
FATAL_OUTPUT = {"target and draft vocabs are not compatible": "draft-mismatch"}
OWN_METHOD = ("--spec-type", "--spec-default", "--spec-draft-model", "--spec-draft-hf")
NO_MEMORY = Speculation("no memory is spare for more")
INSTALL = "serve install llamacpp --from-source"


def choices(job: Job, server: LlamaServer, slots: int) -> tuple[Speculation, ...]:
    """The methods, best first. `slots`: the highest concurrency."""
    flags = UserFlags(job.settings.engine_args)
    if flags.has(*OWN_METHOD):
        return (_as_given(job, flags),)
    lookup = Speculation("text that repeats is checked at once", ("ngram",), _lookup_tokens(flags))
    objection = _against_lookup(job, server, flags, slots * (1 + lookup.tokens))
    if job.draft:
        if not can_draft(job, server):
            fix = f"Run `{INSTALL}`." if server.is_ready else f"Take it off PATH, and run `{INSTALL}`."
            raise StokerError("draft-unsupported", "The installed llamacpp is too old for this --draft.", fix)
        draft = Speculation("--draft asks for it", ("draft",), draft_quantize=_draft_quantize(job))
        drafts = _at_each_length(job, flags, draft)
        return drafts if objection else (*(_with_lookup(each, lookup) for each in drafts), drafts[-1])
    own = own_method(job)
    if own and can_draft(job, server):
        owns = _at_each_length(job, flags, own)
        if objection:
            return (*owns, NO_MEMORY)
        return (*(_with_lookup(each, lookup) for each in owns), owns[-1], lookup, NO_MEMORY)
    return (Speculation(objection),) if objection else (lookup, NO_MEMORY)


def is_by_request(server: LlamaServer) -> bool:
    """Whether it is one of the older builds, in which a request can turn speculation off."""
    return not server.has_flag(LENGTH_FLAG)


def can_draft(job: Job, server: LlamaServer) -> bool:
    """Whether the build runs the job's --draft, or else the model's own heads or drafter."""
    if server.has_flag(SINCE):
        return True
    if is_by_request(server):  # Each slot would have a cache of its own for the draft.
        return False
    if job.draft and not job.draft.drafts_by:
        return True
    drafter = job.draft or job.model.drafter
    has_heads = job.model.weights.prediction_layers and not job.draft
    is_heads = has_heads or (drafter is not None and drafter.drafts_by == "mtp")
    return bool(is_heads) and job.model.architecture in HEADS_BEFORE_SINCE


def what_our_build_adds(job: Job, server: LlamaServer) -> str:
    """The plan's tip for a job on conda-forge's build."""
    gains = []
    if not job.settings.no_speculation and not job.model.pooling:
        if own_method(job) and not can_draft(job, server):
            gains.append("speculation with the model's heads or drafter")
        elif not job.model.shape.hybrid:
            gains.append("more speculation")
    if not job.model.pooling:
        gains += ["prefixes shared between requests", "presence_penalty"]
    return f"`{INSTALL}` would add {', '.join(gains[:-1])} and {gains[-1]}." if gains else ""


def planned_length(speculation: Speculation) -> int | None:
    """The value of --spec-draft-n-max, whose default differs between builds. None: it is not needed."""
    if speculation.by_arguments or not {"mtp", "draft"} & set(speculation.methods):
        return None
    return speculation.model_tokens or speculation.tokens


def _at_each_length(job: Job, flags: UserFlags, speculation: Speculation) -> tuple[Speculation, ...]:
    """The longest first. On a CPU each guess costs too much for more than the engine's default."""
    lengths = [flags.draft_tokens]
    if "draft" in speculation.methods and job.device.kind != "cpu" and not flags.has(LENGTH_FLAG):
        lengths = common.draft_lengths(job.for_draft().model, DRAFT_TOKENS)
    return tuple(replace(speculation, tokens=length) for length in lengths)


def own_method(job: Job) -> Speculation | None:
    """Speculation with what was published for it: the model's prediction heads, or else its drafter."""
    model = job.model
    if common.expects_many_clients(job):
        return None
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
    if drafter.drafts_by == "mtp" and drafter.architecture == model.architecture and not runs_heads(model):
        return f"the prediction heads of {model.architecture}"
    architecture = gguf_architecture(model)
    if drafter.drafts_by != "mtp" and architecture and architecture not in table["shows hidden states"]:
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
    return replace(
        speculation, methods=(*speculation.methods, "ngram"), tokens=tokens, model_tokens=speculation.tokens
    )


def _against_lookup(job: Job, server: LlamaServer, flags: UserFlags, step_tokens: int) -> str | None:
    if is_by_request(server) and not server.has_flag(OLD_LOOKUP_FLAG):
        return f"this build has no lookup; `{INSTALL}` makes one that has"
    if is_by_request(server) and has_projector(job.model):
        return "this build has no lookup for a model that reads images"
    if job.model.shape.hybrid:
        return "each lookup would copy the model's recurrent state"
    if step_tokens > flags.batch_tokens:  # It fails requests whose guesses it must split.
        return "the lookups of so many requests would not fit in one batch"
    return None


def _lookup_tokens(flags: UserFlags) -> int:
    return flags.count("--spec-ngram-simple-size-m") or flags.count(OLD_LOOKUP_FLAG) or LOOKUP_TOKENS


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
