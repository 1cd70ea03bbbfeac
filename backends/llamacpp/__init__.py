"""llama.cpp's server: the fast path on a CPU, a Mac or an old card."""

import sys
from collections.abc import Iterable
from pathlib import Path

from launcher.backend import (
    GIB,
    MIB,
    UNOPTIMISED,
    Api,
    Backend,
    Change,
    Environment,
    Job,
    Launch,
    Machine,
    Memory,
    Model,
    Settings,
    Setup,
    Site,
    StokerError,
    Support,
    command_output,
    options,
    require,
    template_for,
    worker_command,
)

from .. import common
from . import binary
from .build import NativeBuild, find_builds
from .convert import CONVERTED, GgufConverter
from .source import find_source

PROCESS = 60 * MIB
DEVICE_RUNTIME = 500 * MIB  # an estimate
STEP_TOKENS = 512
# Bits for each value. Rows that are no multiple of 256 cannot be K-quantised, and fall back to wider types.
Q8_0, Q4_K_M, Q4_K_M_FALLBACK = 8.5, 4.95, 6.1


class LlamaCpp(Backend):
    name = "llamacpp"
    kinds = ("cpu", "cuda", "rocm", "mps")
    speed = 10
    api = Api(
        extra_routes=frozenset({"/v1/embeddings", "/v1/responses", "/v1/messages"}),
        lacks=frozenset({"echo"}),
        mislabelled_errors=(
            r"(?i)failed to parse|json\.exception|jinja|template"
            r"|not supported|unsupported|invalid (?!input batch)"
        ),
        overflow_error="Context size has been exceeded",
        renamed={"repetition_penalty": "repeat_penalty"},
    )

    def support(self, job: Job) -> Support:
        model, is_gguf = job.model, job.model.weights.format == "gguf"
        if not is_gguf:
            _require_convertible(job)
        needs = NativeBuild(job.machine, job.device.kind)
        found = needs.pick(job)
        if found is None:
            needs.require_toolchain(job)
        notes = (
            [Change("images", "accepted", "text only", "no projector is converted")] if model.vision else []
        )
        if found and UNOPTIMISED in found.features:
            why = f"{found.executable} lacks this CPU's vector instructions; run `serve install llamacpp`"
            notes.append(Change("speed", "native", "several times slower", why))
        can_quantize = found is None or found.has_quantizer
        return Support(
            needs,
            quantizes=() if is_gguf else ("8bit", "4bit") if can_quantize else ("8bit",),
            splits_heads=False,
            spills=True,
            runs_code_unasked=True,  # Upstream's converter runs the model's code.
            converter=None if is_gguf else GgufConverter.for_job(job),
            installs_unasked=is_gguf,
            notes=tuple(notes),
        )

    def memory(self, job: Job, support: Support, setup: Setup) -> Memory:
        shape, weights = job.model.shape, _weight_bytes(job.model, setup)
        cache = shape.kv_bytes_per_token * setup.context
        step = STEP_TOKENS * (4 * (3 * shape.intermediate + 6 * shape.hidden) + 2 * setup.context)
        host = PROCESS + 24 * shape.vocabulary * job.settings.concurrency + _prompt_cache(job, setup)
        if setup.device.kind == "cpu":
            return Memory(weights, cache, host + step)
        on_device = 1 - setup.cpu_layers / shape.layers
        spilled = int((weights + cache) * (1 - on_device))
        weights, cache = (int(amount * on_device) // setup.shares for amount in (weights, cache))
        logits = 4 * STEP_TOKENS * shape.vocabulary
        return Memory(weights, cache, DEVICE_RUNTIME + step + logits, host=host + GIB // 2 + spilled)

    def launch(self, job: Job, support: Support, setup: Setup, site: Site) -> Launch:
        model, settings, on_cpu = job.model, job.settings, setup.device.kind == "cpu"
        template = template_for(model) if support.converter is None else None
        template_file = site.scratch / "chat.jinja"
        required = options(
            model=_files(job, support, site)[0],
            alias=_alias(site.name),
            host="127.0.0.1",
            port=site.port,
            ctx_size=setup.context,
            threads=job.machine.cores,
            n_gpu_layers=0 if on_cpu else model.shape.layers + 1 - setup.cpu_layers,
            chat_template_file=template and template_file,
        )
        optional = binary.supported(
            site.environment,
            # Without a shared cache each slot would get only its share of the context.
            ("--kv-unified", "--parallel", str(settings.concurrency)),
            ("--fit", "off"),
            ("--cache-ram", str(_prompt_cache(job, setup) // MIB)),
            ("--device", "none") if on_cpu else (),
            # Repacked weights would otherwise be in memory twice, once as the mapped file.
            ("--load-mode", "none") if on_cpu and _is_quantized(job, setup) else (),
            ("--jinja",),
            ("--no-warmup",),  # Our first answer is the warm-up.
            ("--no-webui",),
            ("--no-slots",),
            ("--sse-ping-interval", "-1"),  # The watchdog would count a ping as progress.
        )
        return Launch(
            (*binary.program(site.environment.executable), *required, *optional, *settings.engine_args),
            {"LLAMA_API_KEY": site.key},
            {template_file: template.jinja} if template else {},
            model_name=_alias(site.name),
            shows_tools="tools" in (model.chat_template or "")
            or any(word.startswith("--chat-template") for word in settings.engine_args),
        )

    def before_start(self, job: Job, support: Support, setup: Setup, site: Site) -> None:
        if sys.platform == "linux" and setup.device.kind == "cpu" and not _is_quantized(job, setup):
            # Only for speed, so a failure is ignored.
            command_output(*worker_command(sys.executable, "huge_pages"), *_files(job, support, site))

    def discover(self, machine: Machine, settings: Settings) -> Iterable[Environment]:
        return (*find_builds(machine, settings), *find_source(settings), *binary.find_on_path(machine))


def _files(job: Job, support: Support, site: Site) -> list[Path]:
    return [site.model / name for name in ((CONVERTED,) if support.converter else job.model.weights.files)]


def _is_quantized(job: Job, setup: Setup) -> bool:
    return bool(setup.quantize or job.model.weights.quantization)


def _require_convertible(job: Job) -> None:
    model = job.model
    if stored := model.weights.quantization:
        message = f"llamacpp does not support {stored.label} checkpoints."
        raise StokerError("quantization-unsupported", message, "Use a GGUF file of this model.")
    require.architecture(job, model.architecture, model.architecture in common.architectures("llamacpp"))
    if model.vision and not job.settings.backend:
        message = "llamacpp would serve this model without its images."
        raise StokerError("architecture-unsupported", message, "Use --backend llamacpp.")


def _weight_bytes(model: Model, setup: Setup) -> int:
    weights = model.weights
    if weights.format == "gguf":
        return weights.stored_bytes
    if setup.quantize != "4bit":
        return int(weights.parameters * (Q8_0 / 8 if setup.quantize else setup.value_bytes))
    bits = Q4_K_M_FALLBACK if model.shape.hidden % 256 else Q4_K_M
    embeddings = min(weights.parameters, 2 * model.shape.vocabulary * model.shape.hidden)
    return int(((weights.parameters - embeddings) * bits + embeddings * (bits + Q8_0) / 2) / 8)


def _prompt_cache(job: Job, setup: Setup) -> int:
    """Main memory for the prompts of earlier requests. Its own default is 8 GiB, whatever the limit."""
    return min(job.model.shape.kv_bytes_per_token * setup.context // 4, job.machine.memory_total // 16)


def _alias(name: str) -> str:
    return name.replace(",", "-").lstrip("-") or "model"  # It splits on commas.
