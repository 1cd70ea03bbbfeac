"""Our own worker around transformers' models, for nearly any model and device."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from launcher.backend import (
    GIB,
    MIB,
    Backend,
    Change,
    Environment,
    Install,
    Job,
    Knob,
    Launch,
    Memory,
    Model,
    Pace,
    PythonNeeds,
    Setup,
    Site,
    StokerError,
    Support,
    keeps_conversations,
    options,
    parse_version,
    with_ascend_variables,
    worker_command,
)

from .. import common
from .api import WORKER_API, api_for
from .conversations import WorkerConversations
from .knobs import knobs_for
from .memory import batch_bytes, batches, cache_bytes, reads_in_chunks, step_bytes
from .workers.sizes import KEPT_IMAGE_BYTES, STEP_TOKENS

SERVER = Path(__file__).parent / "workers" / "transformers_server.py"
PROCESS = 540 * MIB  # Python, torch and transformers: the most seen on a CPU; it varies by 100 MiB
PROCESS_GROWTH = 384 * MIB  # beyond that, under a full load: up to 310 MiB was seen. A limit must cover it.
DEVICE_RUNTIME = {"cuda": 800 * MIB, "rocm": GIB, "npu": 2 * GIB, "mps": 600 * MIB}  # estimates
VISION_ENCODER = GIB
# A CPU is busy with a few requests. A card mostly waits for Python, which costs the same for many.
MOST_CONCURRENCY = {"cpu": 8, "mps": 8, "cuda": 32, "rocm": 32, "npu": 32}
REQUESTS_IN_A_BATCH = 64  # to embed or rerank, where a request may be one short text
OLDEST_TORCH_FOR_5 = (2, 6)
OLDEST_FOR_CHUNKS = (5, 27)  # the release of transformers on which they were checked
WORKER_POOLING = ("modes", "dense", "normalize", "dimensions", "includes_prompt", "activation")
# oneDNN keeps a kernel for each length of a step, and malloc keeps the large blocks that were freed.
WITHOUT_GROWTH = {
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32",
    "LRU_CACHE_CAPACITY": "32",
    "MALLOC_MMAP_THRESHOLD_": str(4 * MIB),
    "MALLOC_TRIM_THRESHOLD_": str(32 * MIB),
}
DEVICE_VARIABLES = {
    # torch would hand some products to Triton, and the last resort must run without a compiler.
    "cuda": {"TORCH_DISABLE_NATIVE_JIT": "1"},
    "rocm": {"TORCH_DISABLE_NATIVE_JIT": "1"},
    "mps": {"HF_DEACTIVATE_ASYNC_LOAD": "1"},  # Casting from several threads crashes Metal.
}


@dataclass(frozen=True)
class TransformersSupport(Support):
    release: tuple[int, ...] = ()  # of transformers, as it is installed or pinned


class Transformers(Backend[TransformersSupport]):
    name = "transformers"
    kinds = ("cpu", "cuda", "rocm", "mps", "npu")
    formats = ("safetensors",)
    api = WORKER_API
    api_for = staticmethod(api_for)
    tasks = ("generate", "seq2seq", "embed", "rerank")

    def support(self, job: Job) -> TransformersSupport:
        model, settings = job.model, job.settings
        if not model.native and not model.needs_code and not settings.engine_python:
            message = f"transformers does not support {model.model_type!r}, and the model brings no code."
            fix = "Give --engine-python a newer transformers."
            job.predict_failure("architecture-unsupported", message, fix)
        has_bitsandbytes = _has_bitsandbytes(job)
        stored = model.weights.quantization
        if stored and stored.method != "bitsandbytes":
            message = f"transformers does not support {stored.method} weights."
            fix = "Use a GGUF file of this model, or its 16-bit checkpoint with --quantize 4bit."
            raise StokerError("quantization-unsupported", message, fix)
        if stored and not stored.legacy and not has_bitsandbytes:
            message = f"transformers does not support bitsandbytes on the {job.device.name}."
            job.predict_failure("quantization-unsupported", message, "Use the model's 16-bit checkpoint.")
        # LLM.int8() passes activations through float16, whatever the dtype.
        quantizes = ("4bit",) if model.overflows_float16 else ("8bit", "4bit")
        if model.shape.experts and not _has_plain_experts(model):
            has_bitsandbytes = has_bitsandbytes and stored is not None
        why = "only lmdeploy and vLLM run this model's own image code"
        notes = (Change("images", "accepted", "text only", why),) if model.vision and not model.native else ()
        needs = _needs(job, with_bitsandbytes=bool(stored) and has_bitsandbytes)
        found = needs.pick(job)
        has_flash_attention = found is not None and "flash-attn" in found.packages
        return TransformersSupport(
            needs,
            flash_attention=has_flash_attention and job.device.capability >= (8, 0),
            quantizes=quantizes if has_bitsandbytes else (),
            splits_heads=False,
            dequantize=bool(stored and stored.legacy and not has_bitsandbytes),
            notes=notes,
            sizes_cache=batches(model),
            fills_cache_lazily=job.device.kind == "cpu",
            most_concurrency=_most_concurrency(job),
            release=_release(needs, found),
        )

    def install_for(self, job: Job, support: TransformersSupport, setup: Setup) -> Install:
        return Install(_needs(job, with_bitsandbytes=True) if setup.quantize else support.needs)

    def knobs(self, job: Job, support: TransformersSupport, setup: Setup) -> Sequence[Knob]:
        has_steps = not job.model.pooling and _step_tokens(job, support) is not None
        return [knob for knob in knobs_for(job, setup) if has_steps or knob.name != "batch"]

    def pace(self, job: Job, setup: Setup) -> Pace | None:
        """Fitted to SmolLM2 on a CPU, to OPT on an H200, and to published figures for Llama."""
        if setup.quantize or job.model.weights.quantization:
            return None  # bitsandbytes' kernels differ too much from one device to the next.
        unread = common.unread_bytes(job.model, setup)
        if setup.device.kind == "cpu":
            return Pace(0.9, seconds_per_layer=0.3e-3, unread_bytes=unread)
        return Pace(0.8, least_seconds=0.75e-3 * job.model.shape.layers, unread_bytes=unread)

    def memory(self, job: Job, support: TransformersSupport, setup: Setup) -> Memory:
        model = job.model
        on_cpu = setup.device.kind == "cpu"
        cache = 0 if model.pooling else cache_bytes(model, setup)
        step = (
            batch_bytes(model, setup)
            if model.pooling
            else step_bytes(model, setup, _step_tokens(job, support))
        )
        if model.vision and model.native:
            # With chunks, an image is encoded between two forward passes, not during one.
            in_chunks = _is_serial_in_chunks(job, support)
            step = max(step, VISION_ENCODER) + KEPT_IMAGE_BYTES if in_chunks else step + VISION_ENCODER
        largest = model.weights.largest_values
        overhead = (PROCESS if on_cpu else DEVICE_RUNTIME[setup.device.kind]) + step
        if setup.quantize or model.weights.quantization:
            layer = model.shape.hidden * model.shape.intermediate
            overhead += 12 * layer if on_cpu else 4 * layer  # one layer, dequantised
        if on_cpu and (setup.quantize or setup.dtype != model.weights.dtype):
            overhead += 4 * largest
        if on_cpu and job.settings.max_memory:
            overhead += PROCESS_GROWTH
        if _splits_evenly(job, support, setup):
            overhead += model.weights.parameters // model.shape.layers * setup.value_bytes  # one more layer
        elif setup.shares > 1:
            overhead += largest * setup.value_bytes  # transformers' own split is less even
        weights = setup.weight_bytes(model, support.dequantize)
        return Memory(weights, cache, overhead, host=2 * GIB + 4 * largest)

    def launch(self, job: Job, support: TransformersSupport, setup: Setup, site: Site) -> Launch:
        model, settings, kind = job.model, job.settings, setup.device.kind
        arguments = options(
            name=site.name,
            port=site.port,
            device="cuda" if kind == "rocm" else kind,
            devices=len(setup.devices),
            dtype=setup.dtype,
            context=setup.context,
            concurrency=setup.concurrency,
            quantize=setup.quantize,
            **_task_options(model, setup),
            in_chunks=_is_serial_in_chunks(job, support),
            even_split=_splits_evenly(job, support, setup),
            most_allocated=_most_allocated(job, setup),
            images=model.vision and model.native,
            allow_image_urls=settings.allow_image_urls,
            model_code=model.needs_code and not model.native,
            end_tokens=common.end_tokens(site),
            trust_remote_code=settings.trust_remote_code,
        )
        program = worker_command(site.environment.executable, SERVER)
        command = (*program, str(site.model), *arguments, *settings.engine_args)
        env = {**common.worker_variables(site), **DEVICE_VARIABLES.get(kind, {})}
        if kind == "cpu" and "OMP_NUM_THREADS" not in os.environ:
            env["STOKER_ADAPT_THREADS"] = "1"  # The worker may use fewer while other programs are busy.
        if kind == "cpu" and settings.max_memory:
            env |= WITHOUT_GROWTH
        if kind == "npu":
            command = with_ascend_variables(command)
        has_prefixes = not (model.pooling or model.is_encoder_decoder)
        keeps = has_prefixes and keeps_conversations(settings, job.machine)
        conversations = WorkerConversations() if keeps else None
        return Launch(command, env, parses_reasoning=True, conversations=conversations)


def _most_concurrency(job: Job) -> int:
    if job.model.pooling:
        return REQUESTS_IN_A_BATCH
    return MOST_CONCURRENCY[job.device.kind] if batches(job.model) else 1


def _step_tokens(job: Job, support: TransformersSupport) -> int | None:
    """The most tokens of a prompt in one forward pass. None if prompts are read whole."""
    if batches(job.model) or _is_serial_in_chunks(job, support):
        return job.arguments.number("--step-tokens") or STEP_TOKENS
    return None


def _is_serial_in_chunks(job: Job, support: TransformersSupport) -> bool:
    model = job.model
    if model.pooling or model.is_encoder_decoder or batches(model) or not reads_in_chunks(model):
        return False
    return support.release >= OLDEST_FOR_CHUNKS


def _splits_evenly(job: Job, support: TransformersSupport, setup: Setup) -> bool:
    """Whether the worker places the layers itself. The embedding must be well within one device's share."""
    model = job.model
    weights = model.weights
    is_plain = model.native and not (setup.quantize or weights.quantization)
    is_decoder = not (model.pooling or model.is_encoder_decoder)
    has_room = (weights.largest_values + weights.vision_values) * setup.shares < weights.parameters
    return setup.shares > 1 and is_plain and is_decoder and has_room and support.release >= OLDEST_FOR_CHUNKS


