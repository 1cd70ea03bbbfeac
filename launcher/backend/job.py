"""What a backend is asked about: the job, a way to run it, and the memory that this takes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from launcher.backend.arguments import EngineArguments
from launcher.config import Dtype, Preference, Settings
from launcher.errors import StokerError
from launcher.hardware.machine import Device, DeviceKind, Machine
from launcher.models.model import Model

# With their scales: one float32 a row at 8 bits, and one for each 64 values at 4.
BYTES_PER_QUANTIZED_VALUE = {"8bit": 1.01, "4bit": 0.5625}


@dataclass(frozen=True)
class Environment:
    """An installed engine. A backend keeps further facts about its installs in a subclass."""

    executable: Path  # its Python, its server program or its container runtime
    packages: Mapping[str, str] = field(default_factory=dict)  # the versions in it, by normalised name
    accelerator: DeviceKind = "cpu"  # what it was built for; it also runs on the CPU
    cuda: tuple[int, ...] = ()  # the CUDA version that it was built with
    pins: tuple[str, ...] | None = None  # the pip requirements that Stoker installed; None if the user did
    folder: Path | None = None  # set if Stoker may remove it


@dataclass(frozen=True)
class Job:
    """One model on one kind of device: what a backend is asked about."""

    model: Model
    machine: Machine
    settings: Settings
    devices: tuple[Device, ...]  # the devices that may be used, best first
    environments: tuple[Environment, ...] = ()  # every install that was found, of any engine
    engine: str = "This engine"  # the name of the backend that is asked, for messages
    draft: Model | None = None  # the model that --draft names
    failed_installs: tuple[object, ...] = ()  # the `Needs` whose engines did not start in this run
    peers: Mapping[str, Collection[str]] = field(default_factory=dict)  # each backend's kinds and formats
    drafts_for: Model | None = None  # in a draft's own job, the model that is served

    @property
    def device(self) -> Device:
        return self.devices[0]

    @property
    def preference(self) -> Preference:
        """What the plan is for: --prefer, or the default for these devices."""
        if self.settings.prefer:
            return self.settings.prefer
        # An engine that falls back to the CPU keeps the preference of the machine's cards.
        cards = self.machine.accelerators if self.device.kind == "cpu" else self.devices
        return "quality" if any(card.is_for_data_centres for card in cards) else "balanced"

    @property
    def arguments(self) -> EngineArguments:
        """The user's arguments after `--`."""
        return EngineArguments(self.settings.engine_args)

    @property
    def named_environment(self) -> Environment | None:
        """The environment that --engine-python names."""
        named = (found for found in self.environments if found.executable == self.settings.engine_python)
        return next(named, None)

    def for_draft(self) -> "Job":
        """The draft, or else the model's published drafter, as a job of its own for the same engine."""
        draft = self.draft or self.model.drafter
        assert draft is not None
        settings = self.settings.with_flags(backend=self.engine, draft=None, no_speculation=True, name=None)
        return replace(self, model=draft, settings=settings, draft=None, drafts_for=self.model)

    def predict_failure(self, cause: str, message: str, fix: str | None = None) -> None:
        """Refuse for a reason that --force may override."""
        if not self.settings.force:
            raise StokerError(cause, message, fix)

    def suggest_engine(self, kind_or_format: str) -> str:
        """The start of a fix, which names the engines for a kind of device or a weight format."""
        names = [name for name, offered in self.peers.items() if kind_or_format in offered]
        return f"Use --backend {' or '.join(names)}" if names else "Choose another --backend"


@dataclass(frozen=True)
class Speculation:
    """Speculative decoding settings."""

    why: str = "this engine generates one token at a time"  # the reason that the plan shows
    # ngram: lookup in the request's own text; mtp: the model's prediction heads; draft: `Job.for_draft()`
    methods: tuple[Literal["ngram", "mtp", "draft", "custom"], ...] = ()
    tokens: int = 0  # the most draft tokens in one step, for one request
    draft_quantize: str | None = None  # like `Setup.quantize`, for the draft model
    by_arguments: bool = False  # the user's arguments after `--` decide it
    model_tokens: int = 0  # with ngram beside heads or a draft: the most tokens that those guess
    needs_one_copy: bool = False  # the engine cannot do it with data parallelism


