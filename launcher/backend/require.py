"""Checks for `Backend.support`. Each refuses the job with a cause and a fix; --force overrides most."""

from collections.abc import Collection

from launcher.backend.job import Job
from launcher.errors import StokerError
from launcher.units import Version, dotted


def weight_format(job: Job, formats: Collection[str]) -> None:
    """The weights must be in one of these formats. Planning calls this with `Backend.formats`."""
    readable_as = job.model.weights.readable_as
    if not set(readable_as) & set(formats):
        stored = readable_as[0]
        title = {"gguf": "GGUF files", "mistral": "this model in Mistral's own layout"}.get(stored)
        message = f"{job.engine} does not support {title or f'{stored} files'}."
        raise StokerError("format-unsupported", message, f"{job.suggest_engine(stored)}.")


def not_gguf(job: Job) -> None:
    """The weights must be safetensors or pickles."""
    weight_format(job, ["safetensors"])


def architecture(job: Job, name: str, is_supported: bool) -> None:
    """Refuse the architecture `name`, unless it `is_supported`."""
    if not is_supported:
        job.predict_failure("architecture-unsupported", f"{job.engine} does not support {name}.")


def quantization(job: Job, is_supported: bool) -> None:
    """Refuse a quantised checkpoint, unless it `is_supported` or is one that Stoker can dequantise."""
    stored = job.model.weights.quantization
    if stored and not stored.legacy and not is_supported:
        weights = f"{stored.bits}-bit {stored.method} weights on the {job.device.name}"
        job.predict_failure("quantization-unsupported", f"{job.engine} does not support {weights}.")


def capability(job: Job, oldest: Version) -> None:
    """An NVIDIA card must have at least this compute capability."""
    if job.device.kind == "cuda" and job.device.capability < oldest:
        present = f"the {job.device.name} has {dotted(job.device.capability)}"
        message = f"{job.engine} needs compute capability {dotted(oldest)}, and {present}."
        job.predict_failure("device-unsupported", message)


def compiler(job: Job) -> None:
    """A C++ compiler and Python's headers, which Triton and torch's JIT need at the first start."""
    if not job.machine.compiler or not job.machine.python_headers:
        lacking = "Python's headers" if job.machine.compiler else "a C++ compiler"
        message = f"{job.engine} needs {lacking} to build its kernels."
        job.predict_failure("jit-build-failed", message, "Run `sudo apt install g++ python3-dev`.")


def python(job: Job, oldest: Version, newest: Version) -> None:
    """Stoker's Python, with which the engine is installed, must be in this range."""
    if not oldest <= job.machine.python <= newest and not job.settings.engine_python:
        wanted = f"Python {dotted(oldest)} to {dotted(newest)}"
        message = f"{job.engine} needs {wanted}, and this is {dotted(job.machine.python)}."
        fix = "Run Stoker with such a Python, or give --engine-python."
        raise StokerError("dependency-conflict", message, fix)
