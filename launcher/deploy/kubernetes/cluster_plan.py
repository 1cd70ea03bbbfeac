"""Plans for a pod: one model may take several nodes, and not every engine can share the pod."""

from collections.abc import Sequence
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
    """An engine in a container of its own is passed over where the launcher must start and stop it."""
    if (machine := every[0].machine).os != "linux":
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
        message = f"{named.backend} runs in a container of its own, so it cannot {cannot}."
        raise usage_error(message, f"{fix}, or choose another --backend.")
    others = tuple(backend for backend in every[0].backends if backend.name != apart[0].backend)
    return plan_for_cluster([replace(facts, backends=others) for facts in every], settings)


def _spread(facts: Facts) -> Plan:
    """A cluster has more nodes, and using them is better than giving up precision."""
    try:
        single: Plan | StokerError = make_plan(facts)
    except StokerError as refusal:
        single = refusal

    def loses_precision(plan: Plan) -> bool:
        is_replaced = plan.model.origin.location != facts.models[0].origin.location
        return is_replaced or plan.compromise >= Compromise.EIGHT_BIT_CACHE

    is_too_small = (
        single.cause == "out-of-memory" if isinstance(single, StokerError) else loses_precision(single)
    )
    for nodes in range(2, MOST_NODES + 1) if is_too_small and facts.settings.nodes == 1 else ():
        try:
            spread = make_plan(facts.with_flags(nodes=nodes))
        except StokerError:
            continue
        if not loses_precision(spread):
            return spread
    if isinstance(single, StokerError):
        raise single
    return single
