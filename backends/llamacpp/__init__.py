"""llama.cpp's server: for a model that is too large for its GPU, and for the devices that others lack."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from launcher.backend import (
    MIB,
    UNOPTIMISED,
    Api,
    Backend,
    Change,
    ConversionCost,
    Environment,
    Job,
    Launch,
    Machine,
    Memory,
    Model,
    Overrides,
    Pace,
    Settings,
    Setup,
    Site,
    StokerError,
    Support,
    command_output,
    options,
    template_for,
    worker_command,
)

from . import binary, installs, memory, pooling, request_limit, speculation
from .api import API, api_for
from .build import SourceBuild
from .cache import Cache
from .convert import CONVERTED, PROJECTOR, QUANTIZED_TYPES, GgufConverter, has_projector
from .flags import ALIASES, UserFlags, prediction_layers, read_overrides, require_slots
from .ready import ReadyBuild
from .source import find_source

HEAD_SIZES_FOR_8_BIT_CACHE = (64, 128, 256)  # Its flash attention has kernels for these.
# Each slot has its own window or state, and one thread samples for all, so more seldom pays.
MOST_CONCURRENCY = {"cuda": 32, "rocm": 16, "mps": 16, "vulkan": 16}
ALL_LAYERS = 999
STACKED_MEMORY = ((8, 0), (9, 0), (10, 0), (10, 3))


class LlamaCpp(Backend):
    name = "llamacpp"
    kinds = ("cpu", "cuda", "rocm", "mps", "vulkan")
    speed = 10
    api = API
    tasks = ("generate", "embed", "rerank")

    def api_for(self, job: Job) -> Api:
        return api_for(job)

    def speed_for(self, job: Job) -> int:
        """On a CPU, torch multiplies a batch faster."""
        return -1 if job.model.pooling and job.device.kind == "cpu" else self.speed

    def support(self, job: Job) -> Support:
        model, shape, on_cpu = job.model, job.model.shape, job.device.kind == "cpu"
        converter = None if model.weights.format == "gguf" else GgufConverter.for_job(job)
        require_slots(job)
        needs, built = _builds(job)
        found = needs.pick(job)
        if not on_cpu:
            installs.require_device(found, job.device, job.machine)
        # Builds from before --cache-ram do not turn on flash attention, which an 8-bit cache needs.
        has_kernels = shape.head_size in HEAD_SIZES_FOR_8_BIT_CACHE and binary.has_flag(found, "--cache-ram")
        quantizes = tuple(QUANTIZED_TYPES) if found is None or found.has_quantizer else ("8bit",)
        shares_cache = binary.has_flag(found, "--kv-unified")
        # Without a shared cache each slot would get only its share of the context.
        usual = pooling.SLOTS if model.pooling else MOST_CONCURRENCY.get(job.device.kind)
        most_concurrency = usual if shares_cache else 1
        slots = job.settings.asked_concurrency or most_concurrency or job.settings.concurrency
        is_recent = binary.has_flag(found, speculation.SINCE) if found else needs is built
        if converter:
            pooling.require_exact(job, is_recent)
        return Support(
            needs,
            needs_to_spill=built,
            quantizes=quantizes if converter else (),
            requantizes=converter is not None,
            quantizes_cache=has_kernels and not shape.has_latent_attention,
            splits_heads=False,
            spills=built is not None,
            spills_experts=built is not None and binary.has_flag(built.pick(job), "--n-cpu-moe"),
            sizes_cache=request_limit.can_limit(job, found, isinstance(needs, ReadyBuild)),
            most_concurrency=most_concurrency,
            runs_code_unasked=True,  # Upstream's converter runs the model's code.
            converter=converter,
            installs_unasked=converter is None or not on_cpu,
            notes=tuple(_notes(job, found)),
            speculations=speculation.choices(job, is_recent, slots),
            install_minutes=built.minutes if built else 0,
        )

    def overrides(self, job: Job) -> Overrides:
        needs = _builds(job)[0]
        return read_overrides(
            job, request_limit.can_limit(job, needs.pick(job), isinstance(needs, ReadyBuild))
        )

    def memory(self, job: Job, support: Support, setup: Setup) -> Memory:
        return memory.serving_memory(job, setup)

    def pace(self, job: Job, setup: Setup) -> Pace:
        """Fitted to published speeds. Its kernels do not keep up with the largest cards' stacked memory."""
        device = setup.device
        if device.kind == "cpu":
            return Pace(1, seconds_per_layer=0.1e-3)
        if device.kind == "mps":
            return Pace(0.78, seconds_per_token=4.2e-3)
        if device.capability in STACKED_MEMORY or device.gfx.startswith("gfx9"):
            return Pace(0.6, seconds_per_token=2.9e-3)
        is_tuned = device.kind == "cuda" or device.integrated
        return Pace(0.85 if is_tuned else 0.6, seconds_per_token=1.9e-3)

    def conversion_cost(self, job: Job, support: Support, setup: Setup) -> ConversionCost:
        return memory.conversion_cost(job, setup)

    def launch(self, job: Job, support: Support, setup: Setup, site: Site) -> Launch:
        if job.model.pooling:
            job, setup = pooling.with_batch(job, setup)
        model, settings, on_cpu = job.model, job.settings, setup.device.kind == "cpu"
        template = template_for(model) if support.converter is None and not model.pooling else None
        template_file, server = site.scratch / "chat.jinja", site.environment
        cache, cache_type = Cache(job, setup), "q8_0" if setup.cache_bits == 8 else None
        files = options(
            model=_files(model, site.model)[0],
            mmproj=site.model / (model.weights.projector or PROJECTOR) if has_projector(model) else None,
            alias=_alias(site.name),
            host="127.0.0.1",
            port=site.port,
            chat_template_file=template and template_file,
        )
        sizes = job.arguments.other_options(
            ALIASES,
            ctx_size=cache.tokens,
            cache_type_k=cache_type,
            cache_type_v=cache_type,
            threads=job.machine.cores,
            n_gpu_layers=_gpu_layers(job, setup),
            n_cpu_moe=setup.cpu_expert_layers or None,
            tensor_split=memory.tensor_split(job, setup) if len(setup.devices) > 1 else None,
        )
        devices = ("none",) if on_cpu else binary.device_ids(server, setup.devices, job.machine)
        draft = _files(job.draft, site.draft)[0] if job.draft and site.draft else None
        groups = (
            ("--kv-unified",),
            ("--parallel", str(setup.concurrency)) if binary.has_flag(server, "--kv-unified") else (),
            request_limit.limit_flags(job, setup, server, isinstance(support.needs, ReadyBuild)),
            ("--fit", "off"),
            ("--cache-ram", str(cache.prompt_cache_bytes // MIB)),
            ("--no-cache-idle-slots",),  # Idle conversations stay in the cache, where they need no copy.
            *speculation.flags_for(setup, draft),
            ("--ctx-checkpoints", str(cache.checkpoints)) if cache.checkpoints is not None else (),
            ("--device", ",".join(devices)) if devices else (),
            ("--no-mmproj-offload",) if on_cpu and has_projector(model) else (),
            # Repacked weights would otherwise be in memory twice, once as the mapped file.
            ("--load-mode", "none") if on_cpu and _is_quantized(job, setup) else (),
            ("--jinja",),
            ("--no-warmup",),  # Our first answer is the warm-up.
            ("--no-webui",),
            ("--no-slots",),
            ("--sse-ping-interval", "-1"),  # The watchdog would count a ping as progress.
        )
        theirs = UserFlags(job.arguments)
        optional = binary.supported(
            server, *(group for group in groups if group and not theirs.has(group[0]))
        )
        task = pooling.task_flags(job) if model.pooling else ()
        env = {"LLAMA_API_KEY": site.key}
        if devices and not devices[0].startswith("Vulkan") and not theirs.has("--device"):
            env["GGML_DISABLE_VULKAN"] = "1"  # A build may have that too, which sees every card.
        return Launch(
            (*binary.program(server.executable), *files, *sizes, *task, *optional, *settings.engine_args),
            env,
            {template_file: template.jinja} if template else {},
            model_name=_alias(site.name),
            parses_reasoning=True,
            fatal_output=speculation.FATAL_OUTPUT if draft else {},
        )

    def before_start(self, job: Job, support: Support, setup: Setup, site: Site) -> None:
        if sys.platform == "linux" and setup.device.kind == "cpu" and not _is_quantized(job, setup):
            # Only for speed, so a failure is ignored.
            worker = Path(__file__).parent / "workers" / "huge_pages.py"
            command_output(*worker_command(sys.executable, worker), *_files(job.model, site.model))

    def discover(self, machine: Machine, settings: Settings) -> Iterable[Environment]:
        ours = installs.find_installs(machine, settings)
        return (*ours, *find_source(settings), *binary.find_on_path(machine))


def _builds(job: Job) -> tuple[ReadyBuild | SourceBuild, SourceBuild | None]:
    """The build to use, and the one that can leave work to the CPU, if this machine can make it."""
    try:
        built = SourceBuild.for_job(job)
    except StokerError:
        if ready := ReadyBuild.for_job(job, fallback=None):
            return ready, None
        raise
    if job.draft:  # A ready build may be too old to speculate.
        return built, built
    return ReadyBuild.for_job(job, fallback=built) or built, built


def _gpu_layers(job: Job, setup: Setup) -> int:
    if setup.device.kind == "cpu":
        return 0
    with_output = job.model.shape.layers + prediction_layers(job.model) + 1
    return with_output - setup.cpu_layers if setup.cpu_layers else ALL_LAYERS


def _notes(job: Job, found: Environment | None) -> Iterator[Change]:
    yield from pooling.notes(job.model)
    if job.model.vision and not has_projector(job.model):
        yield Change("images", "accepted", "text only", "llamacpp does not support this model's projector")
    if found and UNOPTIMISED in found.features:
        why = f"{found.executable} lacks this CPU's vector instructions; run `serve install llamacpp`"
        where = "several times slower" if job.device.kind == "cpu" else "slower for what is on the CPU"
        yield Change("speed", "native", where, why)


def _files(model: Model, folder: Path) -> list[Path]:
    return [
        folder / name for name in (model.weights.files if model.weights.format == "gguf" else [CONVERTED])
    ]


def _is_quantized(job: Job, setup: Setup) -> bool:
    return bool(setup.quantize or job.model.weights.quantization)


def _alias(name: str) -> str:
    return name.replace(",", "-").lstrip("-") or "model"  # It splits on commas.
