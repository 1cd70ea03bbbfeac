"""Which checkpoints upstream's converter can read, and what it keeps of them."""

from collections.abc import Sequence

from launcher.backend import Job, Model, StokerError, require

from ... import common
from . import packing

ALWAYS_TIED = ("gemma", "gemma2")  # The converter drops their output layer.


def has_projector(model: Model) -> bool:
    """Whether llama.cpp will have the part of the model that reads images."""
    if model.weights.format == "gguf":
        return model.weights.projector is not None
    return model.vision and model.architecture in common.architectures("llamacpp-projectors")


def require_convertible(job: Job) -> None:
    model = job.model
    if unreadable := packing.unreadable_part(model):
        message = f"llamacpp does not support {unreadable}."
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


def requantizations(job: Job, offered: Sequence[str]) -> Sequence[str]:
    """The precisions for a quantised safetensors checkpoint, which must be quantised again. Best first."""
    stored = job.model.weights.quantization
    asked = job.settings.quantize
    if stored is None or job.model.weights.format == "gguf" or packing.kept_format(job.model):
        return ()
    if asked and asked in offered:
        return [asked]
    if asked or job.settings.strict:
        flag = f"--quantize {asked}" if asked else "--strict"
        message = f"llamacpp must requantise a {stored.label} checkpoint, and {flag} forbids that."
        raise StokerError("quantization-unsupported", message, f"Leave out {flag}.")
    # More than two extra bits keep nothing more of what was rounded already.
    return [bits for bits in offered if int(bits[0]) <= stored.bits + 2] or offered
