"""Hugging Face's Text Generation Inference, in docker or podman."""

import signal
from collections.abc import Iterable
from dataclasses import dataclass, replace

from launcher.backend import (
    GIB,
    Backend,
    Device,
    Environment,
    Job,
    Launch,
    Machine,
    Memory,
    Overrides,
    Pace,
    Settings,
    Setup,
    Site,
    StokerError,
    Support,
    as_dtype,
    dotted,
    options,
    parse_version,
    require,
    tensor_parallel_objection,
)

from .. import common
from ..quantized_layers import SIXTEEN_BITS
from . import container, kernels
from .api import API

REGISTRY = "ghcr.io"
IMAGE = "huggingface/text-generation-inference:3.3.7"
RUNTIME = 3 * GIB // 2  # the CUDA context and captured graphs; an estimate
OLDEST_DRIVER = (12, 2)
BUNDLED_TRANSFORMERS = (4, 51)
ROCM_CARDS = ("gfx90a", "gfx942")
NATIVE_TYPES = frozenset(
    """
    baichuan bloom cohere dbrx deepseek_v2 deepseek_v3 falcon galactica gemma gemma2 gemma3 gemma3_text gpt2
    gpt_bigcode gpt_neox gptj granite idefics idefics2 idefics3 llama llama4 llava_next mamba mistral
    mixtral mllama mpt opt paligemma phi phi3 phimoe qwen2 qwen2_vl qwen2_5_vl santacoder starcoder2
    """.split()
)
MULTI_QUERY_TYPES = ("falcon", "gpt_bigcode", "santacoder")
QUANTIZERS = {"8bit": "bitsandbytes", "4bit": "bitsandbytes-nf4"}
GIVEN_QUANTIZERS = {name: bits for bits, name in QUANTIZERS.items()}
GIVEN_QUANTIZERS |= {"bitsandbytes-fp4": "4bit", "eetq": "8bit", "fp8": "8bit"}
BITSANDBYTES_SECONDS_PER_LAYER = 1e-3
# Old images reject unknown flags, but ignore unknown variables.
SERVER_VARIABLES = {"USAGE_STATS": "off", "DISABLE_USAGE_STATS": "true", "HF_HUB_OFFLINE": "1"}
NO_PREFIX_CACHE = {"PREFIX_CACHING": "0"}


@dataclass(frozen=True)
class TgiSupport(Support):
    needs: container.Image


