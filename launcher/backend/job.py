"""What a backend is asked about: the job, a way to run it, and the memory which that takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from launcher.backend.arguments import EngineArguments
from launcher.config import Dtype, Settings
from launcher.errors import StokerError
from launcher.hardware.machine import Device, DeviceKind, Machine
from launcher.models.model import Model

UNOPTIMISED = "unoptimised"  # marks a build that works, but is slower than `serve install` would make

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
    features: frozenset[str] = frozenset()  # Stoker looks only for UNOPTIMISED


@dataclass(frozen=True)
class Job:
    """One model on one kind of device: what a backend is asked about."""

    model: Model
    machine: Machine
    settings: Settings
    devices: tuple[Device, ...]  # the ones that may be used, best first
    environments: tuple[Environment, ...] = ()  # every install that was found, of any engine
    engine: str = "This engine"  # the name of the backend that is asked, for messages
    draft: Model | None = None  # the one that --draft names

    @property
    def device(self) -> Device:
        return self.devices[0]

    @property
    def arguments(self) -> EngineArguments:
        """The user's words after `--`."""
        return EngineArguments(self.settings.engine_args)

    @property
    def named_environment(self) -> Environment | None:
        """The one that --engine-python names."""
        return next(
            (found for found in self.environments if found.executable == self.settings.engine_python), None
        )

    def for_draft(self) -> "Job":
        """The draft as a job of its own, for the same engine."""
        assert self.draft is not None
        settings = self.settings.with_flags(backend=self.engine, draft=None, no_speculation=True, name=None)
        return replace(self, model=self.draft, settings=settings, draft=None)

    def predict_failure(self, cause: str, message: str, fix: str | None = None) -> None:
        """Refuse for a reason that --force may override."""
        if not self.settings.force:
            raise StokerError(cause, message, fix)


@dataclass(frozen=True)
class Speculation:
    """Tokens are guessed cheaply, and the model checks several in one step. Its answers stay its own."""

    why: str = "this engine generates one token at a time"
    # ngram: from the request's own text; mtp: by the model's prediction heads; draft: by `Job.draft`
    methods: tuple[Literal["ngram", "mtp", "draft", "custom"], ...] = ()
    tokens: int = 0  # the most that are guessed in a step, for one request
    draft_quantize: str | None = None  # what the draft's weights are to be made
    by_arguments: bool = False  # the user's words after `--` decide it


@dataclass(frozen=True)
class Setup:
    """One way to run a job. The planner tries several, until one fits in memory."""

    devices: tuple[Device, ...]
    dtype: Dtype
    context: int
    quantize: str | None = None  # "8bit", "6bit", "5bit" or "4bit": what the weights are to be made
    nodes: int = 1
    cpu_layers: int = 0  # layers that stay on the CPU, since the accelerator is too small
    cpu_expert_layers: int = 0  # layers of which only the experts do
    cache_bits: int = 16  # 8: the cache is quantised
    concurrency: int = 8  # requests that generate at once, in each copy
    cache_size: int = 0  # read `cache_tokens`, which is never less than one context
    stages: int = 1  # pipeline stages on each node
    copies: int = 1  # data parallel: each has its own devices and cache
    speculation: Speculation = Speculation()
    batch_tokens: int = 0  # to embed or rerank: the most in a forward pass, unless one input has more

    @property
    def cache_tokens(self) -> int:
        """The tokens that all requests to one copy share."""
        return max(self.cache_size, self.context)

    @property
    def largest_pass(self) -> int:
        """The most tokens that are embedded or reranked at once: a batch, or the longest input."""
        return max(self.batch_tokens, self.context)

    @property
    def tensor_parallel(self) -> int:
        """The devices that share each layer, in an engine that splits heads."""
        return len(self.devices) // (self.stages * self.copies)

    @property
    def spills(self) -> bool:
        """Some of the work is left to the CPU."""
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
        """The draft has as large a cache as the model, and is whole on the same devices."""
        whole = replace(self, cpu_layers=0, cpu_expert_layers=0, speculation=Speculation())
        return replace(whole, quantize=self.speculation.draft_quantize)

    def weight_bytes(self, model: Model, dequantize: bool = False) -> int:
        """The size of the weights on the fullest device."""
        weights, shape, stages = model.weights, model.shape, self.stages * self.nodes
        shrunk = weights.linear_values if self.quantize else 0
        quantized = int(shrunk * BYTES_PER_QUANTIZED_VALUE.get(self.quantize or "", 0))
        whole = (weights.plain_values - shrunk) * self.value_bytes + weights.packed_bytes + quantized
        whole = weights.parameters * self.value_bytes if dequantize else whole
        if stages > 1:  # A stage has whole layers; the first has the embedding too, and the last the output.
            table = min(shape.vocabulary * shape.hidden * self.value_bytes, whole // 2)
            layers = whole - table * (2 if weights.has_output_layer else 1)
            whole = table + layers * math.ceil(shape.layers / stages) // shape.layers
        return whole // self.tensor_parallel

    def tensor_parallel_cache_bytes(self, model: Model) -> int:
        """The cache on each device. Key heads are copied if devices outnumber them, and latents always."""
        shape = model.shape
        ways = 1 if shape.has_latent_attention else max(1, min(self.tensor_parallel, shape.kv_heads))
        whole = shape.kv_bytes_per_token * self.cache_tokens * self.value_bytes // 2
        return whole // (ways * self.stages * self.nodes)


@dataclass(frozen=True)
class Memory:
    """Bytes on each device. `host` is the main memory that an engine on accelerators needs besides."""

    weights: int
    kv_cache: int
    overhead: int
    host: int = 0
    kv_cache_min: int | None = None  # one request of full context; None: the planner works it out

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.overhead


@dataclass(frozen=True)
class Pace:
    """How long one client waits for a token: the time to read the weights, and fixed costs."""

    bandwidth_share: float  # of the memory's bandwidth, that the engine reaches
    seconds_per_token: float = 0
    seconds_per_layer: float = 0
    least_seconds: float = 0  # where the CPU cannot hand the device its work any faster
    unread_bytes: int = 0  # of `Memory.weights`, besides the experts that a token does not use


@dataclass(frozen=True)
class ConversionCost:
    """The bytes of main memory and of disk that a converter needs at its peak."""

    memory: int = 0
    disk: int = 0


@dataclass(frozen=True)
class Change:
    """A difference from the model as published, with its reason. The plan lists each one."""

    what: str
    before: Any
    after: Any
    why: str

    def __str__(self) -> str:
        before, after = map(_describe, (self.before, self.after))
        is_new_table = self.before is None and isinstance(self.after, Mapping)
        return f"{self.what}: {f'added {after}' if is_new_table else f'{before} -> {after}'} ({self.why})"

    def to_json(self) -> dict[str, Any]:
        return {"what": self.what, "from": self.before, "to": self.after, "why": self.why}


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {item}" for key, item in value.items()) + "}"
    return "none" if value is None else str(value)
