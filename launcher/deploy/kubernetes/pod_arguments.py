"""The command lines and files of a pod: the plans, pinned, so that the pod cannot decide otherwise."""

from collections.abc import Iterable
from typing import Any

import tomli_w

from launcher.config import FORMAT, ModelSettings, Settings, Tag, tagged
from launcher.config.kubernetes import SERVING_IN_A_POD
from launcher.deploy.kubernetes.model_places import location_in_the_pod, model_reference, revision_in_the_pod
from launcher.deploy.kubernetes.rollout import drain_seconds
from launcher.deploy.kubernetes.target import Target
from launcher.files import digest
from launcher.flags import options
from launcher.hardware.profiles import built_in, to_toml
from launcher.planning.fit.precision import Compromise
from launcher.planning.fit.shares import pool_of
from launcher.planning.plan import Plan

PORT = 8000
FOLDER = "/etc/stoker"
KEY_FOLDER = "/etc/stoker-key"
API_KEY = "api-key"  # its key in the Secret
KEY_FILE = f"{KEY_FOLDER}/{API_KEY}"
PROFILE, SETTINGS = "profile.toml", "settings.toml"
OF_THE_SERVER = (*tagged(Tag.DEFAULTS, Tag.DEADLINE), *SERVING_IN_A_POD)
OF_A_MODEL = [name for name in OF_THE_SERVER if name in ModelSettings.model_fields]


def files(target: Target) -> dict[str, str]:
    """What the pod finds in FOLDER, by name."""
    templates = (plan.model.given_template for plan in target.plans)
    found = {_template_file(template.jinja): template.jinja for template in templates if template}
    if _has_own_profile(target):
        found[PROFILE] = to_toml(target.joint.machine)
    if len(target.plans) > 1:
        tables = [_table(plan, target) for plan in target.plans]
        found[SETTINGS] = tomli_w.dumps({"format": FORMAT, "models": tables})
    return found


def prepare_arguments(target: Target, out: str | None) -> list[str]:
    """The init container's arguments. It plans for the profile, because it may see no GPU."""
    profile = f"{FOLDER}/{PROFILE}" if _has_own_profile(target) else target.settings.profile
    # Another replica may hold the lock for as long as the download takes.
    lock_timeout = max(target.settings.lock_timeout, 86400)
    return _command("prepare", target, options(profile=profile, out=out, lock_timeout=lock_timeout))


def serve_arguments(target: Target) -> list[str]:
    # The init container has fetched everything. Only a model's own code may want more.
    return _command("run", target, _serving(target, offline=not any(p.needs_code for p in target.plans)))


def attach_arguments(target: Target, port: int) -> list[str]:
    plan = target.plan
    flags = options(
        backend=plan.backend_name,
        name=plan.name,
        concurrency=plan.setup.concurrency,
        context=plan.setup.context,
        cache_tokens=plan.setup.cache_tokens,
        log_format="json",
    )
    return [
        "run",
        model_reference(plan, target),
        *flags,
        *_serving(target, attach=f"http://127.0.0.1:{port}"),
    ]


def _has_own_profile(target: Target) -> bool:
    return (target.settings.profile or "").partition(":")[0].lower() not in built_in()


def _template_file(jinja: str) -> str:
    return f"template-{digest(jinja)}.jinja"


def _command(verb: str, target: Target, flags: Iterable[str]) -> list[str]:
    flags = (*options(no_install=True, log_format="json"), *flags)
    if len(target.plans) > 1:
        return [verb, *options(config=f"{FOLDER}/{SETTINGS}"), *flags]
    plan, engine_args = target.plan, target.plan.job.settings.engine_args
    pinned = options(**_pinned(plan, target))
    return [
        verb,
        model_reference(plan, target),
        *pinned,
        *flags,
        *(("--", *engine_args) if engine_args else ()),
    ]


def _table(plan: Plan, target: Target) -> dict[str, Any]:
    own = _changed(plan.job.settings, (*OF_A_MODEL, "engine_args"))
    table = {"model": model_reference(plan, target), **_pinned(plan, target), **own}
    return {key: value for key, value in table.items() if value is not None and value is not False}


def _pinned(plan: Plan, target: Target) -> dict[str, Any]:
    setup, settings, template = plan.setup, plan.job.settings, plan.model.given_template
    used = set(map(pool_of, setup.devices))
    base = plan.model.adapter and plan.model.adapter.base
    return {
        "revision": revision_in_the_pod(plan.model.origin, target),
        "task": settings.task,
        "base": base and location_in_the_pod(base, target),
        "base_revision": base and revision_in_the_pod(base, target),
        "chat_template": template and f"{FOLDER}/{_template_file(template.jinja)}",
        "draft": plan.draft and model_reference(plan.draft, target),
        "draft_revision": plan.draft and revision_in_the_pod(plan.draft.model.origin, target),
        "no_speculation": settings.no_speculation,
        "prefer": plan.job.preference,
        "backend": plan.backend_name,
        "dtype": setup.dtype,
        "context": setup.context,
        "quantize": settings.gguf_type or setup.quantize or "none",
        "cache_bits": setup.cache_bits if plan.support.quantizes_cache else None,
        "concurrency": setup.concurrency,
        "cache_tokens": setup.cache_tokens if plan.support.sizes_cache else None,
        "devices": tuple(n for n, pool in enumerate(target.accelerators) if pool in used) or None,
        "max_memory": settings.max_memory and str(settings.max_memory),
        "nodes": setup.nodes if setup.nodes > 1 else None,
        "name": plan.name,
        "trust_remote_code": settings.trust_remote_code,
        "force": settings.force,
        "strict": plan.compromise < Compromise.EXPERTS_ON_THE_CPU,
    }


def _serving(target: Target, **more: object) -> tuple[str, ...]:
    """The server's flags. With several models, their settings stay in their tables: a flag would win."""
    if len(target.plans) == 1:
        changed = _changed(target.plan.job.settings, OF_THE_SERVER)
    else:
        changed = _changed(target.settings, [key for key in OF_THE_SERVER if key not in OF_A_MODEL])
    changed["drain_timeout"] = drain_seconds(target)
    key_file = None if target.settings.no_auth else KEY_FILE
    return options(host="0.0.0.0", port=PORT, api_key_file=key_file, **changed, **more)


def _changed(settings: Settings, keys: Iterable[str]) -> dict[str, Any]:
    values = {key: getattr(settings, key) for key in keys}
    return {key: value for key, value in values.items() if value != Settings.model_fields[key].default}
