"""llama.cpp's server: for a model that is too large for its GPU, and for the devices that others lack."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.backend import (
    Backend,
    Change,
    Environment,
    Install,
    Job,
    Knob,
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
    worker_command,
)
from launcher.backend.api import Api

from . import command, drafting, flag_hints, pooling_models, readable, request_limit
from .api import API, api_for
from .conversion import convertible, drafters, fidelity, packing
from .conversion.converter import QUANTIZED_TYPES, GgufConverter
from .install import binary, inventory, source_tree
from .install.ready_build import ReadyBuild
from .install.source_build import SourceBuild
from .knobs import knobs_for
from .server_flags import UserFlags, read_overrides, require_slots
from .sizing import layer_split, memory

HEAD_SIZES_FOR_8_BIT_CACHE = (64, 128, 256)  # Its flash attention has kernels for these.
# Each slot has its own window or state, and one thread samples for all, so more seldom pays.
MOST_CONCURRENCY = {"cuda": 32, "rocm": 16, "mps": 16, "vulkan": 16}
STACKED_MEMORY = ((8, 0), (9, 0), (10, 0), (10, 3))  # the NVIDIA cards with HBM
OFFLOAD_STEPS = (2048, 1024)  # --ubatch-size with experts on the CPU
LEAST_HIDDEN_SHARE = 2 / 3  # of a build's time, which a download must cover


@dataclass(frozen=True)
class LlamaCppSupport(Support):
    needs: ReadyBuild | SourceBuild
    offloads_on_recent_build: bool = False


class LlamaCpp(Backend[LlamaCppSupport]):
    name = "llamacpp"
    kinds = ("cpu", "cuda", "rocm", "mps", "vulkan")
    formats = ("gguf", "safetensors")
    tasks = ("generate", "embed", "rerank")
    speed = 10
    api = API
    variable_prefixes = ("GGML_", "LLAMA_")
    explain_flag = staticmethod(flag_hints.explain)

    def speed_for(self, job: Job) -> int:
        """On a CPU, torch multiplies a batch faster."""
        return -1 if job.model.pooling and job.device.kind == "cpu" else self.speed

    def api_for(self, job: Job) -> Api:
        return api_for(job, _choose_build(job).server(job))

    def overrides(self, job: Job) -> Overrides:
        return read_overrides(job, request_limit.can_limit(job, _choose_build(job).server(job)))

    def support(self, job: Job) -> LlamaCppSupport:
        shape = job.model.shape
        converts = job.model.weights.format != "gguf"
        if converts and job.model.drafts_by:
            drafters.require_convertible(job)
            return LlamaCppSupport(needs=_choose_build(job), runs_code_unasked=True)
        if converts:
            convertible.require_convertible(job)
        require_slots(job)
        if not converts:  # First, since no driver or compiler would help.
            readable.require_readable(job)
        build = _choose_build(job)
        if job.device.kind != "cpu":
            inventory.require_device(build.pick(job), job.device, job.machine)
        server = build.server(job)
        is_recent = server.has_flag(drafting.SINCE)
        quantizes: tuple[str, ...] = ()
        context_limit = None
        if converts:
            pooling_models.require_exact(job, is_recent)
            context_limit = fidelity.require_same_model(job, server)
            # The quantiser would round again what the converter has kept.
            has_second_pass = server.has_quantizer and not packing.kept_format(job.model)
            quantizes = tuple(QUANTIZED_TYPES) if has_second_pass else ("8bit",)
        # Builds from before --cache-ram do not turn on flash attention, which an 8-bit cache needs.
        has_kernels = shape.head_size in HEAD_SIZES_FOR_8_BIT_CACHE and server.has_flag("--cache-ram")
        most_concurrency = _most_concurrency(job, server)
        slots = job.settings.asked_concurrency or most_concurrency or job.settings.concurrency
        given = UserFlags(job.settings.engine_args)
        return LlamaCppSupport(
            needs=build,
            quantizes=quantizes,
            quantizes_cache=has_kernels and not shape.has_latent_attention,
            splits_heads=False,
            context_limit=context_limit,
            sizes_cache=request_limit.can_limit(job, server),
            most_concurrency=most_concurrency,
            runs_code_unasked=True,  # Upstream's converter runs the model's code.
            notes=tuple(_notes(job, server)),
            speculations=drafting.choices(job, server, slots),
            offload_steps=() if given.has("--ubatch-size") else OFFLOAD_STEPS,
            offloads_on_recent_build=(_for_offloading(build) or build).server(job).has_flag(drafting.SINCE),
            start_seconds=2,
            fills_cache_lazily=_fills_cache_lazily(job, server),
        )

    def requantizations(self, job: Job, support: LlamaCppSupport) -> Sequence[str]:
        return convertible.requantizations(job, support.quantizes)

    def offloads(self, job: Job, support: LlamaCppSupport, setup: Setup) -> Sequence[Setup]:
        build = _for_offloading(support.needs)
        if build is None or setup.device.kind in ("cpu", "mps"):
            return ()
        return layer_split.offloads(job, setup, build.server(job))

    def memory(self, job: Job, support: LlamaCppSupport, setup: Setup) -> Memory:
        return memory.serving_memory(
            job, setup, limits_logits=setup.spills and support.offloads_on_recent_build
        )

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

    def knobs(self, job: Job, support: LlamaCppSupport, setup: Setup) -> Sequence[Knob]:
        return list(knobs_for(job, setup, support.needs.server(job)))

    def install_for(self, job: Job, support: LlamaCppSupport, setup: Setup) -> Install:
        build = support.needs
        if setup.spills:
            build = _for_offloading(build) or build
        if isinstance(build, ReadyBuild):
            server = build.server(job)
            return Install(build, tip=drafting.what_our_build_adds(job, server) if server.is_ready else "")
        install = Install(build, build_seconds=60 * build.minutes())
        if setup.device.kind != "cpu":
            return replace(install, options=("--from-source",))
        if job.model.weights.format == "gguf":
            return install
        # Another engine runs safetensors on a CPU at once, so the user is not made to wait for a build.
        return replace(install, least_download_seconds=install.build_seconds * LEAST_HIDDEN_SHARE)

    def converter(self, job: Job, support: LlamaCppSupport, setup: Setup) -> GgufConverter | None:
        if job.model.weights.format == "gguf":
            return None
        return GgufConverter(job, setup, memory.conversion_cost(job, setup))

    def before_start(self, job: Job, support: LlamaCppSupport, setup: Setup, site: Site) -> None:
        if sys.platform == "linux" and setup.device.kind == "cpu" and not command.repacks_weights(job, setup):
            worker = worker_command(sys.executable, Path(__file__).parent / "workers" / "huge_pages.py")
            files = command.gguf_files(job.model, site.model)
            command_output(*worker, *files)  # For speed only; it may fail.

    def launch(self, job: Job, support: LlamaCppSupport, setup: Setup, site: Site) -> Launch:
        if isinstance(site.environment, binary.LlamaServer):
            return command.launch(job, setup, site, site.environment)
        return command.launch(job, setup, site, support.needs.server(job))

    def discover(self, machine: Machine, settings: Settings) -> Iterable[Environment]:
        ours = inventory.find_installs(machine, settings)
        return (*ours, *source_tree.find_source(settings), *binary.find_on_path(machine))

    def examine(self, environment: Environment, models: Sequence[Model]) -> Environment:
        if isinstance(environment, binary.LlamaServer) and environment.folder is None:
            return readable.with_answers(environment, models)
        return environment

    def is_stopgap(self, environment: Environment) -> bool:
        return isinstance(environment, binary.LlamaServer) and environment.is_unoptimised


def _most_concurrency(job: Job, server: binary.LlamaServer) -> int | None:
    if not server.has_flag("--kv-unified"):  # Each slot would get only its share of the context.
        return 1
    return pooling_models.SLOTS if job.model.pooling else MOST_CONCURRENCY.get(job.device.kind)


def _fills_cache_lazily(job: Job, server: binary.LlamaServer) -> bool:
    """Our patch 0011 does that."""
    return job.device.kind == "cpu" and job.machine.os == "linux" and server.is_patched


def _notes(job: Job, server: binary.LlamaServer) -> Iterator[Change]:
    yield from pooling_models.notes(job.model)
    yield from readable.notes(job)
    if job.model.weights.format != "gguf":
        yield from fidelity.notes(job.model)
    if job.model.vision and not convertible.has_projector(job.model):
        yield Change("images", "accepted", "text only", "llamacpp does not support this model's projector")
    if server.is_unoptimised:
        why = f"{server.executable} lacks this CPU's vector instructions; run `serve install llamacpp`"
        where = "several times slower" if job.device.kind == "cpu" else "slower for what is on the CPU"
        yield Change("speed", "native", where, why)


def _choose_build(job: Job) -> ReadyBuild | SourceBuild:
    try:
        source_build = SourceBuild.for_job(job)
    except StokerError:
        if ready := ReadyBuild.for_job(job, fallback=None):
            return ready
        raise
    if 0 < fidelity.carried_window(job.model) < (job.settings.context or 0):  # A ready build keeps no window.
        return source_build
    ready = ReadyBuild.for_job(job, fallback=source_build)
    if ready is None:
        return source_build
    can_draft = drafting.can_draft(job, ready.server(job))
    if job.draft:
        reads_draft = ReadyBuild.for_job(job.for_draft(), fallback=None) is not None
        return ready if can_draft and reads_draft else source_build
    # Heads or a drafter gain enough to be worth a build, unless only the ready one is installed.
    would_lose = drafting.own_method(job) and not can_draft and not job.settings.no_speculation
    if would_lose and (source_build.pick(job) or not ready.pick(job)):
        return source_build
    return ready


def _for_offloading(build: ReadyBuild | SourceBuild) -> SourceBuild | None:
    """A ready build is too slow on the CPU. None if this machine cannot make another."""
    return build.fallback if isinstance(build, ReadyBuild) else build
