"""Chooses the context and the engine of a new server for a coding agent."""

from contextlib import suppress

from launcher.cli.connect.requirements import Requirements
from launcher.errors import StokerError
from launcher.planning.fit.precision import Compromise
from launcher.planning.plan import Facts, Plan
from launcher.planning.planner import make_plan
from launcher.planning.published import plan_with_published

CONTEXT_STEP = 8192
WORST_FOR_MORE_CONTEXT = Compromise.FOUR_BITS  # Beyond it come a thin margin and offloads to the CPU.


def flags_for_agent(facts: Facts, needs: Requirements) -> dict[str, object]:
    """The flags with which this model suits the agent. Raises if there are none; downloads nothing."""
    asked = facts.settings.context
    plan = _plan_with_least_context(facts.with_flags(context=asked or needs.least_context), needs)
    flags: dict[str, object] = {}
    if needs.calls_tools and "tools" not in plan.abilities:
        plan = _on_an_engine_with_tools(plan, facts)
        flags["backend"] = plan.backend_name
    if not asked:
        wanted = min(facts.models[0].shape.context, needs.wanted_context)
        flags["context"] = _longest_context(facts.with_flags(**flags), plan, wanted)
    return flags


def _plan_with_least_context(facts: Facts, needs: Requirements) -> Plan:
    try:
        return make_plan(facts, finds_larger=False)
    except StokerError as error:
        shorter = [command for command in error.commands if "--context" not in command]
        if shorter:  # These would plan, with a context that is of no use to the agent.
            error.message += f" {needs.client} needs a context of {needs.least_context} tokens."
            error.fix = "Choose a smaller model, or stop other servers: `serve ps` lists them."
            error.commands = []
        raise


def _on_an_engine_with_tools(plan: Plan, facts: Facts) -> Plan:
    for backend in () if facts.settings.backend else plan.fallbacks:
        with suppress(StokerError):
            other = plan_with_published(facts.with_flags(backend=backend, context=plan.setup.context))
            if "tools" in other.abilities:
                return other
    message = f"{plan.backend_name} has no parser for the tool calls of {facts.name}."
    raise StokerError("model-unsuitable", message, "Choose another model, or another --backend.")


def _longest_context(facts: Facts, least: Plan, wanted: int) -> int:
    """The longest context up to `wanted` that costs at most some precision, compared with `least`."""
    is_on_the_cpu = least.compromise >= Compromise.ON_THE_CPU
    worst = max(least.compromise, WORST_FOR_MORE_CONTEXT + (Compromise.ON_THE_CPU if is_on_the_cpu else 0))
    for context in range(wanted, least.setup.context, -CONTEXT_STEP):
        with suppress(StokerError):
            plan = plan_with_published(facts.with_flags(context=context))
            has_more_offload = plan.setup.cpu_layers > least.setup.cpu_layers
            if plan.compromise <= worst and plan.abilities >= least.abilities and not has_more_offload:
                return context
    return least.setup.context
