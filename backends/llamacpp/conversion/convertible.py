"""Which checkpoints upstream's converter can read, and what it keeps of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from launcher.backend import Job, Model, StokerError, require

from ... import common

UNPACKED_FORMATS = ("float-quantized", "int-quantized", "pack-quantized")  # of compressed-tensors
ALWAYS_TIED = ("gemma", "gemma2")  # The converter drops their output layer.


def has_projector(model: Model) -> bool:
    """Whether llama.cpp will have the part of the model that reads images."""
    if model.weights.format == "gguf":
        return model.weights.projector is not None
    return model.vision and model.architecture in common.architectures("llamacpp-projectors")


def require_convertible(job: Job) -> None:
    model = job.model
    stored = model.weights.quantization
    if stored and not _can_unpack(stored.method, stored.bits, stored.options):
        message = f"llamacpp does not support {stored.label} checkpoints."
        raise StokerError("quantization-unsupported", message, "Use a GGUF file of this model.")
    # The converter goes by the language model's own class, if a vision model names one.
    names = {model.architecture, *(model.text_config.get("architectures") or ())}
    require.architecture(job, model.architecture, bool(names & common.architectures("llamacpp")))
    merge = model.adapter and model.adapter.merge
    if merge and merge.unties and model.model_type in ALWAYS_TIED:
        message = "llamacpp does not support a Gemma whose adapter gives it an output layer of its own."
        raise StokerError("architecture-unsupported", message, "Use --backend transformers.")
    if model.vision and not has_projector(model) and not job.settings.backend:
        message = "llamacpp does not support this model's images."
        raise StokerError("architecture-unsupported", message, "Use --backend llamacpp, for text alone.")


def _can_unpack(method: str, bits: int, described: Mapping[str, Any]) -> bool:
    if method == "compressed-tensors":
        return described.get("format") in UNPACKED_FORMATS and len(described.get("config_groups") or ()) == 1
    is_plain_gptq = described.get("checkpoint_format", "gptq") in ("gptq", "gptq_v2")
    return method == "fp8" or (method == "gptq" and bits in (2, 4, 8) and is_plain_gptq)


def requantizations(job: Job, offered: Sequence[str]) -> Sequence[str]:
    """The precisions for a quantised safetensors checkpoint, which must be quantised again. Best first."""
    stored = job.model.weights.quantization
    asked = job.settings.quantize
    if stored is None or job.model.weights.format == "gguf":
        return ()
    if asked and asked in offered:
        return [asked]
    if asked or job.settings.strict:
        flag = f"--quantize {asked}" if asked else "--strict"
        message = f"llamacpp must requantise a {stored.label} checkpoint, and {flag} forbids that."
        raise StokerError("quantization-unsupported", message, f"Leave out {flag}.")
    # More than two extra bits keep nothing more of what was rounded already.
    return [bits for bits in offered if int(bits[0]) <= stored.bits + 2] or offered
