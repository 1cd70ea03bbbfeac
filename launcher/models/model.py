"""A Model: the facts about a model that planning needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from launcher.chat_formats.tool_formats import tool_format_of
from launcher.config import Task
from launcher.models.origin import Origin
from launcher.models.pooling import Pooling
from launcher.models.presets import Presets
from launcher.models.quantization import Matrix
from launcher.models.quantization import Quantization as Quantization
from launcher.models.templates.reasoning import Reasoning, read_reasoning
from launcher.models.templates.rendering import shows_tools
from launcher.units import count, size
from launcher.workers.merging.steps import Merge

FEWEST_USEFUL_PARAMETERS = 50_000_000

DraftingMethod = Literal["mtp", "eagle3", "dflash"]


@dataclass(frozen=True)
class LayerCache:
    """What one attention layer keeps for each token."""

    layer: int
    kind: Literal["full", "sliding", "chunked", "latent"]
    heads: int  # for keys; a latent is one
    head_values: int  # a key and a value, or the latent
    window: int = 0  # the most tokens that a sliding or chunked layer reads

    @property
    def values(self) -> int:
        return self.heads * self.head_values


@dataclass(frozen=True)
class RecurrentState:
    """What one recurrent layer keeps for each request, however long that is."""

    layer: int
    heads: int
    convolution_values: int
    state_values: int


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate: int
    vocabulary: int
    context: int
    kv_bytes_per_token: int  # at 16 bits, over the layers that keep a cache
    expanded_kv_bytes_per_token: int  # the same, in an engine that does not keep latent attention compressed
    hybrid: bool = False  # some layers keep a recurrent state in place of a cache
    experts: int = 0
    rope_scaling: str | None = None
    caches: tuple[LayerCache, ...] = ()
    states: tuple[RecurrentState, ...] = ()
    active_experts: int = 0  # for each token
    expert_intermediate: int = 0  # 0: as `intermediate`

    @property
    def has_latent_attention(self) -> bool:
        return self.kv_bytes_per_token != self.expanded_kv_bytes_per_token

    @cached_property
    def layers_by_cache(self) -> Mapping[LayerCache, list[int]]:
        """The layers, grouped by their kind of cache. It is computed once: a plan asks thousands of times."""
        alike: dict[LayerCache, list[int]] = {}
        for cache in self.caches:
            alike.setdefault(replace(cache, layer=0), []).append(cache.layer)
        return alike

    def splits_over(self, devices: int) -> bool:
        kv_heads = max(1, self.kv_heads)
        return self.heads % devices == 0 and (kv_heads % devices == 0 or devices % kv_heads == 0)


@dataclass(frozen=True)
class Weights:
    format: Literal["safetensors", "pickle", "gguf", "mistral"]
    files: tuple[str, ...]
    stored_bytes: int
    parameters: int
    dtype: str  # of the values that are not quantised
    plain_values: int  # floating-point values, whose size follows the dtype that they are loaded in
    packed_bytes: int = 0  # quantised values and their scales, whose size does not
    linear_values: int = 0  # the plain values that loading in 8 or 4 bits would shrink
    has_fused_experts: bool = False  # each layer's experts are one tensor
    largest_values: int = 0
    unmappable_bytes: int = 0  # the largest pickle that must be read into memory whole
    quantization: Quantization | None = None
    estimated: bool = False  # some headers were not read
    expert_values: int = 0  # the parameters in the experts of a mixture
    vision_values: int = 0  # the parameters that read images or sound
    has_output_layer: bool = False  # if not, the embedding serves as one
    embedding_bytes: int = 0  # of a GGUF file, like the next two
    output_bytes: int = 0
    expert_bytes: int = 0
    projector: str | None = None  # the GGUF file that reads images
    projector_bytes: int = 0
    layers: int = 0  # of the language model, as the tensors' names count them; 0 if they do not
    prediction_layers: int = 0  # further layers that guess the tokens after the next; they are in the sizes
    matrices: tuple[Matrix, ...] = ()  # the kinds of linear layer, as far as their names are known
    has_plain_equivalent: bool = False  # in Mistral's layout, and can be copied into transformers'

    @property
    def readable_as(self) -> tuple[str, ...]:
        """The formats in which an engine can be given these weights, after a lossless copy if need be."""
        if self.format == "pickle":
            return ("safetensors",)
        return (self.format, "safetensors") if self.has_plain_equivalent else (self.format,)


@dataclass(frozen=True)
class ChatTemplate:
    name: str
    jinja: str
    stops: tuple[str, ...]
    why: str


@dataclass(frozen=True)
class Adapter:
    """A PEFT adapter and its base. The Model that holds it describes the merged result."""

    method: str  # LoRA, DoRA, ...
    config: Mapping[str, Any]
    weights: str  # the file's name in the adapter's folder
    base: Origin
    base_weights: Weights  # as they are stored
    base_vocabulary: int
    base_files: tuple[str, ...]  # those that the adapter does not replace
    merge: Merge | None  # None until the download, if the store sends no parts of files

    def to_json(self) -> dict[str, Any]:
        return {"method": self.method, "base": self.base.location, "base_revision": self.base.revision}


@dataclass(frozen=True)
class DrafterFacts:
    """What a drafter's files say about its use. 0 and empty mean unstated."""

    target_hidden: int = 0  # the hidden size of the model that it was made for
    target_layers: int = 0
    read_layers: tuple[int, ...] = ()  # it reads the inputs of these layers of that model
    tokens: int = 0  # that it was made to guess in a step


