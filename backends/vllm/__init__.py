"""vLLM, in the newest release that the driver, the Python and the model allow."""

from dataclasses import dataclass

from launcher.backend import (
    GIB,
    Api,
    Backend,
    Dtype,
    Job,
    Launch,
    Memory,
    Overrides,
    Pace,
    PythonNeeds,
    Setup,
    Site,
    StokerError,
    Support,
    Version,
    options,
    parse_version,
    require,
)

from .. import common
from . import sizing

SIXTEEN_BITS: tuple[Dtype, ...] = ("bfloat16", "float16")  # all that its quantised kernels compute in
OLDEST_FOR = {
    "awq": (7, 5),
    "gptq": (7, 5),
    "fp8": (7, 5),
    "compressed-tensors": (7, 5),
    "fbgemm_fp8": (8, 0),
    "mxfp4": (8, 0),
    "modelopt": (8, 9),
}
ON_ROCM = ("fp8", "fbgemm_fp8", "quark")
TOOL_PARSERS = {"hermes": "hermes", "qwen3-xml": "qwen3_coder", "llama3": "llama3_json", "mistral": "mistral"}
TOOL_PARSERS_BY_TYPE = {
    "gpt_oss": "openai",
    "deepseek_v3": "deepseek_v3",
    "glm4_moe": "glm45",
    "internlm2": "internlm",
}


@dataclass(frozen=True)
class Release:
    extra: str
    architectures: str
    accepts: str  # the versions in a user's own environment that are treated like this one
    python: tuple[Version, Version]
    gptq_bits: tuple[int, ...]


NEWEST = Release("vllm", "vllm-0.35", ">=0.24", ((3, 11), (3, 14)), (4, 8))
FOR_CUDA_12 = Release("vllm-cu12", "vllm-0.19", ">=0.11,<0.24", ((3, 10), (3, 13)), (2, 3, 4, 8))


class Vllm(Backend):
    name = "vllm"
    kinds = ("cuda", "rocm")
    speed = 50
    api = Api(extra_routes=frozenset({"/v1/embeddings", "/v1/responses", "/v1/messages"}))

    def support(self, job: Job) -> Support:
        require.not_gguf(job)
        require.capability(job, (7, 5))
        common.require_room_for_heads(job)
        require.compiler(job)
        needs = _choose_release(job)
        if job.device.kind == "rocm" and not needs.pick(job):
            message = "vllm has no wheel for ROCm that Stoker can install."
            raise StokerError("device-unsupported", message, "Give --engine-python a ROCm build of vLLM.")
        stored = job.model.weights.quantization
        is_integer = stored is not None and stored.method in ("awq", "gptq")
        only_float16 = stored and is_integer and (job.device.capability < (8, 0) or stored.bits < 4)
        needs_float32 = job.settings.dtype == "float32" or (
            job.model.overflows_float16 and not job.machine.has_bfloat16(job.device)
        )
        return Support(
            needs,
            dtypes=("float16",) if only_float16 else SIXTEEN_BITS if stored else Support.dtypes,
            quantizes=() if needs_float32 else ("8bit",),
            spans_nodes=True,
            sizes_cache=True,
            most_concurrency=1024,
            pipelines=True,
            runs_copies=True,
            flash_attention=job.device.capability >= (8, 0),
            dequantize=common.has_legacy_weights(job.model),
        )

    def overrides(self, job: Job) -> Overrides:
        return sizing.read_overrides(job)

    def pace(self, job: Job, setup: Setup) -> Pace:
        return common.pace_with_graphs(job, setup)

    def memory(self, job: Job, support: Support, setup: Setup) -> Memory:
        return sizing.serving_memory(job, support, setup)

    def launch(self, job: Job, support: Support, setup: Setup, site: Site) -> Launch:
        model, settings, memory = job.model, job.settings, self.memory(job, support, setup)
        parser = TOOL_PARSERS_BY_TYPE.get(model.text_type) or TOOL_PARSERS.get(model.tool_format or "")
        installed = parse_version(site.environment.packages.get("vllm", ""))
        assert isinstance(support.needs, PythonNeeds)
        is_newest = installed >= (0, 24) if installed else support.needs.engine == NEWEST.extra
        arguments = options(
            host="127.0.0.1",
            port=site.port,
            served_model_name=site.name,
            quantization=setup.quantize and ("fp8_per_tensor" if is_newest else "fp8"),
            trust_remote_code=settings.trust_remote_code,
            enable_auto_tool_choice=bool(parser),
            tool_call_parser=parser,
            disable_uvicorn_access_log=True,
        )
        arguments += sizing.sizing_options(job, setup, memory)
        if job.device.kind == "cuda" and (not installed or installed >= (0, 19)):
            arguments += _kernels_that_need_no_nvcc(job)
        if setup.nodes > 1:
            rank = settings.node_rank or 0
            arguments += options(
                nnodes=setup.nodes,
                node_rank=rank,
                master_addr=settings.leader or "127.0.0.1",
                headless=rank > 0,
            )
        env = {
            "VLLM_API_KEY": site.key,
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_CACHE_ROOT": str(settings.home / "caches" / "vllm"),
            "FLASHINFER_WORKSPACE_BASE": str(settings.home / "caches"),
            "VLLM_USE_FLASHINFER_SAMPLER": "0",  # It would be compiled with whatever toolkit is there.
            **({} if is_newest else {"VLLM_USE_FLASHINFER_MOE_FP8": "0"}),  # Also compiled.
            **({"VLLM_HOST_IP": "127.0.0.1"} if setup.nodes == 1 else {}),
        }
        program = (
            str(site.environment.executable),
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            str(site.model),
        )
        return Launch((*program, *arguments, *settings.engine_args), env, stop_seconds=10)


