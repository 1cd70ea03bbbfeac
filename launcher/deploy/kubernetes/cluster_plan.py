"""Plans for a pod: one model may take several nodes, and not every engine can share the pod."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from launcher.config import Settings
from launcher.deploy.kubernetes.resources import (
    engine_memory,
    room_for_models,
    schedulable_memory,
    sidecar_of,
)
from launcher.deploy.kubernetes.storage import CACHE_FOLDER
from launcher.errors import StokerError, usage_error
from launcher.planning.fit.precision import Compromise
from launcher.planning.fit.shares import HOST, limited
from launcher.planning.plan import Facts, Plan
from launcher.planning.planner import make_plan
from launcher.planning.together import JointPlan, plan_together

MOST_NODES = 16


def check_settings(settings: Settings) -> None:
    """Refuse the settings that a pod cannot follow."""
    if not settings.profile:
        fix = "Give --profile: one from `serve profiles`, or from `serve doctor --save-profile` on a node."
        raise usage_error("Manifests are made for a kind of node, and none is named.", fix)
    for name in ("on_demand", "allow_pull", "allow_delete"):
        if getattr(settings, name):
            message = "A pod serves the models of its manifest, and loads no others."
            raise usage_error(message, f"Remove {name} from the settings.")
    if settings.state_folder and CACHE_FOLDER not in map(str, settings.state_folder.parents):
        message = f"--state-folder is {settings.state_folder}, and a pod keeps files only in {CACHE_FOLDER}."
        raise usage_error(message, f"Give --state-folder {CACHE_FOLDER}/conversations.")


def plan_for_cluster(every: Sequence[Facts], settings: Settings) -> JointPlan:
    """Plan the pod's models. A sidecar engine is passed over if the launcher must start and stop it."""
    machine = replace(every[0].machine, in_cluster=True)
    every = [replace(facts, machine=machine) for facts in every]
    if machine.os != "linux":
        message = f"The profile {machine.name} is not a Linux machine."
        raise usage_error(message, "`serve profiles` lists others.")
    is_one = len(every) == 1
    joint = _schedulable_plan(every, settings)
    apart = list(filter(sidecar_of, joint.plans))
    if not apart or (is_one and not every[0].settings.idle_unload):
        return joint
    if named := next((plan for plan in apart if plan.job.settings.backend), None):
        cannot = "be unloaded" if is_one else "share a pod with other models"
        fix = "Leave out --idle-unload" if is_one else f"Deploy {named.name} alone"
        message = f"{named.backend_name} runs in a container of its own, so it cannot {cannot}."
        raise usage_error(message, f"{fix}, or choose another --backend.")
    others = tuple(backend for backend in every[0].backends if backend.name != apart[0].backend_name)
    return plan_for_cluster([replace(facts, backends=others) for facts in every], settings)


def _schedulable_plan(every: Sequence[Facts], settings: Settings) -> JointPlan:
    """A node gives its pods less memory than a machine has free, so a plan that needs more is made again."""
    joint = _joint_plan(every, settings)
    node = every[0].machine
    if engine_memory(joint) <= schedulable_memory(node):
        return joint
    smaller = limited(node, {HOST: room_for_models(joint)})
    with suppress(StokerError):  # Otherwise the first plan stays, with a warning.
        joint = _joint_plan([replace(facts, machine=smaller) for facts in every], settings)
    return joint


def _joint_plan(every: Sequence[Facts], settings: Settings) -> JointPlan:
    if len(every) == 1:
        return JointPlan(every[0].machine, (_spread(every[0]),))
    return plan_together(every, settings)


def _spread(facts: Facts) -> Plan:
    """Plan one model, on several nodes if on one it would not fit, or would lose precision."""
    try:
        single = make_plan(facts)
    except StokerError as refusal:
        if refusal.cause == "out-of-memory" and (spread := _on_several_nodes(facts)):
            return spread
        raise
    if single.job.preference == "quality" and _loses_precision(single, facts):
        return _on_several_nodes(facts) or single
    return single


def _on_several_nodes(facts: Facts) -> Plan | None:
    if facts.settings.nodes > 1:  # The user has chosen.
        return None
    for nodes in range(2, MOST_NODES + 1):
        with suppress(StokerError):
            plan = make_plan(facts.with_flags(nodes=nodes))
            if not _loses_precision(plan, facts):
                return plan
    return None


def _loses_precision(plan: Plan, facts: Facts) -> bool:
    is_replaced = plan.model.origin.location != facts.models[0].origin.location
    return is_replaced or plan.compromise >= Compromise.EIGHT_BIT_CACHE
