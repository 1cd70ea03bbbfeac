"""The two releases that Stoker installs, and the choice between them."""

from dataclasses import dataclass

from launcher.backend import GIB, Job, PythonNeeds, StokerError, Version, dotted, parse_version, require

from .. import common
from . import pooler_config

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
MACHETE_GROUPS = (-1, 64, 128)


@dataclass(frozen=True)
class Release:
    extra: str
    extra_for_old_code: str  # with transformers 4, where the release allows that
    architectures: str
    accepts: str  # the versions in a user's own environment that are treated like this one
    python: tuple[Version, Version]
    gptq_bits: tuple[int, ...]
    toolchain: Version  # the CUDA that compiled its wheel
    block_tokens: int  # the default for --block-size
    fp8: str  # the value of --quantization for FP8 weights

    def is_ahead_of_driver(self, job: Job) -> bool:
        """Whether the driver is too old for the PTX that FlashAttention 2 and Marlin use after Ada."""
        return job.device.capability >= (9, 0) and job.machine.driver_cuda < self.toolchain


NEWEST = Release(
    extra="vllm",
    extra_for_old_code="vllm",
    architectures="vllm-0.35",
    accepts=">=0.24",
    python=((3, 11), (3, 14)),
    gptq_bits=(4, 8),
    toolchain=(13, 2),
    block_tokens=64,
    fp8="fp8_per_tensor",
)
FOR_CUDA_12 = Release(
    extra="vllm-cu12",
    extra_for_old_code="vllm-cu12-transformers4",
    architectures="vllm-0.19",
    accepts=">=0.11,<0.24",
    python=((3, 10), (3, 13)),
    gptq_bits=(2, 3, 4, 8),
    toolchain=(12, 9),
    block_tokens=16,
    fp8="fp8",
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
    if not job.named_environment:  # A user's own build may come from any toolchain.
        _require_driver(job, release)
    require.python(job, *release.python)
    extra = release.extra_for_old_code if common.has_old_code(model) else release.extra
    return PythonNeeds.from_extras(job, (extra,), (f"vllm{release.accepts}",), extra_bytes=4 * GIB)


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
    stored = job.model.weights.quantization
    is_hopper = job.device.capability[0] == 9
    if stored is None or (is_hopper and release is NEWEST):  # There it prefers Humming's kernels.
        return False
    if stored.method == "mxfp4":
        return not is_hopper
    if stored.method in ("awq", "gptq") or stored.options.get("format") == "pack-quantized":
        suits_machete = stored.options.get("group_size", 128) in MACHETE_GROUPS
        return not (is_hopper and suits_machete and not job.model.shape.experts)
    is_nvfp4 = "fp4" in f"{stored.options.get('format')} {stored.options.get('quant_algo')}".lower()
    return is_nvfp4 and is_hopper