def _kernels_that_need_no_nvcc(job: Job) -> tuple[str, ...]:
    """In these cases it would take FlashInfer's, which are compiled on first use."""
    shape, capability = job.model.shape, job.device.capability
    is_latent = shape.kv_bytes_per_token != shape.expanded_kv_bytes_per_token  # it has kernels of its own
    return options(
        attention_backend="TRITON_ATTN" if capability < (8, 0) and not is_latent else None,
        gdn_prefill_backend="triton" if shape.hybrid else None,
    )


def _choose_release(job: Job) -> PythonNeeds:
    """An installed release that supports the job; otherwise the newest one that does."""
    releases = [NEWEST, FOR_CUDA_12]
    if named := job.named_environment:
        releases = [NEWEST if parse_version(named.packages.get("vllm", "")) >= (0, 24) else FOR_CUDA_12]
    usable, refusals = [], []
    for release in releases:
        try:
            usable.append(_needs(job, release))
        except StokerError as refusal:
            refusals.append(refusal)
    if not usable:
        raise refusals[-1]
    return next((needs for needs in usable if needs.pick(job)), usable[0])


def _needs(job: Job, release: Release) -> PythonNeeds:
    model, device, stored = job.model, job.device, job.model.weights.quantization
    require.architecture(
        job, model.architecture, model.architecture in common.architectures(release.architectures)
    )
    if stored:
        has_cuda_kernels = device.capability >= OLDEST_FOR.get(stored.method, (99,))
        has_kernels = stored.method in ON_ROCM if device.kind == "rocm" else has_cuda_kernels
        is_plain_gptq = stored.method == "gptq" and (
            stored.bits not in release.gptq_bits or (release is NEWEST and stored.options.get("sym") is False)
        )
        require.quantization(job, has_kernels and not is_plain_gptq)
    if release is FOR_CUDA_12 and not device.selector.isdigit():
        message = (
            f"vllm for CUDA 12 does not support a device that has only a UUID, such as {device.selector}."
        )
        job.predict_failure("device-unsupported", message)
    require.python(job, *release.python)
    return PythonNeeds.from_extras(job, (release.extra,), (f"vllm{release.accepts}",), extra_bytes=4 * GIB)