class Tgi(Backend[TgiSupport]):
    name = "tgi"
    kinds = ("cuda", "rocm")
    formats = ("safetensors",)
    speed = 30
    api = API

    def support(self, job: Job) -> TgiSupport:
        model = job.model
        on_nvidia = job.device.kind == "cuda"
        _require_machine(job)
        is_native = model.model_type in NATIVE_TYPES
        written_for = parse_version(str(model.config.get("transformers_version") or ""))[:2]
        loads_anyway = (model.needs_code or written_for <= BUNDLED_TRANSFORMERS) and not model.vision
        require.architecture(job, model.architecture, is_native or loads_anyway)
        require.quantization(job, is_native)
        layers = kernels.quantized_layers(job)
        layers.require_kernels()
        needs_8bit_cache = kernels.needs_8bit_cache(job)
        if needs_8bit_cache:
            common.require_8bit_cache_allowed(job)
        return TgiSupport(
            _image(job),
            dtypes=layers.dtypes or SIXTEEN_BITS,
            quantizes=tuple(QUANTIZERS) if is_native and on_nvidia else (),
            quantizes_cache=needs_8bit_cache,
            needs_8bit_cache=needs_8bit_cache,
            most_devices=None if is_native else 1,
            flash_attention=True,
            dequantize=common.has_legacy_weights(model),
            isolate=True,  # It loads every safetensors file that it sees, whatever the index says.
            sizes_cache=is_native,
            most_concurrency=256 if is_native else None,
        )

    def split_objection(self, job: Job, support: TgiSupport, devices: int) -> str | None:
        model = job.model
        keys = model.shape.kv_heads
        # Other engines copy key heads that are too few. It does so only in its multi-query classes.
        if keys % devices and not (keys == 1 and model.model_type in MULTI_QUERY_TYPES):
            return f"{model.shape.heads} heads ({keys} for keys) do not divide among {devices} devices"
        why = tensor_parallel_objection(model, devices)
        return why or kernels.quantized_layers(job).split_objection(devices)

    def overrides(self, job: Job) -> Overrides:
        given = job.arguments
        quantize = GIVEN_QUANTIZERS.get(given.text("--quantize") or "")
        return Overrides(
            context=given.number("--max-total-tokens"),
            concurrency=given.number("--max-batch-size"),
            cache_tokens=given.number("--max-batch-total-tokens"),
            memory_share=given.share("--cuda-memory-fraction"),
            cache_bits=8 if given.has("--kv-cache-dtype") else None,
            dtype=as_dtype(given.text("--dtype")),
            quantize=None if job.model.weights.quantization else quantize,
            tensor_parallel=given.number("--num-shard"),
        )

    def pace(self, job: Job, setup: Setup) -> Pace:
        pace = common.pace_with_graphs(job, setup)
        if setup.quantize:  # bitsandbytes runs without graphs, at about the speed of transformers.
            return replace(pace, least_seconds=BITSANDBYTES_SECONDS_PER_LAYER * job.model.shape.layers)
        return pace

    def memory(self, job: Job, support: TgiSupport, setup: Setup) -> Memory:
        model = job.model
        # Its warm-up reads one whole context in a single pass, as two requests with a full cache each.
        step = job.arguments.number("--max-batch-prefill-tokens") or setup.context
        overhead = RUNTIME + common.activation_bytes(model, setup, step)
        overhead += int(common.SAMPLER_BYTES * setup.concurrency * model.shape.vocabulary)
        held = replace(setup, cache_size=max(setup.cache_tokens, 2 * setup.context))
        cache = held.tensor_parallel_cache_bytes(model) // (2 if setup.cache_bits == 8 else 1)
        host = (1 + 3 * len(setup.devices)) * GIB
        return Memory(setup.weight_bytes(model, support.dequantize), cache, overhead, host)

    def launch(self, job: Job, support: TgiSupport, setup: Setup, site: Site) -> Launch:
        found = site.environment
        runtime = support.needs.runtime
        name = container.name_of(site)
        image = found.image if isinstance(found, container.PulledImage) else support.needs.name
        arguments = self._arguments(job, support, setup, container.MODEL)
        variables = SERVER_VARIABLES | (NO_PREFIX_CACHE if site.has_several_key_names else {})
        run = container.run_command(runtime, image, setup.devices, site, variables)
        return Launch(
            (*run, *arguments, *options(hostname="0.0.0.0", port=80), *job.settings.engine_args),
            stop_signal=signal.SIGTERM,
            cleanup=(runtime, "rm", "--force", name),
            pid_command=(runtime, "inspect", "--format", "{{.State.Pid}}", name),
        )

    def sidecar(self, job: Job, support: TgiSupport, setup: Setup, model: str, port: int) -> Launch:
        arguments = self._arguments(job, support, setup, model)
        listening = ("--hostname", "127.0.0.1", "--port", str(port))
        command = (support.needs.name, *arguments, *listening, *job.settings.engine_args)
        return Launch(command, SERVER_VARIABLES)

    def discover(self, machine: Machine, settings: Settings) -> Iterable[Environment]:
        runtime = machine.container_runtime
        image = settings.image or IMAGE
        return container.pulled_images(runtime, image) if runtime and machine.accelerators else ()

    def before_start(self, job: Job, support: TgiSupport, setup: Setup, site: Site) -> None:
        container.remove_abandoned(support.needs.runtime, site)

    def _arguments(self, job: Job, support: TgiSupport, setup: Setup, model: str) -> tuple[str, ...]:
        """The flags, under names that every tag accepts. It gets no API key, because it would log that."""
        total = self.memory(job, support, setup).total
        # A flag that is given twice is fatal.
        return job.arguments.other_options(
            {"--max-input-length": ("--max-input-tokens",)},
            model_id=model,
            num_shard=len(setup.devices),
            # With any stored quantisation, --dtype is fatal.
            dtype=None if job.model.weights.quantization and not support.dequantize else setup.dtype,
            quantize=QUANTIZERS.get(setup.quantize or ""),
            max_input_length=setup.context - 1,
            max_total_tokens=setup.context,
            max_batch_prefill_tokens=setup.context,
            max_concurrent_requests=5 * setup.concurrency + 256,
            max_stop_sequences=20,
            cuda_memory_fraction=f"{min(_memory_share(job, device, total) for device in setup.devices):.3f}",
            trust_remote_code=job.settings.trust_remote_code,
        )


def _memory_share(job: Job, device: Device, planned: int) -> float:
    """--cuda-memory-fraction, which its cache fills. It is a little above the plan, where there is room."""
    wanted = planned + min(planned // 20, GIB // 2)
    if not device.is_for_data_centres:
        wanted = max(planned, min(wanted, device.memory_unused - job.machine.margin(device)))
    thousandths = 1000 * min(wanted, device.memory_free) // device.memory_total
    return thousandths / 1000


def _image(job: Job) -> container.Image:
    runtime = job.machine.container_runtime or "docker"
    if job.settings.image:
        return container.Image(runtime, job.settings.image)
    pinned = IMAGE if job.device.kind == "cuda" else f"{IMAGE}-rocm"
    return container.Image(runtime, f"{REGISTRY}/{pinned}", short_name=pinned)


def _require_machine(job: Job) -> None:
    machine = job.machine
    device = job.device
    if not machine.container_runtime:
        message = "tgi runs in a container, and neither docker nor podman is usable here."
        raise StokerError("container-runtime-missing", message)
    has_image = device.gfx in ROCM_CARDS if device.kind == "rocm" else device.capability < (10,)
    if machine.arch != "x86_64" or not has_image:
        job.predict_failure("device-unsupported", f"tgi has no image for the {device.name} here.")
    # Its documentation lists the T4, but its kernels are built from 8.0.
    require.capability(job, (7, 5) if job.settings.backend else (8, 0))
    if device.kind == "cuda" and machine.driver_cuda < OLDEST_DRIVER:
        message = f"tgi needs a driver for CUDA {dotted(OLDEST_DRIVER)}, not {dotted(machine.driver_cuda)}."
        job.predict_failure("driver-too-old", message, machine.driver_update)
