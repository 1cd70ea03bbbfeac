"""A quantised safetensors checkpoint runs only as a GGUF file that is quantised again."""

from collections.abc import Sequence

from launcher.backend import Job, StokerError


def requantizations(job: Job, offered: Sequence[str]) -> Sequence[str]:
    """The precisions to try, best first. Empty if the model is not such a checkpoint."""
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
