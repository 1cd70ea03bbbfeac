"""What will happen, and why."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher.backend import (
    Api,
    Backend,
    Change,
    ConversionCost,
    Environment,
    Install,
    Job,
    Launch,
    Memory,
    Needs,
    PythonNeeds,
    Setup,
    Site,
    Support,
)
from launcher.config import Settings, Task
from launcher.flags import options
from launcher.hardware.machine import Machine
from launcher.models.model import Model
from launcher.planning.calibration import Calibration
from launcher.planning.first_answer import FirstAnswer
from launcher.planning.recipes.recipe import Recipe
from launcher.planning.speed import MeasuredSpeed, Speed
from launcher.planning.tuning import Tuning

SCHEMA = 1
METHOD_NAMES = {"ngram": "n-gram lookup", "mtp": "prediction heads", "custom": "the engine's own method"}


def is_requantized(backend: Backend, job: Job, support: Support) -> bool:
    """Whether quantised weights are rounded again. If not, `Setup.quantize` is only for those in 16 bits."""
    return bool(backend.requantizations(job, support))


@dataclass(frozen=True)
class Rejection:
    backend: str
    cause: str
    why: str
    fix: str
    for_other_devices: bool = False  # the engine runs on no device of this machine's kind
    shortfall: tuple[bool, float] = (False, 0)  # see DoesNotFit

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("backend", "cause", "why", "for_other_devices")}


@dataclass(frozen=True)
class Constraints:
    """What the planner must avoid, besides the user's settings. A remedy adds to these, and plans again."""

    failed_dtypes: Mapping[tuple[str, str], str] = field(default_factory=dict)  # (backend, dtype): why
    failed_backends: tuple[Rejection, ...] = ()
    failed_installs: tuple[Needs, ...] = ()  # A backend may have another to offer.
    exceeds_float16: str | None = None  # the name of a tensor with values beyond its range
    forbids_speculation: bool = False
    forbids_installs: bool = False
    forbids_aims: bool = False  # A plan that --prefer chose has failed, so take the one that loses the least.
    # By model identity and backend. Unlike the calibrations of earlier runs, these may cost precision.
    memory_limits: Mapping[tuple[str, str], Calibration] = field(default_factory=dict)


@dataclass(frozen=True)
class Aim:
    """What --prefer asks of a plan for the sake of speed, although the memory does not force it."""

    quantize: str | None = None
    least_devices: int = 1
    most_devices: int | None = None
    why: str = ""  # the reason that the plan gives for its precision


@dataclass(frozen=True)
class Facts:
    models: tuple[Model, ...]  # one; or a repository's GGUF files, best first
    machine: Machine
    settings: Settings
    backends: tuple[Backend, ...]
    environments: tuple[Environment, ...] = ()
    constraints: Constraints = field(default_factory=Constraints)
    broken_backends: tuple[Rejection, ...] = ()
    prepared: frozenset[str] = frozenset()  # the names of the prepared copies that exist
    published: tuple[tuple[Model, ...], ...] = ()  # quantisations of the model on the Hub, by repository
    replaces: str | None = None  # the model that was asked for, if `models` are a quantisation of it
    # By model identity and backend.
    calibrations: Mapping[tuple[str, str], Calibration] = field(default_factory=dict)
    draft: Model | None = None  # the one that --draft names
    share: Mapping[str, int] = field(default_factory=dict)  # among several models: see shares.py
    process_limits: tuple[int, ...] = ()  # a condition of the calibrations
    tunings: tuple[Tuning, ...] = ()  # what `serve tune` chose, newest first
    speeds: tuple[MeasuredSpeed, ...] = ()  # what single clients got on this machine

    @property
    def name(self) -> str:
        """What clients call the model."""
        return self.settings.name or self.replaces or self.models[0].origin.name

    def with_flags(self, **flags: object) -> "Facts":
        """The facts of the same command with these flags, to ask what that command would do."""
        return replace(self, settings=self.settings.with_flags(**flags))

    def constrained(self, **constraints: Any) -> "Facts":
        return replace(self, constraints=replace(self.constraints, **constraints))