@dataclass(frozen=True)
class Model:
    origin: Origin
    config: Mapping[str, Any]
    text_config: Mapping[str, Any]  # the language model's part of the config
    model_type: str
    architecture: str
    shape: Shape
    weights: Weights
    native: bool = True  # transformers has its classes
    needs_code: bool = False  # the model or its tokenizer cannot load without the Python that it brings
    vision: bool = False
    chat_template: str | None = None
    chat_stops: tuple[str, ...] = ()  # text that ends a turn, where no token does
    overflows_float16: bool = False
    base_model: str | None = None  # of an unreadable quantisation: the original, as its model card says
    default_template: str | None = None  # `chat_template` joins all of them, if the model has several
    tool_template: str | None = None  # the one of several that is for requests with tools
    task: Task = "generate"
    pooling: Pooling | None = None  # unless the task is to generate
    given_template: ChatTemplate | None = None  # in place of the one in its files
    supplied_template: ChatTemplate | None = None  # its family's or its store's, if its files have none
    needs_template: str | None = None  # of a chat model whose format is not known: what shows that it chats
    presets: Presets = field(default_factory=Presets)
    mistral_tokenizer: str | None = None  # the file from which a prepared copy gets its tokenizer.json
    adapter: Adapter | None = None
    drafter: "Model | None" = None  # published beside it, for speculative decoding
    # Set if this is a drafter, which reads another model's hidden states and cannot generate alone.
    drafts_by: DraftingMethod | None = None
    drafter_facts: DrafterFacts = DrafterFacts()

    @property
    def origins(self) -> tuple[Origin, ...]:
        """The origins of all the files that must be on the disk: the model's, then its base's."""
        return (self.origin, self.adapter.base) if self.adapter else (self.origin,)

    @property
    def origin_by_file(self) -> dict[str, Origin]:
        """The origin of each file, by the name that engines look for. An adapter's weights are left out."""
        if not self.adapter:
            return dict.fromkeys(self.origin.files, self.origin)
        own = (name for name in self.origin.files if not name.startswith("adapter_"))
        return dict.fromkeys(self.adapter.base_files, self.adapter.base) | dict.fromkeys(own, self.origin)

    @property
    def is_downloaded(self) -> bool:
        return not any(origin.missing for origin in self.origins)

    @property
    def download_bytes(self) -> int:
        return sum(origin.download_bytes for origin in self.origins)

    def with_origins(self, origin: Origin, *base: Origin) -> "Model":
        """A copy with other origins, given in the order of `origins`."""
        return replace(self, origin=origin, adapter=self.adapter and replace(self.adapter, base=base[0]))

    def with_template(self, template: ChatTemplate | None) -> "Model":
        """A copy with this chat template, from which tool and reasoning formats are then read."""
        if template is None:
            return self
        return replace(
            self,
            given_template=template,
            chat_template=template.jinja,
            default_template=template.jinja,
            tool_template=None,
        )

    @property
    def has_tokenizer_file(self) -> bool:
        """Whether the folder that an engine loads will have a tokenizer.json."""
        return "tokenizer.json" in self.origin_by_file or self.mistral_tokenizer is not None

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether it generates with an encoder and a decoder, as T5 does."""
        return self.task == "generate" and bool(self.config.get("is_encoder_decoder"))

    @property
    def text_type(self) -> str:
        return str(self.text_config.get("model_type") or self.model_type)

    @property
    def is_for_tests(self) -> bool:
        """Whether it is too small to write sense, like the random models that people test with."""
        return self.weights.parameters < FEWEST_USEFUL_PARAMETERS

    @property
    def tool_format(self) -> str | None:
        """The tool-call format of its chat template: hermes, qwen3-xml, mistral or llama3."""
        found = tool_format_of(self.chat_template)
        return found.name if found else None

    @cached_property
    def shows_tools(self) -> bool:
        """Whether its chat template has a place for a request's tools."""
        return shows_tools(self.tool_template or self.default_template or "")

    @cached_property
    def reasoning(self) -> Reasoning:
        return read_reasoning(self.default_template)

    def describe(self) -> str:
        weights = self.weights
        stored = weights.quantization.label if weights.quantization else weights.dtype
        merged = f"{self.adapter.method} adapter of {self.adapter.base.name}, " if self.adapter else ""
        return (
            f"{self.origin.name}: {merged}{self.architecture}, {count(weights.parameters)} parameters, "
            f"{size(weights.stored_bytes)} in {stored}"
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.origin.name,
            "revision": self.origin.revision,
            "architecture": self.architecture,
            "parameters": self.weights.parameters,
            "weight_bytes": self.weights.stored_bytes,
            "kv_bytes_per_token": self.shape.kv_bytes_per_token,
            "context": self.shape.context,
            "format": self.weights.format,
            "adapter": self.adapter and self.adapter.to_json(),
        }
