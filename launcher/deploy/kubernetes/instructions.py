"""The commands that go with the manifests: before they are applied, to apply them, and afterwards."""

import os
import shlex
from collections.abc import Iterator, Sequence

from launcher.backend import PythonNeeds
from launcher.deploy.kubernetes.name_guard import is_guarded
from launcher.deploy.kubernetes.pod_arguments import API_KEY
from launcher.deploy.kubernetes.resources import sidecar_of
from launcher.deploy.kubernetes.rollout import SCHEDULING_SECONDS, grace_seconds, progress_deadline
from launcher.deploy.kubernetes.target import Json, Target
from launcher.deploy.kubernetes.variables import secret_tokens
from launcher.planning.plan import Plan
from launcher.stores.table import DEFAULT_STORE


def _build_arguments(target: Target) -> dict[str, str | None]:
    """The Dockerfile's build arguments, for one image that runs every model."""
    plans = target.plans
    kind = target.plan.setup.device.kind
    has_sidecar = sidecar_of(target.plan) is not None
    is_python = [isinstance(plan.support.needs, PythonNeeds) for plan in plans]
    unpickles = any(part.recipe.unpickle for plan in plans for part in plan.parts)
    engines, install_options = ("", "") if has_sidecar else _installs(plans)
    return {
        "BASE": "YOUR_ASCEND_IMAGE" if kind == "npu" else None,
        "ENGINES": engines,
        "PROFILE": None if has_sidecar or kind == "cpu" else target.settings.profile,
        "INSTALL_OPTIONS": install_options or None,
        "COMPILER": "yes" if kind in ("cuda", "rocm") and any(is_python) else None,
        "VULKAN": "yes" if kind in ("vulkan", "rocm") and not all(is_python) and not has_sidecar else None,
        "ROUTER": "yes" if target.options.router else None,
        "ADAPTERS": "yes" if any(plan.model.adapter for plan in plans) else None,
        "CONVERTER": "yes" if unpickles and (has_sidecar or kind == "npu") else None,
    }


def _installs(plans: Sequence[Plan]) -> tuple[str, str]:
    """The engines to install, and their shared options. If the options differ, each engine lists its own."""
    # An install with more options may hold the one with fewer, which then costs nothing.
    wanted = sorted({(p.backend_name, p.install_options) for p in plans}, key=lambda one: (-len(one[1]), one))
    if len({flags for _, flags in wanted}) == 1:
        return " ".join(engine for engine, _ in wanted), " ".join(wanted[0][1])
    return " ".join(",".join((engine, *flags)) for engine, flags in wanted), ""


def setup_commands(target: Target) -> Iterator[str]:
    build, settings = _build_arguments(target), target.settings
    given = [f"{key}={value}" for key, value in build.items() if value is not None]
    flags = [word for pair in given for word in ("--build-arg", pair)]
    yield shlex.join(["docker", "build", *flags, "-t", target.options.image, "."])
    yield shlex.join(["docker", "push", target.options.image])
    # As files, so that no secret is in the process list.
    printers = {key: f'printf %s "${variable}"' for key, variable in held_in_this_shell(target).items()}
    if not settings.no_auth:
        printers = {API_KEY: "openssl rand -hex 24"} | printers
        if not target.options.env_from:  # An empty token would hide one from there.
            (token,) = DEFAULT_STORE.tokens
            printers.setdefault(token.key, f'printf %s "${token.variables[0]}"')
    if printers:
        create = _kubectl(target, "create", "secret", "generic", target.secret_name)
        yield create + "".join(f" --from-file={key}=<({printer})" for key, printer in printers.items())


def apply_command(target: Target) -> str:
    """Applies the folder of --out. kubectl goes on after an object is refused, so a guard is tried first."""
    apply = shlex.join(["kubectl", "apply", "-k", str(target.options.out)])
    return f"{apply} --dry-run=server && {apply}" if is_guarded(target) else apply


def wait_commands(target: Target, objects: list[Json]) -> Iterator[str]:
    """Each succeeds once the new pods are ready. `Available` is already true while old pods serve."""
    for each in objects:
        name = f"{each['kind'].lower()}/{each['metadata']['name']}"
        if each["kind"] == "Deployment":
            yield _kubectl(target, "rollout", "status", name)
        elif each["kind"] == "StatefulSet":  # It has no deadline of its own.
            timeout = f"--timeout={SCHEDULING_SECONDS + 2 * grace_seconds(target)}s"
            yield _kubectl(target, "rollout", "status", name, timeout)
        elif each["kind"] == "LeaderWorkerSet":
            timeout = f"--timeout={progress_deadline(target) * max(1, target.options.replicas)}s"
            yield _kubectl(target, "wait", "--for=condition=Available", name, timeout)


def _kubectl(target: Target, *arguments: str) -> str:
    namespace = ["-n", target.options.namespace] if target.options.namespace else []
    return shlex.join(["kubectl", *namespace, *arguments])


def held_in_this_shell(target: Target) -> dict[str, str]:
    """The variable that holds each of the pod's credentials here, by its key in the Secret."""
    holders = {
        token.key: next(filter(os.environ.get, token.variables), None) for token in secret_tokens(target)
    }
    return {key: variable for key, variable in holders.items() if variable}
