"""Plans for a pod: one model may take several nodes, and not every engine can share the pod."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from launcher.config import Settings
from launcher.deploy.kubernetes.pod import sidecar_of
from launcher.errors import StokerError, usage_error
from launcher.planning.fit.precision import Compromise
from launcher.planning.plan import Facts, Plan
from launcher.planning.planner import make_plan
from launcher.planning.together import JointPlan, plan_together

MOST_NODES = 16


def plan_for_cluster(every: Sequence[Facts], settings: Settings) -> JointPlan:
    """Plan the pod's models. A sidecar engine is passed over if the launcher must start and stop it."""
    machine = replace(every[0].machine, in_cluster=True)
    every = [replace(facts, machine=machine) for facts in every]
    if machine.os != "linux":
        message = f"The profile {machine.name} is not a Linux machine."
        raise usage_error(message, "`serve profiles` lists others.")
    is_one = len(every) == 1
    joint = JointPlan(machine, (_spread(every[0]),)) if is_one else plan_together(every, settings)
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