@dataclass(frozen=True)
class Plan:
    backend: Backend
    job: Job
    support: Support
    setup: Setup
    memory: Memory
    recipe: Recipe
    install: Install
    environment: Environment | None  # None until it is installed
    to_install: tuple[Needs, ...]
    changes: tuple[Change, ...]
    compromise: int  # the largest Compromise that it makes
    reason: str = ""
    advice: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    speed: Speed | None = None  # tokens a second for one client; None if the device or engine is unknown
    warnings: tuple[str, ...] = ()
    calibration: Calibration = field(default_factory=Calibration)  # as much of it as applies now
    draft: "Plan | None" = None  # how the draft is prepared; the same engine runs both
    faster: "Plan | None" = None  # with an engine whose install waits for a download that is long enough
    tuning: Tuning | None = None  # as much of it as applies now
    aim: Aim | None = None  # None for an engine's plan that loses the least
    first_answer: FirstAnswer = field(default_factory=FirstAnswer)

    @property
    def backend_name(self) -> str:
        return self.backend.name

    @property
    def model(self) -> Model:
        return self.job.model

    @property
    def name(self) -> str:
        return self.job.settings.name or self.model.origin.name

    @property
    def task(self) -> Task:
        return self.model.task

    @property
    def available(self) -> int:
        return min(device.memory_free for device in self.setup.devices)

    @property
    def quantization(self) -> str | None:
        stored = self.model.weights.quantization
        if stored and not self._is_requantized and not self.support.dequantize:
            return stored.label
        return self.setup.quantize

    @property
    def _is_requantized(self) -> bool:
        return is_requantized(self.backend, self.job, self.support)

    @property
    def bits(self) -> int:
        """The bits of each weight, as it is served."""
        stored = self.model.weights.quantization
        if self.setup.quantize and (not stored or self._is_requantized):
            return int(self.setup.quantize[0])
        return stored.bits if stored else 16

    @property
    def api(self) -> Api:
        return self.backend.api_for(self.job)

    @property
    def lacks(self) -> list[str]:
        """The ways to shape a generation that the engine cannot honour."""
        return sorted(self.api.missing) if self.task == "generate" else []

    @property
    def abilities(self) -> set[str]:
        """Which of "images" and "tools" a request may have. Neither is given up for speed."""
        is_text_only = any(note.what == "images" for note in self.support.notes)
        able = {"images": self.model.vision and not is_text_only, "tools": "tools" not in self.api.missing}
        return {name for name, is_able in able.items() if is_able}

    @property
    def model_folder(self) -> Path:
        return self.recipe.folder(self.model, self.job.settings.home)

    @property
    def parts(self) -> tuple["Plan", ...]:
        """A plan for each model that must be on the disk: this one, and its draft's."""
        return (self, self.draft) if self.draft else (self,)

    @property
    def download_bytes(self) -> int:
        return sum(part.model.download_bytes for part in self.parts)

    @property
    def needs_code(self) -> bool:
        return any(part.model.needs_code for part in self.parts)

    @property
    def conversion(self) -> ConversionCost:
        recipes = [part.recipe for part in self.parts]
        return ConversionCost(max(r.memory_bytes for r in recipes), sum(r.disk_bytes for r in recipes))

    @property
    def awaits_install_request(self) -> bool:
        """The engine is missing, and takes too long to install unasked."""
        return self.environment is None and self.install.least_download_seconds > 0

    @property
    def install_options(self) -> tuple[str, ...]:
        """The flags with which `serve install` installs all that this plan needs."""
        quantizes_on_load = self.quantization in ("4bit", "8bit") and "4bit" in self.support.quantizes
        general = options(
            quantize="4bit" if quantizes_on_load else None, trust_remote_code=self.model.needs_code
        )
        return general + self.install.options

    def describe(self) -> str:
        setup = self.setup
        count = setup.shares * setup.copies
        place = setup.device.kind if count == 1 else f"{count} x {setup.device.kind}"
        place += f" in {setup.stages} pipeline stages" if setup.stages > 1 else ""
        precision = f"{self.quantization} weights" if self.quantization else setup.dtype
        return f"{self.backend_name} on {place}, {precision}, {setup.context} tokens"

    def describe_capacity(self) -> str:
        setup = self.setup
        if self.model.pooling:
            batch = setup.batch_tokens or setup.context
            return f"batches of up to {batch} tokens, from up to {setup.concurrency} requests"
        requests = "one request has"
        if setup.concurrency > 1:
            requests = f"{setup.concurrency} requests at once share"
        copies = f", in each of {setup.copies} copies" if setup.copies > 1 else ""
        speed = f"; {self.speed.describe()}" if self.speed else ""
        return f"{requests} a cache of {setup.cache_tokens} tokens{copies}{speed}"

    def describe_speculation(self) -> str:
        speculation = self.setup.speculation
        names = dict(METHOD_NAMES)
        if self.draft and self.draft.model.drafts_by:
            weights = self.draft.model.weights
            names["draft"] = (
                f"the drafter {weights.files[0] if weights.format == 'gguf' else self.draft.name}"
            )
        elif self.draft:
            names["draft"] = f"the draft {self.draft.name}"
        methods = " and ".join(names[method] for method in speculation.methods) or "none"
        length = f", guessing up to {speculation.tokens} ahead" if speculation.tokens else ""
        return f"{methods}{length} ({speculation.why})"

    def launch(self, site: Site) -> Launch:
        site = replace(site, draft=self.draft.model_folder) if self.draft else site
        return self.backend.launch(self.job, self.support, self.setup, site)

    def preview(self) -> Launch:
        """The launch, with an example for the private port and folder that each start picks anew."""
        home = self.job.settings.home
        needs = self.support.needs
        environment = self.environment or Environment(needs.future_executable(home) if needs else Path())
        return self.launch(Site(environment, self.model_folder, self.name, 49152, "", home / "run" / "ID"))

    def to_json(self) -> dict[str, Any]:
        setup = self.setup
        needs = self.support.needs
        pooling = self.model.pooling
        return {
            "ok": True,
            "schema": SCHEMA,
            "name": self.name,
            "task": self.task,
            "prefer": self.job.preference,
            "backend": self.backend_name,
            "reason": self.reason,
            "device": setup.device.kind,
            "devices": len(setup.devices),
            "nodes": setup.nodes,
            "dtype": setup.dtype,
            "quantization": self.quantization,
            "context": setup.context,
            "concurrency": setup.concurrency,
            "cache_tokens": 0 if pooling else setup.cache_tokens,
            "batch_tokens": setup.batch_tokens,
            "step_tokens": setup.step_tokens,
            "dimensions": pooling.dimensions if pooling and self.task == "embed" else None,
            "data_parallel": setup.copies,
            "pipeline_parallel": setup.stages,
            "speed": self.speed and self.speed.to_json(),
            "speed_source": self.speed and self.speed.source,
            "tuning": self.tuning and self.tuning.to_json(),
            "speculation": {
                "methods": list(setup.speculation.methods),
                "tokens": setup.speculation.tokens,
                "why": setup.speculation.why,
                "draft": self.draft and self.draft.model.to_json(),
            },
            "cache_bits": setup.cache_bits,
            "cpu_layers": setup.cpu_layers,
            "cpu_expert_layers": setup.cpu_expert_layers,
            "command": list(self.preview().command),
            "install": [{"what": needs.summary, "bytes": needs.disk_bytes} for needs in self.to_install],
            "pins": list(needs.all_pins) if isinstance(needs, PythonNeeds) else [],
            "download_bytes": self.download_bytes,
            "first_answer": self.first_answer.to_json(),
            "lacks": self.lacks,
            "fallbacks": list(self.fallbacks),
            "model": self.model.to_json(),
            "memory": {
                **asdict(self.memory),
                "total": self.memory.total,
                "available": self.available,
                "host": 0 if setup.device.kind == "cpu" else self.memory.host,
                "shared_with_host": setup.device.integrated,
            },
            "conversion": {"memory": self.conversion.memory, "disk": self.conversion.disk},
            "changes": [change.to_json() for change in self.changes],
            "warnings": list(self.warnings),
            "advice": [*self.warnings, *self.advice],
            "rejected": [rejection.to_json() for rejection in self.rejected],
        }
