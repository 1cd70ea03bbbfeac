"""What a backend implements, and the data that it answers with."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

from launcher.backend.api import Api
from launcher.backend.arguments import Overrides
from launcher.backend.job import Change, ConversionCost, Environment, Job, Memory, Pace, Setup, Speculation
from launcher.config import Dtype, Settings, Task
from launcher.hardware.machine import DeviceKind, Machine
from launcher.units import GIB
from launcher.workspace import Workspace


class Needs(Protocol):
    """What must be installed before an engine can start."""

    @property
    def summary(self) -> str: ...

    @property
    def disk_bytes(self) -> int: ...

    def pick(self, job: Job) -> Environment | None:
        """One of the job's environments that will do, if there is one."""

    def future_executable(self, home: Path) -> Path:
        """Where the executable will be, so that a plan can show its command before the install."""

    def install(self, workspace: Workspace) -> Environment: ...


class Converter(Protocol):
    """Turns a folder of safetensors into an engine's own format."""

    @property
    def needs(self) -> tuple[Needs, ...]: ...

    def target(self, setup: Setup) -> str:
        """The result's name, such as "GGUF Q8_0". It is part of the prepared copy's key."""

    def convert(
        self,
        source: Path,
        out: Path,
        setup: Setup,
        tools: tuple[Environment, ...],
        engine: Environment,
        workspace: Workspace,
    ) -> None:
        """Write the result into `out`. `tools` are the installs of `needs`, in order."""


@dataclass(frozen=True)
class Support:
    """What an engine needs and can do for one job."""

    needs: Needs | None = None  # what must be installed
    dtypes: tuple[Dtype, ...] = ("bfloat16", "float16", "float32")  # that it can compute in
    quantizes: tuple[str, ...] = ()  # which values of --quantize it can make of 16-bit weights
    needs_to_quantize: Needs | None = None  # replaces `needs` when the plan quantises
    most_devices: int | None = None  # None: no limit
    splits_heads: bool = True  # tensor parallel; otherwise whole layers go to each device
    spans_nodes: bool = False  # it supports --nodes
    spills: bool = False  # it can keep some layers on the CPU
    flash_attention: bool = False  # if not, a config that asks for it is edited
    dequantize: bool = False  # it needs old 4-bit weights converted to 16 bits
    reads_config_dtype: bool = False  # it has no dtype option, and reads config.json's
    isolate: bool = False  # its folder must hold the model's files and nothing else
    runs_code_unasked: bool = False  # it runs a model's code, so that is removed unless it is trusted
    converter: Converter | None = None  # if it does not read safetensors
    installs_unasked: bool = True  # False: only on request, or when no other engine can run the job
    notes: tuple[Change, ...] = ()  # further changes for the plan to list
    requantizes: bool = False  # it reads a quantised checkpoint only by making one of `quantizes` of it
    quantizes_cache: bool = False  # it can keep the cache in 8 bits
    spills_experts: bool = False  # it can keep a layer's experts on the CPU, and the rest on the device
    needs_to_spill: Needs | None = None  # replaces `needs` when the plan leaves work to the CPU
    sizes_cache: bool = False  # it follows `Setup.cache_tokens`; if not, its cache is one context
    most_concurrency: int | None = None  # the largest default for `Setup.concurrency`; None: always 8
    pipelines: bool = False  # it follows `Setup.stages`
    runs_copies: bool = False  # it follows `Setup.copies`
    unusable_bytes: int = 0  # of each device's free memory, which the engine cannot get
    speculations: tuple[Speculation, ...] = (Speculation(),)  # best first; the job is fitted with the last
    install_minutes: float = 0  # if not `installs_unasked`: a download about this long installs it anyway


