"""The command lines of a pod: the plan, pinned, so that the pod cannot decide otherwise."""

from launcher.flags import options
from launcher.hardware.profiles import built_in
from launcher.planning.plan import Plan
from launcher.planning.precision import Compromise
from launcher.settings import DEADLINES, Settings

PORT = 8000
PROFILE_FILE = "/etc/stoker/profile.toml"
CARRIED_OVER = (*DEADLINES, "allow_origin", "allow_image_urls", "no_auth")


def has_own_profile(plan: Plan) -> bool:
    return (plan.job.settings.profile or "").partition(":")[0].lower() not in built_in()


def prepare_arguments(plan: Plan, out: str | None) -> list[str]:
    """The init container plans for the profile, because it may see no GPU."""
    settings = plan.job.settings
    profile = PROFILE_FILE if has_own_profile(plan) else settings.profile
    # Another replica may hold the lock for as long as the download takes.
    flags = options(profile=profile, out=out, lock_timeout=max(settings.lock_timeout, 86400))
    return ["prepare", *_pinned(plan), *flags, *_engine_arguments(plan)]


def serve_arguments(plan: Plan) -> list[str]:
    # The init container has fetched everything. Only a model's own code may want more.
    serving = _serving(plan, offline=not plan.needs_code)
    return ["run", *_pinned(plan), *serving, *_engine_arguments(plan)]


def attach_arguments(plan: Plan, port: int) -> list[str]:
    flags = options(
        backend=plan.backend,
        name=plan.name,
        concurrency=plan.setup.concurrency,
        context=plan.setup.context,
        log_format="json",
    )
    return ["run", model_reference(plan), *flags, *_serving(plan, attach=f"http://127.0.0.1:{port}")]


def model_reference(plan: Plan) -> str:
    origin, weights = plan.model.origin, plan.model.weights
    if weights.format != "gguf":
        return origin.repo or str(origin.folder)
    return f"{origin.repo}:{weights.files[0]}" if origin.repo else str(origin.folder / weights.files[0])


def _pinned(plan: Plan) -> list[str]:
    setup, settings, on_cpu = plan.setup, plan.job.settings, plan.setup.device.kind == "cpu"
    flags = options(
        revision=plan.model.origin.commit,
        draft=plan.draft and model_reference(plan.draft),
        draft_revision=plan.draft and plan.draft.model.origin.commit,
        no_speculation=settings.no_speculation,
        backend=plan.backend,
        dtype=setup.dtype,
        context=setup.context,
        quantize=setup.quantize or "none",
        cache_bits=setup.cache_bits if plan.support.quantizes_cache else None,
        concurrency=setup.concurrency,
        cache_tokens=setup.cache_tokens if plan.support.sizes_cache else None,
        devices=None if on_cpu else tuple(range(len(setup.devices))),
        nodes=setup.nodes if setup.nodes > 1 else None,
        name=plan.name,
        trust_remote_code=settings.trust_remote_code,
        force=settings.force,
        strict=plan.compromise < Compromise.EXPERTS_ON_THE_CPU,
        no_install=True,
        log_format="json",
    )
    return [model_reference(plan), *flags]


def _serving(plan: Plan, **more: object) -> tuple[str, ...]:
    values = {key: getattr(plan.job.settings, key) for key in CARRIED_OVER}
    changed = {key: value for key, value in values.items() if value != Settings.model_fields[key].default}
    return options(host="0.0.0.0", port=PORT, **changed, **more)


def _engine_arguments(plan: Plan) -> list[str]:
    return ["--", *plan.job.settings.engine_args] if plan.job.settings.engine_args else []
