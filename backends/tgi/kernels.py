"""The schemes that TGI 3.3.7 reads, and the shapes that their kernels take.

This is read from its source: its code runs only in its image, on a GPU.
"""

from functools import partial

from launcher.backend import Dtype, Job, Scheme, cache_scheme

from ..quantized_layers import Kernel, QuantizedLayers, parse_tiles, stored_matrices

MARLIN = Kernel("Marlin", dict.fromkeys(("whole", "rows", "columns"), parse_tiles("64x128 128x64")))
MARLIN_GROUPS = (0, 32, 64, 128)
FLASHINFER_HEADS = (64, 128, 256)
WITHOUT_FLASHINFER = ("falcon", "deepseek_v2")
ANY_SHAPE = Kernel("its own", {})


def quantized_layers(job: Job) -> QuantizedLayers:
    return QuantizedLayers(job, stored_matrices(job.model), partial(_kernel, job))


def needs_8bit_cache(job: Job) -> bool:
    """Wherever it attends with FlashInfer, it takes the FP8 cache that compressed-tensors asks for."""
    model = job.model
    stored = model.weights.quantization
    is_asked = stored is not None and stored.method == "compressed-tensors" and cache_scheme(stored) == "fp8"
    suits_model = model.shape.head_size in FLASHINFER_HEADS and model.model_type not in WITHOUT_FLASHINFER
    return is_asked and suits_model and job.device.kind == "cuda"


def _kernel(job: Job, scheme: Scheme, layer: str, dtype: Dtype) -> Kernel | None:
    if scheme.method in ("gptq", "awq", "marlin"):
        return _for_integers(job, scheme) if dtype == "float16" else None
    if scheme.method in ("fp8", "fbgemm_fp8"):
        return _for_fp8(job, scheme, has_activations=True)
    if scheme.method == "compressed-tensors" and layer == "linear":
        return _for_compressed_tensors(job, scheme)
    return None


def _has_marlin(job: Job) -> bool:
    return job.device.kind == "cuda" and job.device.capability >= (8, 0)


def _for_integers(job: Job, scheme: Scheme) -> Kernel | None:
    if scheme.bits not in (4, 8) or any(trait.startswith("format=") for trait in scheme.traits):
        return None
    if _has_marlin(job) and scheme.group in MARLIN_GROUPS and "asymmetric" not in scheme.traits:
        return MARLIN
    is_awq_on_nvidia = scheme.method == "awq" and scheme.bits == 4 and job.device.kind == "cuda"
    return ANY_SHAPE if scheme.method == "gptq" or is_awq_on_nvidia else None


def _for_fp8(job: Job, scheme: Scheme, has_activations: bool) -> Kernel | None:
    if job.device.kind != "cuda":
        return ANY_SHAPE
    if job.device.capability >= (9, 0) and has_activations:
        return ANY_SHAPE
    return MARLIN if _has_marlin(job) and scheme.scales != "block" else None


def _for_compressed_tensors(job: Job, scheme: Scheme) -> Kernel | None:
    has_activations = any(trait.startswith("activations=") for trait in scheme.traits)
    has_usual_format = not any(trait.startswith("format=") for trait in scheme.traits)
    is_by_row = scheme.scales in ("tensor", "channel")
    if "sparse" in scheme.traits:
        return None
    if scheme.values == "fp8":
        return _for_fp8(job, scheme, has_activations) if is_by_row else None
    if scheme.values in ("int4", "int8") and has_usual_format:
        return MARLIN if _has_marlin(job) and scheme.group in MARLIN_GROUPS else None
    return ANY_SHAPE if scheme.values == "int8" and is_by_row and job.device.kind == "cuda" else None
