"""Embedding and reranking: the models that llama.cpp computes exactly, and the sizes of its batches."""

from collections.abc import Iterator
from dataclasses import replace

from launcher.backend import Change, Job, Model, Pooling, Setup, StokerError, options

from ..common import POOLING_MODES, require_exact_pooling
from .server_flags import STEP_TOKENS, UserFlags

# Each token is compared with all the others of its batch, whatever their text, so larger ones are slower.
BATCH_TOKENS = 2048
SLOTS = 32
# Their GGUF head can hold dense layers.
BERTS = ("bert", "camembert", "distilbert", "roberta", "xlm-roberta")
RERANKERS = ("bert", "modernbert", "roberta", "xlm-roberta")


def require_exact(job: Job, is_recent: bool) -> None:
    """Refuse a model that would give other vectors or scores once it is converted to GGUF."""
    model = job.model
    pooling = model.pooling
    if pooling is None:
        return
    require_exact_pooling(job, _difference(model, pooling))
    # Older builds give a head's outputs only when they rerank texts.
    if (pooling.dense or not pooling.modes) and not is_recent:
        message = "The installed llamacpp is too old for this model."
        fix = "Take it off PATH, and run `serve install llamacpp --from-source`."
        raise StokerError("architecture-unsupported", message, fix)


def _difference(model: Model, pooling: Pooling) -> str | None:
    """The part of the model that llama.cpp would compute differently, if there is one."""
    config = model.text_config
    kind = model.text_type
    activation = config.get("hidden_act") or config.get("activation") or "gelu"
    if kind in BERTS and not str(activation).startswith("gelu"):
        return f"a {kind} model with the activation {activation}"
    positions = config.get("position_embedding_type", "absolute")
    if kind in BERTS and not model.needs_code and positions != "absolute":
        return f"a {kind} model with relative positions"
    if "t5" in kind:
        return "embedding with T5"
    if model.shape.caches and (config.get("is_causal") is False or model.needs_code or kind in BERTS):
        return "a decoder that embeds with attention of its own"
    if model.architecture == "Gemma3TextModel" and not config.get("use_bidirectional_attention"):
        return "a Gemma3TextModel with causal attention"
    if not pooling.modes:
        return None if kind in RERANKERS else f"reranking with {model.architecture}"
    return None if _holds_dense(model, pooling) else "this model's dense layers"


def _holds_dense(model: Model, pooling: Pooling) -> bool:
    if not pooling.dense:
        return True
    first, *later = pooling.dense
    if any(layer.activation != "Identity" for layer in later):
        return False
    if model.text_type in BERTS and not model.needs_code:
        is_narrow_tanh = first.activation == "Tanh" and first.outputs <= first.inputs
        return pooling.modes[0] != "lasttoken" and (is_narrow_tanh or first.activation == "Identity")
    # EmbeddingGemma's two projections, as upstream's converter finds them.
    layers = [(layer.folder, layer.weights, layer.activation) for layer in pooling.dense]
    expected = [(f"{number}_Dense", "model.safetensors", "Identity") for number in (2, 3)]
    return model.architecture == "Gemma3TextModel" and layers == expected and later[0].outputs == first.inputs


def with_batch(job: Job, setup: Setup) -> tuple[UserFlags, Setup]:
    """The user's flags and the setup, with the model's batch sizes added to both."""
    flags = UserFlags(job.settings.engine_args)
    is_decoder = bool(job.model.shape.caches or job.model.shape.states)
    fastest = STEP_TOKENS if setup.device.kind == "cpu" else BATCH_TOKENS
    whole = max(setup.context, min(setup.batch_tokens, fastest))
    # An input is read in one step, unless the last token of a decoder is all that counts.
    reads_in_steps = is_decoder and _reads_last_token(job.model)
    step = STEP_TOKENS if reads_in_steps else whole
    sizes = flags.other_options({}, batch_size=step, ubatch_size=step)
    # A decoder's cache holds all that the gateway sends at once, and the server wants room for one more.
    cells = max(setup.context, BATCH_TOKENS) + 1 if is_decoder else whole
    return UserFlags((*sizes, *flags.words)), replace(setup, cache_size=cells)


def _reads_last_token(model: Model) -> bool:
    is_causal = model.architecture not in ("LlamaBidirectionalModel", "Gemma3TextModel", "llama-embed")
    return is_causal and model.pooling is not None and model.pooling.modes in (("lasttoken",), ())


def task_flags(job: Job) -> tuple[str, ...]:
    """The flags to embed or rerank. --pooling is needed only if the GGUF header names none."""
    pooling = job.model.pooling
    mode = None
    if pooling and pooling.scoring:  # The gateway scores the last hidden state.
        mode = "last"
    elif job.model.task == "rerank":
        mode = "rank"
    elif pooling and pooling.is_assumed and job.model.weights.format == "gguf":
        mode = POOLING_MODES[pooling.modes[0]]
    return (*options(embeddings=True), *job.arguments.other_options({}, pooling=mode))


def notes(model: Model) -> Iterator[Change]:
    if model.task == "rerank" and model.config.get("loses_token_types"):
        why = "llama.cpp does not mark which tokens are the document's; serve the model that it was made from"
        yield Change("scores", "as trained", "approximate", why)
