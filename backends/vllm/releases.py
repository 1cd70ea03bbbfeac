"""The two releases that Stoker installs, and the choice between them."""

from dataclasses import dataclass

from launcher.backend import (
    GIB,
    Job,
    PythonNeeds,
    StokerError,
    Version,
    cache_scheme,
    dotted,
    parse_version,
    require,
)

from .. import common
from ..kernel_tables import KernelTable, kernel_table
from . import drafters, pooler_config, quantization
from .attention import Attention, demands, has_own_kernels, listed_as


@dataclass(frozen=True)
class Release:
    extra: str
    extra_for_old_code: str  # with transformers 4, where the release allows that
    architectures: str
    accepts: str  # the versions in a user's own environment that are treated like this one
    python: tuple[Version, Version]
    toolchain: Version  # the CUDA that compiled its wheel
    block_tokens: int  # the default for --block-size
    fp8: str  # the value of --quantization for FP8 weights
    overrides_cache: bool  # --kv-cache-dtype can undo a checkpoint's wish for an FP8 cache
    oldest_toolkit: Version  # for the kernels that it compiles on first use

    @property
    def kernels(self) -> KernelTable:
        return kernel_table(self.architectures)

    @property
    def version(self) -> Version:
        return parse_version(self.architectures.removeprefix("vllm-"))

    def attention(self, job: Job, dtype: str, cache_bits: int) -> Attention:
        has_flash_2 = not self.is_ahead_of_driver(job)
        return Attention(job, self.kernels, has_flash_2, self is NEWEST, dtype, cache_bits)

    def needs_8bit_cache(self, job: Job) -> bool:
        asked = cache_scheme(job.model.weights.quantization) or ""
        return asked.startswith("fp8") and not self.overrides_cache

    def is_ahead_of_driver(self, job: Job) -> bool:
        """Whether the driver is too old for the PTX that FlashAttention 2 and Marlin use after Ada."""
        return job.device.capability >= (9, 0) and job.machine.driver_cuda < self.toolchain


NEWEST = Release(
    extra="vllm",
    extra_for_old_code="vllm",
    architectures="vllm-0.35",
    accepts=">=0.24",
    python=((3, 11), (3, 14)),
    toolchain=(13, 2),
    block_tokens=64,
    fp8="fp8_per_tensor",
    overrides_cache=True,
    oldest_toolkit=(12, 9),
)
FOR_CUDA_12 = Release(
    extra="vllm-cu12",
    extra_for_old_code="vllm-cu12-transformers4",
    architectures="vllm-0.19",
    accepts=">=0.11,<0.24",
    python=((3, 10), (3, 13)),
    toolchain=(12, 9),
    block_tokens=16,
    fp8="fp8",
    overrides_cache=False,
    oldest_toolkit=(12, 8),
)


def choose(job: Job) -> tuple[Release, PythonNeeds]:
    """An installed release that supports the job; otherwise the newest one that does."""
    releases = [NEWEST, FOR_CUDA_12]
    if named := job.named_environment:
        is_new = parse_version(named.packages.get("vllm", "")) >= (0, 24)
        releases = [NEWEST if is_new else FOR_CUDA_12]
    usable = []
    refusals = []
    for release in releases:
        try:
            usable.append((release, _needs(job, release)))
        except StokerError as refusal:
            refusals.append(refusal)
    if not usable:
        # What stops the release that knows the model says more than that the other does not know it.
        telling = [refusal for refusal in refusals if refusal.cause != "architecture-unsupported"]
        raise (telling or refusals)[-1]
    return next(((release, needs) for release, needs in usable if needs.pick(job)), usable[0])


def _needs(job: Job, release: Release) -> PythonNeeds:
    model = job.model
    device = job.device
    stored = model.weights.quantization
    if model.pooling:
        pooler_config.require_exact(job, release.architectures, finds_dense=release is NEWEST)
    else:
        is_known = model.architecture in common.architectures(release.architectures)
        require.architecture(job, model.architecture, is_known)
    release.kernels.require_architecture(job, model.architecture, like=listed_as(model, release.kernels))
    drafters.require_known(job, release.architectures)
    quantization.require_kernels(job, release.kernels)
    if device.kind == "cuda":
        _require_attention(job, release)
    if release is FOR_CUDA_12 and not device.selector.isdigit():
        message = (
            f"vllm for CUDA 12 does not support a device that has only a UUID, such as {device.selector}."
        )
        job.predict_failure("device-unsupported", message)
    if not job.named_environment:  # A user's own build may come from any toolchain.
        _require_driver(job, release)
    require.python(job, *release.python)
    extra = release.extra_for_old_code if common.has_old_code(model) else release.extra
    plugins = ("bitsandbytes",) if stored and stored.method == "bitsandbytes" and not stored.legacy else ()
    accepts = (f"vllm{release.accepts}", *plugins)
    return PythonNeeds.from_extras(job, (extra, *plugins), accepts, extra_bytes=4 * GIB)


def _require_attention(job: Job, release: Release) -> None:
    """Refuse a model for which no attention kernel works here, with the cache that it would get."""
    model = job.model
    is_8bit = release.needs_8bit_cache(job)
    if is_8bit:
        common.require_8bit_cache_allowed(job)
    row = release.kernels.architectures.get(listed_as(model, release.kernels), {})
    if release.kernels.card(job.device.capability) in row.get("with_toolkit", ()):
        _require_toolkit(job, release, model.architecture)
    if has_own_kernels(model, release.kernels):
        return
    attention = release.attention(job, "float16", 8 if is_8bit else 16)
    needed = [f"heads of {common.widest_head(model)} values", *(d for d in demands(model) if d != "plain")]
    if is_8bit:
        needed.append("the FP8 cache that the checkpoint asks for")
    if not attention.offered:
        message = f"vllm has no attention kernel on the {job.device.name} for {', '.join(needed)}."
        job.predict_failure("device-unsupported", message, "Use a GGUF file of this model.")
    elif not attention.ready:
        _require_toolkit(job, release, ", ".join(needed))


def _require_toolkit(job: Job, release: Release, what: str) -> None:
    toolkit = job.machine.cuda_toolkit
    if (toolkit or ()) < release.oldest_toolkit:
        present = f"this one is {dotted(toolkit)}" if toolkit else "there is none"
        message = f"vllm compiles its kernels for {what} with a CUDA toolkit, and {present}."
        fix = f"Install CUDA toolkit {dotted(release.oldest_toolkit)} or newer, and set CUDA_HOME."
        job.predict_failure("toolkit-mismatch", message, fix)


def _require_driver(job: Job, release: Release) -> None:
    """Refuse a driver that is too old for kernels which no flag can replace."""
    major = job.device.capability[:1]
    is_latent = job.model.shape.has_latent_attention
    needed: Version = ()
    if release is FOR_CUDA_12 and major == (10,) and is_latent:
        needed = (13, 0)  # It would compile FlashInfer's prefill, and the newest release would not.
    elif release.is_ahead_of_driver(job) and (_needs_marlin(job, release) or (is_latent and major > (10,))):
        needed = release.toolchain
    if needed > job.machine.driver_cuda:
        message = (
            f"vllm needs a driver for CUDA {dotted(needed)} to run this model on the {job.device.name}, "
            f"and this one stops at {dotted(job.machine.driver_cuda)}."
        )
        job.predict_failure("driver-too-old", message, job.machine.driver_update)


def _needs_marlin(job: Job, release: Release) -> bool:
    return any(kernel.name == "Marlin" for kernel in quantization.layers(job, release.kernels).kernels)
