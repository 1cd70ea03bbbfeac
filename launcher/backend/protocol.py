"""What a backend implements, and the data that it answers with."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Generic, Literal, Protocol, cast

from typing_extensions import TypeVar

from launcher.backend.api import Api
from launcher.backend.arguments import Overrides
from launcher.backend.job import Change, ConversionCost, Environment, Job, Memory, Pace, Setup, Speculation
from launcher.backend.knobs import Knob
from launcher.backend.parallelism import Layout, tensor_parallel_objection
from launcher.backend.swapping import Conversations, Sleep
from launcher.config import Dtype, Settings, Task
from launcher.errors import StokerError
from launcher.hardware.machine import DeviceKind, Machine
from launcher.models.answer_rules import AnswerRules
from launcher.models.model import Model
from launcher.units import GIB
from launcher.workspace import Workspace


class Needs(Protocol):
    """Something that must be installed before an engine can start."""

    @property
    def summary(self) -> str: ...

    @property
    def disk_bytes(self) -> int: ...

    def pick(self, job: Job) -> Environment | None:
        """The one of `job.environments` that provides it, if any does."""

    def future_executable(self, home: Path) -> Path:
        """Where the executable will be, so that a plan can show its command before the install."""

    def install(self, workspace: Workspace) -> Environment: ...


@dataclass(frozen=True)
class Install:
    """What must be installed for one setup, and when Stoker may install it."""

    needs: Needs | None
    options: tuple[str, ...] = ()  # the flags with which `serve install` installs it
    # Above 0: it is installed only on request, as a last resort, or during a download at least this long.
    least_download_seconds: float = 0
    build_seconds: float = 0  # the time to compile it, besides its download
    tip: str = ""  # one sentence for the plan, on what another install of the engine would add


class Converter(Protocol):
    """Turns a folder of safetensors into an engine's own format, for one setup."""

    @property
    def needs(self) -> tuple[Needs, ...]:
        """The tools that it runs."""

    @property
    def target(self) -> str:
        """The result's name, such as "GGUF Q8_0". It is part of the prepared copy's key."""

    @property
    def cost(self) -> ConversionCost: ...

    def convert(
        self,
        source: Path,
        out: Path,
        tools: tuple[Environment, ...],
        engine: Environment,
        workspace: Workspace,
    ) -> None:
        """Write the result into `out`. `tools` are the installs of `needs`, in order."""


@dataclass(frozen=True)
class ContextLimit:
    """The longest context at which an engine computes the model as its files describe it."""

    tokens: int
    why: str  # what the engine does not follow


@dataclass(frozen=True)
class Support:
    """What an engine needs and can do for one job. A backend keeps its own decisions in a subclass."""

    needs: Needs | None = None  # what must be installed
    dtypes: tuple[Dtype, ...] = ("bfloat16", "float16", "float32")  # the dtypes that it can compute in
    quantizes: tuple[str, ...] = ()  # the values of --quantize that it supports for 16-bit weights
    quantizes_cache: bool = False  # it can keep the KV cache in 8 bits
    needs_8bit_cache: bool = False  # it follows a checkpoint that asks for one, whatever it is told
    sizes_cache: bool = False  # it follows `Setup.cache_tokens`. False: its cache holds one context
    most_concurrency: int | None = None  # the largest default for `Setup.concurrency`. None: always 8
    context_limit: ContextLimit | None = None  # None: the model's own context
    most_devices: int | None = None  # None: no limit
    splits_heads: bool = True  # tensor parallel. False: each device gets whole layers
    unusable_bytes: int = 0  # the part of each device's free memory that the engine cannot get
    speculations: tuple[Speculation, ...] = (Speculation(),)  # best first; the last one must fit in memory
    flash_attention: bool = False  # False: a config that asks for FlashAttention is edited
    dequantize: bool = False  # old bitsandbytes 4-bit weights must be converted to 16 bits
    reads_config_dtype: bool = False  # it has no dtype option, and reads the dtype from config.json
    isolate: bool = False  # the model's folder must hold the model's files and nothing else
    runs_code_unasked: bool = False  # it always runs a model's code, so untrusted code is removed
    notes: tuple[Change, ...] = ()  # further changes for the plan to list
    fast_quantize: str | None = None  # the one of `quantizes` that the device also computes in, as with FP8
    start_seconds: float = 10  # roughly what a first start takes, besides reading the weights
    offload_steps: tuple[int, ...] = ()  # values of `Setup.step_tokens` for experts on the CPU, best first
    fills_cache_lazily: bool = False  # on a CPU, its KV cache takes memory only as tokens arrive
    room_for_sleepers: int = 0  # of each device, which a cache beyond one context leaves to sleeping engines


