"""What the operator must know and do, besides applying the manifests."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence

from launcher.backend import PythonNeeds
from launcher.deploy.kubernetes.autoscaler import load_seconds
from launcher.deploy.kubernetes.placement import labels_of
from launcher.deploy.kubernetes.pod import API_KEY, sidecar_of, store_tokens
from launcher.deploy.kubernetes.target import Target
from launcher.planning.plan import Plan
from launcher.stores.table import DEFAULT_STORE
from launcher.units import size

LOOPBACK = re.compile(r"(^|[/@])(localhost|127(\.\d+){3}|\[::1\])([:/]|$)")


def caveats(target: Target) -> Iterator[str]:
    yield from _about_the_files(target)
    plan, device = target.plan, target.plan.setup.device
    if sidecar_of(plan):
        yield f"{plan.backend_name}'s image runs only as root, so the namespace needs the `baseline` level."
    if device.kind != "cpu" and not target.options.node_selector and not labels_of(device):
        yield f"No label is known for the {device.name}: keep the pod on such nodes with --node-selector."
    if device.kind == "npu":
        yield "The nodes need Ascend Docker Runtime: mounting the driver here would break `restricted`."
    if target.spans_nodes:
        yield "This needs the LeaderWorkerSet controller. Its pods trust the network: add a NetworkPolicy."
    if target.options.max_replicas:
        scraped = "" if target.options.monitoring else ", which must scrape the Service as --monitoring would"
        yield f"This needs KEDA, and the Prometheus at {target.options.prometheus}{scraped}."
        yield f"The autoscaler's windows allow a new pod {load_seconds(target)} s to load."
    if target.options.monitoring:
        yield "This needs the Prometheus operator. Its chart selects only objects with its `release` label."
    if (target.options.max_replicas or target.options.monitoring) and not target.options.namespace:
        yield f"The queries count a Service called {target.service_name} in any namespace: give --namespace."


def _about_the_files(target: Target) -> Iterator[str]:
    for folder in () if target.options.model_claim else target.local_folders:
        yield f"The pod must find the model at {folder}: put it in the image, or use --model-claim."
    for draft in (plan.draft.model.origin for plan in target.plans if plan.draft):
        if not draft.snapshot:
            yield f"The pod must find the draft at {draft.folder}: put it in the image, or give a Hub id."
    for variable, value in target.store_variables.items():
        if LOOPBACK.search(value):
            yield f"{variable} names this machine's loopback address, which a pod cannot reach."
    held = _held_in_this_shell(target)
    for store in target.stores:
        keys = [token.key for token in store.tokens]
        if store is not DEFAULT_STORE and not target.options.service_account and held.keys().isdisjoint(keys):
            yield f"For a private model in {store.title}, the Secret needs some of: {', '.join(keys)}."
    if target.download_bytes and not target.options.cache_claim:
        yield f"Each new pod downloads {size(target.download_bytes)} again. --cache-claim keeps it."
    if target.most_replicas * target.plan.setup.nodes > 1:
        if target.options.cache_claim:
            yield f"The claim {target.options.cache_claim} must be ReadWriteMany, with file locks."
        if target.options.model_claim and target.options.model_claim != target.options.cache_claim:
            yield f"The claim {target.options.model_claim} must be ReadOnlyMany."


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
    printers = {key: f'printf %s "${variable}"' for key, variable in _held_in_this_shell(target).items()}
    if not settings.no_auth:
        (token,) = DEFAULT_STORE.tokens
        printers = {
            API_KEY: "openssl rand -hex 24",
            token.key: f'printf %s "${token.variables[0]}"',
        } | printers
    if printers:
        namespace = ["-n", target.options.namespace] if target.options.namespace else []
        kubectl = shlex.join(["kubectl", *namespace, "create", "secret", "generic", target.secret_name])
        yield kubectl + "".join(f" --from-file={key}=<({printer})" for key, printer in printers.items())


def _held_in_this_shell(target: Target) -> dict[str, str]:
    """The variable that holds each of the pod's credentials here, by its key in the Secret."""
    holders = {
        token.key: next(filter(os.environ.get, token.variables), None) for token in store_tokens(target)
    }
    return {key: variable for key, variable in holders.items() if variable}
