"""Which dtypes a job may run in, best first."""

from launcher.backend import Job, Support
from launcher.config import Dtype
from launcher.errors import StokerError
from launcher.planning.plan import Constraints

PREFERENCE: dict[str, tuple[Dtype, ...]] = {
    "bfloat16": ("bfloat16", "float16", "float32"),
    "float16": ("float16", "bfloat16", "float32"),
    "float32": ("float32", "bfloat16", "float16"),
}
MOST_PARAMETERS_TO_WIDEN = 10**9  # Beyond this, float32 would take more memory than its speed is worth.


class UnusableDtype(StokerError):
    """The dtype that --dtype names cannot be used."""


def choose_dtypes(job: Job, support: Support, constraints: Constraints) -> tuple[tuple[Dtype, ...], str]:
    """The dtype to use, then a smaller one in case that does not fit; and why it is not the stored one."""
    if job.model.weights.format == "gguf":
        return (_of_gguf(job),), ""
    preferred, why_faster = _for_batches(job) or (PREFERENCE[job.model.weights.dtype], "")
    objections = {dtype: _objection(dtype, job, support, constraints) for dtype in preferred}
    usable = [dtype for dtype in preferred if not objections[dtype]]
    asked = job.settings.dtype
    if asked:
        objection = objections[asked]
        if objection and not job.settings.force:
            fix = f"Use --dtype {usable[0]}." if usable else "Choose another engine with --backend."
            raise UnusableDtype(objection[0], f"--dtype {asked} cannot be used: {objection[1]}.", fix)
        return (asked,), "--dtype asks for it"
    passed_over = preferred[: preferred.index(usable[0])] if usable else preferred
    reasons = [objection[1] for dtype in passed_over if (objection := objections[dtype])]
    if not usable:
        message = f"{job.engine} has no usable dtype: {'; '.join(reasons)}."
        raise StokerError("dtype-unsupported", message, "Choose another engine.")
    return tuple(usable[:2] if usable[0] == "float32" else usable[:1]), ", and ".join(reasons) or why_faster


def _for_batches(job: Job) -> tuple[tuple[Dtype, ...], str] | None:
    """Faster dtypes to embed or rerank, with the reason. Those tasks are compute-bound."""
    model = job.model
    device = job.device
    if not model.pooling or model.weights.quantization:
        return None
    stored = model.weights.dtype
    if device.kind == "cpu":
        if stored == "float32" or model.weights.parameters > MOST_PARAMETERS_TO_WIDEN:
            return None
        return ("float32", *PREFERENCE[stored][:2]), "most CPUs compute a batch fastest in float32"
    has_fast_float16 = device.kind != "cuda" or device.capability >= (7, 0)
    if stored != "float32" or job.settings.strict or not has_fast_float16:
        return None
    # Not bfloat16 in its place: with three bits fewer, the vectors would differ.
    return ("float16", "float32", "bfloat16"), f"the {device.name} computes a batch much faster in float16"


def _of_gguf(job: Job) -> Dtype:
    """A GGUF file's own dtype. If the device lacks it, the engine converts as it computes."""
    stored = PREFERENCE[job.model.weights.dtype][0]
    if job.settings.dtype not in (None, stored):
        message = f"{job.engine} does not support --dtype {job.settings.dtype} for a {stored} GGUF file."
        raise UnusableDtype("dtype-unsupported", message, "Leave out --dtype.")
    return stored


def _objection(dtype: Dtype, job: Job, support: Support, constraints: Constraints) -> tuple[str, str] | None:
    if dtype == "bfloat16" and (lacking := [d for d in job.devices if not job.machine.has_bfloat16(d)]):
        return "dtype-unsupported", f"the {lacking[0].name} has no bfloat16"
    if dtype not in support.dtypes:
        return "dtype-unsupported", f"{job.engine} does not support {dtype} for this model"
    if dtype == "float16" and job.model.overflows_float16:
        return "dtype-overflow", f"{job.model.model_type} models overflow in float16"
    if dtype == "float16" and constraints.exceeds_float16:
        return "dtype-overflow", f"{constraints.exceeds_float16} holds values beyond float16's range"
    if why := constraints.failed_dtypes.get((job.engine, dtype)):
        return "dtype-unsupported", why
    return None