@dataclass(frozen=True)
class Site:
    """The folders, port and key of one start of an engine."""

    environment: Environment
    model: Path  # the folder to load
    name: str  # the model's name in the API
    port: int  # on 127.0.0.1
    key: str  # the gateway sends it as a bearer token; keep it out of the command
    scratch: Path  # a private, writable folder, and the working directory
    draft: Path | None = None  # the folder of `Job.draft`, if the setup uses it
    rules: AnswerRules = field(default_factory=AnswerRules)  # what the model's files say; empty in a preview
    key_names: tuple[str, ...] = ()  # of the clients' API keys, at this start

    @property
    def has_several_key_names(self) -> bool:
        """If so, no name may reuse another's cached prompts: see `Api.separates_caches`."""
        return len(self.key_names) > 1


@dataclass(frozen=True)
class Launch:
    """How to run an engine, and how to stop it."""

    command: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    health: str = "/health"  # a route that answers 200 once the model is loaded
    model_name: str | None = None  # what the engine calls the model, if not `Site.name`
    stop_signal: int = signal.SIGINT  # SIGINT also ends ninja's compilers and releases torch's build lock
    stop_seconds: float = 3  # the time until SIGKILL
    cleanup: tuple[str, ...] = ()  # a command to run when the engine ends, even if the launcher was killed
    pid_command: tuple[str, ...] = ()  # for a container: a command that prints the pid of its main process
    parses_reasoning: bool = False  # False: the gateway separates reasoning from the answer
    fatal_output: Mapping[str, str] = field(default_factory=dict)  # output that fails a start, and its cause
    api: Api | None = None  # if this start shows more of the engine than `Backend.api_for` could know
    conversations: Conversations | None = None  # if they can be saved, and `keeps_conversations`
    sleep: Sleep | None = None  # if it can sleep in place of a stop, and `may_be_unloaded`


OwnSupport = TypeVar("OwnSupport", bound=Support, default=Support)


