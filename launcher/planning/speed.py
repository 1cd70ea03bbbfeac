"""The tokens a second that one client can expect. Each token reads the active weights once."""

from dataclasses import dataclass
from statistics import median
from typing import Literal

from launcher.backend import Backend, Job, Setup, Support
from launcher.hardware.bandwidth import bandwidth

BELOW = 0.7  # the ends of the range, as multiples of the estimate
ABOVE = 1.35
ALL_REDUCE_SECONDS = 50e-6  # for each layer under tensor parallelism
# scaled: the estimate, corrected by what another precision of the model showed on this engine
Source = Literal["estimated", "scaled", "measured"]
SOURCE_NOTES = {"estimated": "", "scaled": ", going by a similar run", "measured": ", as measured here"}


@dataclass(frozen=True)
class Speed:
    low: float
    high: float
    source: Source = "estimated"

    @classmethod
    def around(cls, rate: float, share: float, source: Source) -> "Speed":
        return cls(_rounded((1 - share) * rate), _rounded((1 + share) * rate), source)

    def describe(self) -> str:
        return f"{self} tokens a second for one client{SOURCE_NOTES[self.source]}"

    def to_json(self) -> dict[str, float]:
        return {"low": self.low, "high": self.high}

    def __str__(self) -> str:
        digits = 0 if self.low >= 3 else 1
        return f"{self.low:.{digits}f} to {self.high:.{digits}f}"


@dataclass(frozen=True)
class MeasuredSpeed:
    """What single clients got from one setup of a model, in tokens a second."""

    setup: str  # a digest of all that its speed depends on
    family: str  # likewise, without the precision
    samples: tuple[float, ...]  # oldest first
    estimate: float | None = None  # the lower end of the estimate for that setup

    @property
    def rate(self) -> float:
        return median(self.samples)


def estimate_speed(backend: Backend, job: Job, support: Support, setup: Setup) -> Speed | None:
    shape = job.model.shape
    weights = job.model.weights
    rates = [bandwidth(job.machine, device) or 0 for device in setup.devices]
    pace = backend.pace(job, setup)
    if job.model.pooling or not pace or not all(rates):
        return None
    alone = Setup(setup.devices[:1], setup.dtype, setup.context, setup.quantize)
    whole = backend.memory(job, support, alone).weights
    stored_experts = whole * weights.expert_values / weights.parameters if shape.active_experts else 0
    experts = stored_experts * shape.active_experts / max(shape.experts, shape.active_experts, 1)
    others = max(whole - stored_experts - pace.unread_bytes, whole / 100)
    cpu_expert_layers = max(setup.cpu_layers, setup.cpu_expert_layers)
    on_cpu = (others * setup.cpu_layers + experts * cpu_expert_layers) / shape.layers
    # Devices that hold different layers take turns, so only tensor parallelism adds bandwidth.
    ways = setup.tensor_parallel if support.splits_heads else 1
    seconds = (others + experts - on_cpu) / (pace.bandwidth_share * min(rates) * ways)
    seconds += on_cpu / (bandwidth(job.machine, job.machine.host) or 1) + pace.seconds_per_token
    seconds += shape.layers * (pace.seconds_per_layer + (ALL_REDUCE_SECONDS if ways > 1 else 0))
    rate = 1 / max(seconds, pace.least_seconds)
    return Speed(_rounded(BELOW * rate), _rounded(ABOVE * rate))


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