@dataclass(frozen=True)
class Site:
    """The folders, port and key of one start of an engine."""

    environment: Environment
    model: Path  # the folder to load
    name: str  # the model's name in the API
    port: int  # on 127.0.0.1
    key: str  # the gateway sends it as a bearer token; keep it out of the command
    scratch: Path  # a private, writable folder; the working directory
    draft: Path | None = None  # the folder of `Job.draft`, if the setup speculates with it


@dataclass(frozen=True)
class Launch:
    """How to run an engine, and how to stop it."""

    command: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[Path, str] = field(default_factory=dict)  # written first, with mode 0640
    health: str = "/health"  # answers 200 once the model is loaded
    model_name: str | None = None  # what the engine calls the model, if not the site's name
    stop_signal: int = signal.SIGINT  # ends ninja's compilers and releases torch's lock; SIGTERM does neither
    stop_seconds: float = 3  # until SIGKILL
    cleanup: tuple[str, ...] = ()  # run when the engine ends, even if the launcher was killed
    pid_command: tuple[str, ...] = ()  # prints the pid of work that runs outside our process tree
    parses_reasoning: bool = False  # if not, the gateway separates it from the answer
    fatal_output: Mapping[str, str] = field(default_factory=dict)  # text that fails a start, and its cause


class Backend(ABC):
    """One inference engine. Only `name`, `kinds` and `launch` are required."""

    name: ClassVar[str]  # for --backend
    kinds: ClassVar[tuple[DeviceKind, ...]]  # the devices that it runs on
    speed: ClassVar[int] = 0  # breaks ties: the fastest is chosen
    api: ClassVar[Api] = Api()
    tasks: ClassVar[tuple[Task, ...]] = ("generate",)  # it is asked only about models with one of these
    runs_encoder_decoders: ClassVar[bool] = False  # it generates with models such as T5

    def runs_on(self, job: Job) -> bool:
        """Whether the engine is for the job's kind of device. A user's own build may add to `kinds`."""
        return job.device.kind in self.kinds

    def speed_for(self, job: Job) -> int:
        """Its rank among the engines, where that depends on the job."""
        return self.speed

    def api_for(self, job: Job) -> Api:
        """Its routes as `launch` starts it for the job. `api` is for an engine that somebody else started."""
        return self.api

    def support(self, job: Job) -> Support:
        """What the engine needs and can do for the job. Raise StokerError if it cannot run it.

        Like `memory`, it must depend on its arguments alone: the machine may be a profile.
        """
        return Support()

    def overrides(self, job: Job) -> Overrides:
        """What `job.arguments` say about memory and the split."""
        return Overrides()

    def memory(self, job: Job, support: Support, setup: Setup) -> Memory:
        """The peak under full load. The default adds 1 GiB to the weights and the cache."""
        weights = setup.weight_bytes(job.model, support.dequantize)
        return Memory(
            weights, setup.tensor_parallel_cache_bytes(job.model), GIB, host=2 * GIB * len(setup.devices)
        )

    def pace(self, job: Job, setup: Setup) -> Pace | None:
        """What the plan estimates the speed from. None: it gives no estimate."""
        return None

    def conversion_cost(self, job: Job, support: Support, setup: Setup) -> ConversionCost:
        """What `support.converter` takes. The default is three bytes of disk for each parameter."""
        return ConversionCost(disk=3 * job.model.weights.parameters)

    @abstractmethod
    def launch(self, job: Job, support: Support, setup: Setup, site: Site) -> Launch:
        """What to run. Arguments after `--` are in `job.settings.engine_args`."""

    def discover(self, machine: Machine, settings: Settings) -> Iterable[Environment]:
        """Installs that are not Python environments, such as a program on PATH."""
        return ()

    def sidecar(self, job: Job, support: Support, setup: Setup, model: str, port: int) -> Launch | None:
        """For an engine that is a container of its own in a pod: the image, then its arguments."""
        return None

    def before_start(self, job: Job, support: Support, setup: Setup, site: Site) -> None:  # noqa: B027
        """Work that a Launch cannot describe, such as removing what a killed launcher left."""