class Backend(ABC, Generic[OwnSupport]):
    """One inference engine. Only `name`, `kinds` and `launch` are required.

    `Backend[MySupport]` gets its subclass of `Support` back in each method that takes a `support`.
    """

    name: ClassVar[str]  # for --backend
    kinds: ClassVar[tuple[DeviceKind, ...]]  # the kinds of device that it runs on
    # The weight formats that it reads or converts. Pickles count as safetensors. Empty: `support` decides.
    formats: ClassVar[tuple[Literal["safetensors", "gguf", "mistral"], ...]] = ()
    # The models that it runs. "seq2seq" is generation with an encoder-decoder model, such as T5.
    tasks: ClassVar[tuple[Task | Literal["seq2seq"], ...]] = ("generate",)
    speed: ClassVar[int] = 0  # of engines with equally good plans, the highest is chosen
    api: ClassVar[Api] = Api()  # how its routes differ from OpenAI's
    variable_prefixes: ClassVar[tuple[str, ...]] = ()  # of its environment variables, for `serve service`

    def runs_on(self, job: Job) -> bool:
        """Whether it runs on the job's kind of device. A user's own build may add to `kinds`."""
        return job.device.kind in self.kinds

    def speed_for(self, job: Job) -> int:
        """`speed`, where that depends on the job."""
        return self.speed

    def api_for(self, job: Job) -> Api:
        """`api`, as `launch` starts the engine for this job. --attach uses `api` itself."""
        return self.api

    def overrides(self, job: Job) -> Overrides:
        """What the user's arguments after `--` say about memory and parallelism."""
        return Overrides()

    def support(self, job: Job) -> OwnSupport:
        """What the engine needs and can do for the job. Raise StokerError if it cannot run it.

        Like all that planning calls, it must depend only on its arguments: the machine may be a profile.
        """
        return cast(OwnSupport, Support())

    def split_objection(self, job: Job, support: OwnSupport, devices: int) -> str | None:
        """Why it cannot divide each layer among so many devices, to follow "The model's". None if it can."""
        return tensor_parallel_objection(job.model, devices)

    def layouts(self, job: Job, support: OwnSupport) -> Sequence[Layout]:
        """The ways to spread the model over `job.devices`, best first. The default uses one node."""
        counts = range(1, len(job.devices) + 1)
        if support.splits_heads:
            return [Layout(count) for count in counts if not self.split_objection(job, support, count)]
        return [Layout(count) for count in counts if count <= job.model.shape.layers]

    def requantizations(self, job: Job, support: OwnSupport) -> Sequence[str]:
        """If a quantised checkpoint cannot run as it is: the --quantize values for a copy, best first."""
        return ()

    def offloads(self, job: Job, support: OwnSupport, setup: Setup) -> Sequence[Setup]:
        """Variants of a setup that leave work to the CPU. Each takes less of the device than the last."""
        return ()

    def memory(self, job: Job, support: OwnSupport, setup: Setup) -> Memory:
        """The peak memory under full load. The default adds 1 GiB to the weights and the cache."""
        weights = setup.weight_bytes(job.model, support.dequantize)
        cache = setup.tensor_parallel_cache_bytes(job.model)
        return Memory(weights, cache, overhead=GIB, host=2 * GIB * len(setup.devices))

    def pace(self, job: Job, setup: Setup) -> Pace | None:
        """The figures for the plan's speed estimate. None: the plan gives no estimate."""
        return None

    def knobs(self, job: Job, support: OwnSupport, setup: Setup) -> Sequence[Knob]:
        """The engine's flags that `serve tune` should try for this setup, the most important first."""
        return ()

    def install_for(self, job: Job, support: OwnSupport, setup: Setup) -> Install:
        """What to install for the chosen setup. Its `needs` replace `support.needs` from then on."""
        return Install(support.needs)

    def converter(self, job: Job, support: OwnSupport, setup: Setup) -> Converter | None:
        """What turns the model into the engine's own format. None: the engine reads it as it is."""
        return None

    def before_start(self, job: Job, support: OwnSupport, setup: Setup, site: Site) -> None:
        """Work to do before each start, such as writing a file into `site.scratch`."""

    @abstractmethod
    def launch(self, job: Job, support: OwnSupport, setup: Setup, site: Site) -> Launch:
        """What to run. The user's arguments after `--` are in `job.settings.engine_args`."""

    def sidecar(self, job: Job, support: OwnSupport, setup: Setup, model: str, port: int) -> Launch | None:
        """For an engine with a container of its own in a pod, run as root: the image and its arguments."""
        return None

    def discover(self, machine: Machine, settings: Settings) -> Iterable[Environment]:
        """Find installs that are not Python environments, such as a program on PATH."""
        return ()

    def examine(self, environment: Environment, models: Sequence[Model]) -> Environment:
        """Ask an install that `discover` found about these models, and return it with its answers."""
        return environment

    def is_stopgap(self, environment: Environment) -> bool:
        """Whether `serve install` should pass over this install, because it would make a better one."""
        return False

    def explain_flag(self, flag: str, number: int | None) -> StokerError | None:
        """The usage error for one of the engine's flags, if a user gives it to `serve` itself.

        `number` is the flag's value, if that is a number. Any other value may be a secret.
        """
        return None
