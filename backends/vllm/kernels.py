"""Keeps vLLM from kernels that would fail.

FlashInfer's are compiled on first use with whatever toolkit is there, and FlashAttention 2 needs a driver
as new as the wheel's compiler on cards after Ada. Triton's need neither.
"""

from launcher.backend import Change, Job, Model, Setup, dotted

from .. import common
from .releases import NEWEST, Release

TRITON = "TRITON_ATTN"
WITH_ALIBI = ("baichuan", "bloom", "jais", "mpt")
# These attend both ways over an image.
PREFIX_MODELS = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2")
WIDEST_HEAD_OF_FLASH_2 = 256
ALIASES = {
    "--attention-backend": ("--attention-config", "--attention-config.backend", "-ac", "-ac.backend"),
    "--moe-backend": ("--kernel-config", "--kernel-config.moe_backend"),
}


def kernel_options(job: Job, release: Release, setup: Setup) -> tuple[str, ...]:
    encoder_fails = job.model.vision and job.device.capability >= (10, 0) and release.is_ahead_of_driver(job)
    return job.arguments.other_options(
        ALIASES,
        attention_backend=_attention(job, release, setup),
        mm_encoder_attn_backend="TORCH_SDPA" if encoder_fails else None,
        gdn_prefill_backend="triton" if job.model.shape.hybrid else None,
        moe_backend=_experts(job, release),
    )


def quantizes_cache(job: Job) -> bool:
    """Whether an FP8 KV cache works. From Ada on, FlashAttention 3 or Triton's attention reads one."""
    model = job.model
    has_huge_keys = model.text_type.startswith("qwen2")  # Unscaled FP8 loses too much of them.
    is_plain = not (model.shape.has_latent_attention or model.shape.hybrid or has_huge_keys)
    return job.device.capability >= (8, 9) and is_plain and common.widest_head(model) <= 256


def notes(job: Job, release: Release) -> tuple[Change, ...]:
    if job.device.capability < (11, 0) or not release.is_ahead_of_driver(job):
        return ()
    why = f"on this card it needs a driver for CUDA {dotted(release.toolchain)}"
    return (Change("attention kernel", "FlashAttention", "Triton", why),)


def _attention(job: Job, release: Release, setup: Setup) -> str | None:
    """The value of --attention-backend. None where vLLM's own choice works."""
    model = job.model
    major = job.device.capability[0]
    has_alibi = model.text_type in WITH_ALIBI or bool(model.text_config.get("alibi"))
    if model.shape.has_latent_attention:  # It has kernels of its own.
        return "CUTLASS_MLA" if major == 10 and "index_topk" not in model.text_config else None
    if major == 10:  # FlashInfer comes first here, even where there is no nvcc.
        suits_flash_4 = common.widest_head(model) <= 128 and not has_alibi and setup.dtype != "float32"
        return "FLASH_ATTN" if release is NEWEST and suits_flash_4 and setup.cache_bits == 16 else TRITON
    if major == 9 and not has_alibi:  # FlashAttention 3 does not mask images in an FP8 cache.
        return TRITON if model.vision and setup.cache_bits == 8 else None
    lacks_flash_2 = major < 8 or release.is_ahead_of_driver(job) or setup.cache_bits == 8
    return TRITON if lacks_flash_2 or not _suits_flash_2(model, setup) else None


def _suits_flash_2(model: Model, setup: Setup) -> bool:
    """Whether FlashAttention 2 runs the model. If not, vLLM takes FlashInfer, even without nvcc."""
    attends_both_ways = model.config.get("is_mm_prefix_lm", model.model_type in PREFIX_MODELS)
    has_sinks = model.text_type == "gpt_oss" or any(
        value for key, value in model.text_config.items() if "sink" in key
    )
    has_usual_heads = common.widest_head(model) <= WIDEST_HEAD_OF_FLASH_2 and model.shape.head_size % 8 == 0
    return has_usual_heads and setup.dtype != "float32" and not (attends_both_ways or has_sinks)


def _experts(job: Job, release: Release) -> str | None:
    """The value of --moe-backend. On Blackwell, vLLM would take FlashInfer wherever it finds any nvcc."""
    if release is not NEWEST or job.device.capability < (10, 0) or not job.model.shape.experts:
        return None
    stored = job.model.weights.quantization
    if stored is None or stored.method == "fp8":
        return "triton"
    if stored.options.get("format") == "float-quantized" or stored.options.get("quant_algo") == "FP8":
        return "triton"  # compressed-tensors' and ModelOpt's names for FP8 weights and activations
    return "marlin" if stored.method == "mxfp4" else None
