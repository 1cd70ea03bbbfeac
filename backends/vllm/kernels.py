"""The options and variables that keep vLLM from kernels which would fail."""

from launcher.backend import Change, Job, Setup, cache_scheme, dotted

from .. import common
from . import quantization
from .releases import FOR_CUDA_12, Release

ALIASES = {
    "--attention-backend": ("--attention-config", "--attention-config.backend", "-ac", "-ac.backend"),
    "--moe-backend": ("--kernel-config", "--kernel-config.moe_backend"),
}


def kernel_options(job: Job, release: Release, setup: Setup) -> tuple[str, ...]:
    stored = job.model.weights.quantization
    encoder_fails = job.model.vision and job.device.capability >= (10, 0) and release.is_ahead_of_driver(job)
    # Left alone, it would take the cache that the checkpoint asks for, whatever the plan and the card are.
    is_overridden = cache_scheme(stored) and release.overrides_cache and setup.cache_bits == 16
    return job.arguments.other_options(
        ALIASES,
        attention_backend=release.attention(job, setup.dtype, setup.cache_bits).option,
        mm_encoder_attn_backend="TORCH_SDPA" if encoder_fails else None,
        gdn_prefill_backend="triton" if job.model.shape.hybrid else None,
        moe_backend=quantization.experts_option(job, release.kernels, setup.quantize),
        kv_cache_dtype=setup.dtype if is_overridden else None,
        allow_deprecated_quantization=bool(stored and stored.method in release.kernels.facts["deprecated"]),
    )


def kernel_variables(job: Job, release: Release) -> dict[str, str]:
    """FlashInfer's kernels are compiled on first use, with whatever toolkit is there."""
    env = {
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_DISABLED_KERNELS": ",".join(release.kernels.facts["compiled_on_use"]),
    }
    if release is FOR_CUDA_12:
        env |= {"VLLM_USE_FLASHINFER_MOE_FP8": "0", "VLLM_USE_FLASHINFER_MOE_MXFP4_BF16": "0"}
        if job.device.capability >= (10, 0):
            env["VLLM_NVFP4_GEMM_BACKEND"] = "cutlass"
    return env


def quantizes_cache(job: Job, release: Release) -> bool:
    """Whether an FP8 KV cache works without a toolkit, and keeps the model's answers."""
    model = job.model
    if release.needs_8bit_cache(job):
        return True
    has_huge_keys = model.text_type.startswith("qwen2")  # Unscaled FP8 loses too much of them.
    is_plain = not (model.shape.has_latent_attention or model.shape.hybrid or has_huge_keys)
    has_scales = (cache_scheme(model.weights.quantization) or "").startswith("fp8")
    has_kernel = job.device.kind == "cuda" and bool(release.attention(job, "float16", 8).ready)
    suits_model = is_plain or (has_scales and not model.shape.has_latent_attention)
    return has_kernel and suits_model and common.widest_head(model) <= 256


def notes(job: Job, release: Release) -> tuple[Change, ...]:
    if job.device.capability < (11, 0) or not release.is_ahead_of_driver(job):
        return ()
    why = f"on this card it needs a driver for CUDA {dotted(release.toolchain)}"
    return (Change("attention kernel", "FlashAttention", "Triton", why),)
