"""The private folder, port and variables of one start of an engine."""

import os
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from launcher.backend import Environment, Site
from launcher.files import slug
from launcher.hardware.toolkit import build_variables
from launcher.models.answer_rules import AnswerRules, read_answer_rules
from launcher.planning.plan import Plan
from launcher.process.kept import child_environment
from launcher.stores.table import access_tokens
from launcher.units import dotted
from launcher.workspace import Workspace, exclusive_use, in_use

VISIBLE_DEVICES = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "rocm": "HIP_VISIBLE_DEVICES",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
}
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "RAY_USAGE_STATS_ENABLED": "0"}
CACHES = {"HF_MODULES_CACHE": "modules", "TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor"}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def open_site(
    plan: Plan, environment: Environment, workspace: Workspace, key_names: tuple[str, ...]
) -> Iterator[Site]:
    runs = workspace.folder("run")
    for old in runs.glob("engine-*"):
        with suppress(OSError), exclusive_use(old) as abandoned:
            if abandoned and any(old.iterdir()):
                shutil.rmtree(old)
    scratch = runs / f"engine-{secrets.token_hex(6)}"
    scratch.mkdir(mode=0o700)
    try:
        with in_use(scratch):
            key = secrets.token_hex(24)
            yield Site(
                environment,
                plan.model_folder,
                plan.name,
                free_port(),
                key,
                scratch,
                rules=_rules(plan),
                key_names=key_names,
            )
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _rules(plan: Plan) -> AnswerRules:
    rules = read_answer_rules(plan.model, plan.model_folder)
    if plan.backend.overrides(plan.job).has_own_template:
        return replace(rules, template=None)
    return rules


def build_folder(plan: Plan, environment: Environment) -> Path:
    """For JIT builds. torch's own folder ignores its version, so two torches misread each other's locks."""
    packages = environment.packages
    engine = next(
        (version for name, version in sorted(packages.items()) if name.endswith(plan.backend_name)), ""
    )
    targets = sorted(
        {dotted(device.capability) or device.gfx or device.kind for device in plan.setup.devices}
    )
    parts = [plan.backend_name + engine, f"py{packages.get('python')}", f"torch{packages.get('torch')}"]
    parts += [f"cu{dotted(environment.cuda)}"] if environment.cuda else []
    return plan.job.settings.home / "builds" / "-".join(map(slug, [*parts, *targets]))


def engine_variables(plan: Plan, site: Site, builds: Path) -> dict[str, str]:
    machine, setup, home = plan.job.machine, plan.setup, plan.job.settings.home
    env = {name: str(home / "caches" / folder) for name, folder in CACHES.items()}
    env["OMP_NUM_THREADS"] = str(max(1, machine.cores // len(setup.devices)))
    env["TOKENIZERS_PARALLELISM"] = "false"
    env["USE_HUB_KERNELS"] = "0"  # On a GPU, transformers would fetch code from the Hub, and fail without it.
    env |= child_environment() | NO_TELEMETRY | build_variables(machine, setup.devices)
    env |= {"TORCH_EXTENSIONS_DIR": str(builds), "PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if "python" in site.environment.packages:  # For its ninja, and the scripts that an engine calls by name.
        env["PATH"] = os.pathsep.join([str(site.environment.executable.parent), env.get("PATH", os.defpath)])
    if site.environment.folder:  # Our own environments hold exactly what was tested.
        env = {name: value for name, value in env.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    if not plan.job.settings.trust_remote_code or plan.job.settings.offline:
        # Everything is on disk by now. Only a model's own code may need more.
        secrets_of_stores = {name for token in access_tokens() for name in token.variables}
        env = {name: value for name, value in env.items() if name not in secrets_of_stores}
        env["HF_HUB_OFFLINE"] = "1"
    if variable := VISIBLE_DEVICES.get(setup.device.kind):
        selectors = [device.selector for device in setup.devices]
        env[variable] = ",".join(sorted(selectors, key=int) if setup.device.kind == "npu" else selectors)
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as in nvidia-smi; CUDA's default puts the fastest first
    elif setup.device.kind == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ""
    return env
