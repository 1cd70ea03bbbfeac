"""vLLM, in the newest release that the driver, the Python and the model allow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.backend import (
    GIB,
    Backend,
    Dtype,
    Job,
    Knob,
    Launch,
    Layout,
    Memory,
    Overrides,
    Setup,
    Site,
    StokerError,
    Support,
    Version,
    options,
    parse_version,
    require,
)

from .. import common, harmony
from ..quantized_layers import SIXTEEN_BITS
from . import (
    flag_hints,
    kernels,
    parallel,
    parsers,
    plugin,
    pooler_config,
    prompts,
    quantization,
    releases,
    sizing,
    sleep_mode,
    speculative_config,
)
from .api import API, api_for


@dataclass(frozen=True, kw_only=True)
class VllmSupport(Support):
    release: releases.Release


class Vllm(Backend[VllmSupport]):
    name = "vllm"
    kinds = ("cuda", "rocm")
    formats = ("safetensors", "mistral")
    tasks = ("generate", "embed", "rerank")
    speed = 50
    api = API
    api_for = staticmethod(api_for)
    variable_prefixes = ("VLLM_",)
    pace = staticmethod(common.pace_with_graphs)
    explain_flag = staticmethod(flag_hints.explain)

    def runs_on(self, job: Job) -> bool:
        """On a CPU, only if --engine-python names a build for it, with a version such as 0.32.0+cpu."""
        if job.device.kind != "cpu":
            return super().runs_on(job)
        named = job.named_environment
        return named is not None and "cpu" in named.packages.get("vllm", "")

    def overrides(self, job: Job) -> Overrides:
        given = sizing.read_overrides(job)
        return replace(given, has_own_template=given.has_own_template or prompts.lays_out_chats(job))

    def support(self, job: Job) -> VllmSupport:
        if job.model.drafts_by:  # The job of the model that it drafts for has checked it.
            return VllmSupport(release=releases.NEWEST, flash_attention=True)
        prompts.require_usable_template(job)
        require.capability(job, (7, 5))
        needs_float32 = job.settings.dtype == "float32" or (
            job.model.overflows_float16 and not job.machine.has_bfloat16(job.device)
        )
        common.require_room_for_heads(job, needs_float32)
        require.compiler(job)
        release, needs = releases.choose(job)
        if job.device.kind == "rocm" and not needs.pick(job):
            message = "vllm has no wheel for ROCm that Stoker can install."
            raise StokerError("device-unsupported", message, "Give --engine-python a ROCm build of vLLM.")
        quantizes = _quantizes_at_load(job, release) and not needs_float32
        return VllmSupport(
            needs=needs,
            release=release,
            dtypes=_dtypes(job, release, needs_float32),
            quantizes=("8bit",) if quantizes else (),
            fast_quantize="8bit" if quantizes and common.computes_in_fp8(job.device) else None,
            start_seconds=90,  # It compiles the model, and captures graphs.
            sizes_cache=True,
            most_concurrency=pooler_config.CONCURRENCY if job.model.pooling else 1024,
            unusable_bytes=common.wsl_reserve(job),
            flash_attention=job.device.capability >= (8, 0),
            dequantize=common.has_legacy_weights(job.model),
            notes=kernels.notes(job, release),
            quantizes_cache=kernels.quantizes_cache(job, release) and not needs_float32,
            needs_8bit_cache=release.needs_8bit_cache(job),
            speculations=speculative_config.choices(job, release, needs),
            room_for_sleepers=sleep_mode.room_for_sleepers(job, release),
        )

    def split_objection(self, job: Job, support: VllmSupport, devices: int) -> str | None:
        return parallel.split_objection(job, support.release, devices)

    def layouts(self, job: Job, support: VllmSupport) -> Sequence[Layout]:
        return parallel.layouts(job, support.release, tensor_parallel=super().layouts(job, support))

    def memory(self, job: Job, support: VllmSupport, setup: Setup) -> Memory:
        return sizing.serving_memory(job, setup, support.release, support.dequantize)

    def knobs(self, job: Job, support: VllmSupport, setup: Setup) -> Sequence[Knob]:
        if job.model.vision:  # It sizes its steps for the largest image.
            return ()
        sizes = [size for size in (8192, 2048) if size >= setup.concurrency * (2 + setup.speculation.tokens)]
        planned = sizing.step_tokens(job, setup)
        return [Knob.of("batch", ("--max-num-batched-tokens",), job.arguments, planned, sizes)]

    def launch(self, job: Job, support: VllmSupport, setup: Setup, site: Site) -> Launch:
        model = job.model
        memory = self.memory(job, support, setup)
        parser = None if model.pooling else parsers.for_tools(job)
        reasoning_parser = parsers.for_reasoning(job, site)
        installed = parse_version(site.environment.packages.get("vllm", ""))
        version = installed or support.release.version
        arguments = options(
            host="127.0.0.1",
            port=site.port,
            served_model_name=site.name,
            quantization=setup.quantize and support.release.fp8,
            trust_remote_code=job.settings.trust_remote_code,
            enable_auto_tool_choice=bool(parser),
            tool_call_parser=parser,
            reasoning_parser=reasoning_parser,
            default_chat_template_kwargs=reasoning_parser and parsers.template_defaults(model),
            enforce_eager=job.device.kind == "cpu",  # It would compile C++ for minutes.
            disable_uvicorn_access_log=True,
            speculative_config=speculative_config.for_setup(job, setup, site.draft, version),
        )
        arguments += job.arguments.other_options(
            {"--enable-prompt-tokens-details": ("--no-enable-prompt-tokens-details",)},
            enable_prompt_tokens_details=True,
            generation_config=None if model.pooling else "vllm",  # The gateway sends the model's defaults.
        )
        arguments += prompts.file_options(job, site)
        if model.pooling:
            arguments += pooler_config.task_options(job)
        arguments += sizing.sizing_options(job, setup, memory)
        if job.device.kind == "cuda" and version >= (0, 19):
            arguments += kernels.kernel_options(job, support.release, setup)
        if version >= (0, 19):
            arguments += parallel.throughput_options(job, setup)
        arguments += parallel.node_options(job, setup)
        sleep = sleep_mode.sleep_for(job, support.release, setup, memory)
        if sleep:
            arguments += sleep_mode.sleep_options(job)
        env = {"VLLM_API_KEY": site.key, **_variables(job, support.release, setup)}
        if job.device.kind == "cpu":
            env |= _cpu_variables(job, installed, memory)
        program = (str(site.environment.executable), "-m", "vllm.entrypoints.cli.main")
        return Launch(
            (*program, "serve", str(site.model), *arguments, *job.settings.engine_args),
            env,
            stop_seconds=10,
            parses_reasoning=bool(reasoning_parser) or job.arguments.has("--reasoning-parser"),
            fatal_output=pooler_config.FATAL_OUTPUT,
            sleep=sleep,
        )

    def before_start(self, job: Job, support: VllmSupport, setup: Setup, site: Site) -> None:
        harmony.supply_vocabulary(job, site)
        prompts.write_files(job, site)
        plugin.install(site)


def _dtypes(job: Job, release: releases.Release, needs_float32: bool) -> tuple[Dtype, ...]:
    stored = job.model.weights.quantization
    if stored and stored.method in ("awq", "gptq") and job.device.kind == "rocm":
        return ("float16",)  # Marlin, which also has bfloat16, is only for NVIDIA.
    if stored:
        return quantization.layers(job, release.kernels).dtypes or SIXTEEN_BITS
    has_kernel = job.device.kind != "cuda" or bool(release.attention(job, "float32", 16).ready)
    if needs_float32 or (has_kernel and common.has_room_for_heads(job, 4)):
        return Support.dtypes
    return SIXTEEN_BITS


def _quantizes_at_load(job: Job, release: releases.Release) -> bool:
    has_kernels = bool(quantization.layers(job, release.kernels, "8bit").dtypes)
    return job.device.kind != "cpu" and (has_kernels or job.settings.force)


def _variables(job: Job, release: releases.Release, setup: Setup) -> dict[str, str]:
    caches = job.settings.home / "caches"
    env = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CACHE_ROOT": str(caches / "vllm"),
        "FLASHINFER_WORKSPACE_BASE": str(caches),
        "VLLM_USE_MODELSCOPE": "False",  # It would import a package that it lacks, although it gets a folder.
        **kernels.kernel_variables(job, release),
        **harmony.variables(job),
    }
    if setup.nodes == 1:  # Gloo would listen on the address of the host's name, even for one device.
        env["VLLM_HOST_IP"] = "127.0.0.1"
        env["GLOO_SOCKET_IFNAME"] = "lo0" if job.machine.os == "macos" else "lo"
    if job.machine.wsl and release is releases.NEWEST:  # Without it, it dies of "UVA is not available".
        env["VLLM_WSL2_ENABLE_PIN_MEMORY"] = "1"
    return env


def _cpu_variables(job: Job, version: Version, memory: Memory) -> dict[str, str]:
    env = {
        # Unbound threads follow OMP_NUM_THREADS, and so the cgroup's quota.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        # A separate worker is there only to bind threads, and would import everything once more.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    # Even when eager, the first request for logprobs would wait for a C++ build.
    if not job.arguments.has("--no-enforce-eager"):
        env["TORCH_COMPILE_DISABLE"] = "1"
    # Older builds ignore --kv-cache-memory-bytes, and would take half of the machine's memory.
    if version < (0, 32):
        env["VLLM_CPU_KVCACHE_SPACE"] = str(math.ceil(memory.kv_cache / GIB) or 1)
    return env
