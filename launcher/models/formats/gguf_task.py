"""What the model in a GGUF file is for, and how it pools, as its header says."""

import json
from dataclasses import asdict, dataclass

from pydantic import TypeAdapter

from launcher.config import Task
from launcher.errors import StokerError, usage_error
from launcher.models.formats.gguf_header import Header
from launcher.models.formats.output_layer import ENCODINGS, find_output_layer
from launcher.models.pooling import Pooling, TokenScoring
from launcher.models.task_choice import EXAMPLES, LACKS
from launcher.models.token_rerankers import as_pooling, find_scoring

MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by pooling_type
RANK = 4
# GGUF architectures that need no KV cache. Other models without causal attention are for sound or diffusion.
ENCODERS = """
    bert eurobert gemma-embedding gemma-embedding2 jina-bert-v2 jina-bert-v3 modern-bert neo-bert nomic-bert
    nomic-bert-moe
""".split()
NOT_SERVED = ("clip", "t5", "t5encoder")
GIVE_PROBABILITIES = ("qwen3", "qwen3vl")  # as rerankers: of "yes" against "no"


@dataclass(frozen=True)
class GgufTask:
    """A GGUF model's task. Our conversions store it whole: the format has no keys for prompts."""

    task: Task
    pooling: Pooling | None = None
    context: int | None = None

    KEY = "stoker.task"
    TOKENIZER = "model.gguf.tokenizer.json"  # beside those conversions

    def to_json(self) -> str:
        return json.dumps(asdict(self))


def read_gguf_task(name: str, header: Header, asked: Task | None) -> GgufTask:
    """The task that is asked for, or else the model's own. A senseless header raises ValueError."""
    own = _own_task(header)
    if own is None:
        message = f"{name} is a {header.kind} model, which does not generate text, embed it or rerank."
        raise StokerError("architecture-unsupported", message, "Choose a chat, embedding or reranking model.")
    if own.task == "generate" and (scoring := _token_scoring(name, header, asked)):
        return GgufTask("rerank", as_pooling(scoring, header.number("embedding_length")))
    if asked in (None, own.task):
        return own
    is_decoder = header.kind not in ENCODERS and header.get("attention.causal") is not False
    if is_decoder and asked == "generate":
        return GgufTask(asked)
    if asked == "embed" and own.task == "generate":
        return GgufTask(asked, _embedding(header, None))
    assert asked is not None
    fix = f"Leave out --task, and it will {own.task}; or choose a model such as {EXAMPLES[asked]}."
    raise usage_error(f"--task is {asked}, and {name} is a {header.kind} model that {LACKS[asked]}.", fix)


def _token_scoring(name: str, header: Header, asked: Task | None) -> TokenScoring | None:
    """How a file reranks that was converted as if its model generated."""
    scoring = find_scoring(f"{name} {header.metadata.get('general.name')}", header.kind, asked)
    layer = find_output_layer(header.tensors)
    if scoring and layer and layer.dtype not in ENCODINGS:
        message = f"{name} scores with {layer.name}, whose tensor type {layer.dtype} Stoker cannot read."
        raise StokerError("quantization-unsupported", message, "Use a Q4_K_M, Q6_K or Q8_0 file of it.")
    return scoring


def _own_task(header: Header) -> GgufTask | None:
    if isinstance(kept := header.metadata.get(GgufTask.KEY), str):
        return TypeAdapter(GgufTask).validate_json(kept)
    pooling_type = header.get("pooling_type")
    if header.kind in NOT_SERVED or not header.parameters:
        return None
    has_classifier = any(tensor.name.startswith("cls.") for tensor in header.tensors)
    if pooling_type == RANK or (header.kind in ENCODERS and pooling_type not in MODES and has_classifier):
        if header.kind in GIVE_PROBABILITIES:
            return GgufTask("rerank", Pooling((), dimensions=1, activation="Identity"))
        has_one_score = len(header.get("classifier.output_labels") or ()) <= 1
        return GgufTask("rerank", Pooling((), dimensions=1)) if has_one_score else None
    if pooling_type in MODES or header.kind in ENCODERS:
        return GgufTask("embed", _embedding(header, MODES.get(pooling_type)))
    return None if header.get("attention.causal") is False else GgufTask("generate")


def _embedding(header: Header, mode: str | None) -> Pooling:
    """An embedder's pooling. The format has no key for normalising; its readers do it by convention."""
    usual = "mean" if header.kind in ENCODERS else "lasttoken"
    dimensions = header.get("embedding_length_out") or header.get("embedding_length")
    return Pooling((mode or usual,), normalize=True, dimensions=int(dimensions or 0), is_assumed=mode is None)