def _most_allocated(job: Job, setup: Setup) -> int | None:
    """What torch may hold of each card under --max-memory, beside the runtime's own."""
    kind = setup.device.kind
    if not job.settings.max_memory or kind not in ("cuda", "rocm"):
        return None
    return max(1, min(device.memory_free for device in setup.devices) - DEVICE_RUNTIME[kind])


def _task_options(model: Model, setup: Setup) -> dict[str, object]:
    if not model.pooling:
        return {"cache_tokens": setup.cache_tokens, "serial": not batches(model)}
    pooling = {name: value for name, value in asdict(model.pooling).items() if name in WORKER_POOLING}
    task = "embed" if model.pooling.scoring else model.task
    return {"task": task, "batch_tokens": setup.batch_tokens, "pooling": json.dumps(pooling)}


def _needs(job: Job, with_bitsandbytes: bool) -> PythonNeeds:
    model = job.model
    is_old_code = common.has_old_code(model) or (with_bitsandbytes and _has_plain_experts(model))
    torch = PythonNeeds.from_extras(job, ("transformers4",), ()).torch if job.device.kind == "npu" else None
    is_old_npu = torch and parse_version(torch.version) < OLDEST_TORCH_FOR_5
    extra, below = ("transformers4", 5) if is_old_code or is_old_npu else ("transformers", 6)
    optional = ("bitsandbytes",) if with_bitsandbytes else ()
    accepts = ("torch>=2.2", f"transformers>=4.57,<{below}", *optional)
    if with_bitsandbytes or (job.device.kind != "cpu" and len(job.devices) > 1):
        accepts += ("accelerate",)
    return PythonNeeds.from_extras(job, (extra, *optional), accepts)


def _release(needs: PythonNeeds, found: Environment | None) -> tuple[int, ...]:
    if found:
        return parse_version(found.packages.get("transformers", ""))
    return parse_version(next((pin for pin in needs.all_pins if pin.startswith("transformers==")), ""))


def _has_bitsandbytes(job: Job) -> bool:
    device = job.device
    named = job.named_environment
    if named and not {"bitsandbytes", "accelerate"} <= named.packages.keys():
        return False
    return device.kind in ("cpu", "rocm") or (device.kind == "cuda" and device.capability >= (6, 0))


def _has_plain_experts(model: Model) -> bool:
    """Whether experts are separate layers. bitsandbytes skips fused ones; transformers 5 fuses all."""
    is_unfused = common.was_saved_by_transformers_4(model) and not model.weights.has_fused_experts
    return bool(model.shape.experts) and is_unfused