@dataclass(frozen=True)
class Setup:
    """One way to run a job. The planner tries several, until one fits in memory."""

    devices: tuple[Device, ...]
    dtype: Dtype
    context: int
    quantize: str | None = None  # quantise the weights to "8bit", "6bit", "5bit" or "4bit"
    nodes: int = 1
    cpu_layers: int = 0  # layers that are offloaded to the CPU
    cpu_expert_layers: int = 0  # layers whose experts are offloaded to the CPU
    cache_bits: int = 16  # 8: the KV cache is quantised
    concurrency: int = 8  # requests that generate at once, in each copy
    cache_size: int = 0  # the cache that the planner asks for; read `cache_tokens` instead
    stages: int = 1  # pipeline parallel: the stages on each node
    copies: int = 1  # data parallel: each copy has its own devices and cache
    speculation: Speculation = Speculation()
    batch_tokens: int = 0  # to embed or rerank: the tokens in a forward pass, unless one input has more
    step_tokens: int = 0  # to generate: the tokens of prompts in a forward pass. 0: the backend's default

    @property
    def cache_tokens(self) -> int:
        """The size of the KV cache that all requests to one copy share. It is at least one context."""
        return max(self.cache_size, self.context)

    @property
    def largest_pass(self) -> int:
        """The most tokens that are embedded or reranked at once: a batch, or the longest input."""
        return max(self.batch_tokens, self.context)

    @property
    def tensor_parallel(self) -> int:
        """The number of devices that share each layer, if `Support.splits_heads`."""
        return len(self.devices) // (self.stages * self.copies)

    @property
    def spills(self) -> bool:
        """Whether any layers or experts are offloaded to the CPU."""
        return bool(self.cpu_layers or self.cpu_expert_layers)

    @property
    def device(self) -> Device:
        return self.devices[0]

    @property
    def shares(self) -> int:
        """The number of devices that hold one copy, over all nodes."""
        return len(self.devices) * self.nodes // self.copies

    @property
    def value_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    def for_draft(self) -> "Setup":
        """The draft model's setup: the same devices and cache size, and nothing offloaded."""
        whole = replace(self, cpu_layers=0, cpu_expert_layers=0, speculation=Speculation())
        return replace(whole, quantize=self.speculation.draft_quantize)

    def weight_bytes(self, model: Model, dequantize: bool = False) -> int:
        """The size of the weights on the fullest device."""
        weights = model.weights
        shape = model.shape
        if dequantize:
            whole = weights.parameters * self.value_bytes
        else:
            shrunk = weights.linear_values if self.quantize else 0
            quantized = int(shrunk * BYTES_PER_QUANTIZED_VALUE.get(self.quantize or "", 0))
            whole = (weights.plain_values - shrunk) * self.value_bytes + weights.packed_bytes + quantized
        stages = self.stages * self.nodes
        if stages > 1:  # A stage has whole layers; the first has the embedding too, and the last the output.
            table = min(shape.vocabulary * shape.hidden * self.value_bytes, whole // 2)
            layers = whole - table * (2 if weights.has_output_layer else 1)
            whole = table + layers * math.ceil(shape.layers / stages) // shape.layers
        return whole // self.tensor_parallel

    def tensor_parallel_cache_bytes(self, model: Model) -> int:
        """The KV cache on each device. Latents are replicated, and so are KV heads if they are too few."""
        shape = model.shape
        ways = 1 if shape.has_latent_attention else max(1, min(self.tensor_parallel, shape.kv_heads))
        whole = shape.kv_bytes_per_token * self.cache_tokens * self.value_bytes // 2
        return whole // (ways * self.stages * self.nodes)


@dataclass(frozen=True)
class Memory:
    """The memory that a setup takes, in bytes on each device."""

    weights: int
    kv_cache: int
    overhead: int
    host: int = 0  # the main memory that an engine on accelerators needs as well
    kv_cache_min: int | None = None  # the cache for one request of full context. None: the planner finds it

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.overhead


@dataclass(frozen=True)
class Pace:
    """The time for one token with one client: reading the weights, and fixed costs."""

    bandwidth_share: float  # the share of the memory's bandwidth that the engine reaches
    seconds_per_token: float = 0
    seconds_per_layer: float = 0
    least_seconds: float = 0  # a lower limit, where the CPU cannot launch kernels any faster
    unread_bytes: int = 0  # the part of `Memory.weights` that a token does not read, apart from idle experts


@dataclass(frozen=True)
class ConversionCost:
    """The bytes of main memory and of disk that a converter needs at its peak, and roughly its time."""

    memory: int = 0
    disk: int = 0
    seconds: float = 0


@dataclass(frozen=True)
class Change:
    """A difference from the model as published, with its reason. The plan lists each one."""

    what: str
    before: Any
    after: Any
    why: str

    def __str__(self) -> str:
        if self.before is None and isinstance(self.after, Mapping):
            return f"{self.what}: added {_describe(self.after)} ({self.why})"
        return f"{self.what}: {_describe(self.before)} -> {_describe(self.after)} ({self.why})"

    def to_json(self) -> dict[str, Any]:
        return {"what": self.what, "from": self.before, "to": self.after, "why": self.why}


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {item}" for key, item in value.items()) + "}"
    return "none" if value is None else str(value)
