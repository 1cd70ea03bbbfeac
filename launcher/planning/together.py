"""Plans several models for one machine, so that they fit together and share what is spare.

Each model is planned alone, on a copy of the machine on which only its share is free. The small ones go
first, and the largest gets the rest. If any then needs a compromise, the small ones are limited to less and
less memory, and the split with the lowest total cost wins.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from launcher.config import Settings
from launcher.config.model_list import require_distinct
from launcher.errors import StokerError
from launcher.hardware.machine import Device, Machine
from launcher.planning.commands import command_line
from launcher.planning.fit import capacity, shares
from launcher.planning.fit.shares import HOST, Amounts
from launcher.planning.plan import SCHEMA, Facts, Plan
from launcher.planning.planner import MOST_COMMANDS, make_plan
from launcher.planning.published import plan_with_published
from launcher.units import size

STEPS = 20  # in which the limit falls from a whole device to nothing
COSTLY_FLAGS = "context cache_tokens concurrency cache_bits dtype quantize devices backend strict".split()


@dataclass(frozen=True)
class JointPlan:
    machine: Machine  # the whole of it
    plans: tuple[Plan, ...]

    def memory(self) -> list[tuple[Device, int]]:
        """The bytes that the models take together, on each device that they use."""
        taken = sum(map(shares.taken_by, self.plans), Counter[str]())
        return [(device, taken[pool]) for pool, device in shares.pools(self.machine).items() if taken[pool]]

    def to_json(self) -> dict[str, Any]:
        if len(self.plans) == 1:
            return self.plans[0].to_json()
        memory = [
            {"device": d.name, "total": taken, "available": d.memory_free} for d, taken in self.memory()
        ]
        return {
            "ok": True,
            "schema": SCHEMA,
            "models": [plan.to_json() for plan in self.plans],
            "memory": memory,
        }


def plan_together(every: Sequence[Facts], settings: Settings, *, finds_larger: bool = True) -> JointPlan:
    plans = (make_plan(facts, finds_larger=finds_larger) for facts in share_out(every, settings))
    return JointPlan(every[0].machine, tuple(plans))


def share_out(every: Sequence[Facts], settings: Settings) -> list[Facts]:
    """The same facts, each with its share of the machine. `settings` are those of the whole command."""
    if len(every) <= 1:
        return list(every)
    every = [replace(facts, machine=every[0].machine) for facts in every]
    require_distinct([facts.name for facts in every])
    shared = _shared(every)
    if not shared:
        raise _refusal(every, settings)
    _require_disk(shared)
    return shared


def _shared(every: Sequence[Facts]) -> list[Facts] | None:
    order = sorted(range(len(every)), key=lambda index: every[index].models[0].weights.stored_bytes)
    small_first = [every[index] for index in order]
    fitted = _least_loss(small_first, list(map(_plan_alone, small_first)))
    if fitted:
        with suppress(StokerError):
            shared = _with_spare(small_first, fitted)
            return [shared[order.index(index)] for index in range(len(every))]
    return None


def _plan_alone(facts: Facts) -> Plan:
    try:
        return make_plan(facts)
    except StokerError as error:
        error.message = f"{facts.name}: {error.message}"
        error.fix = error.fix.replace("This would work:", "Alone, this would work:")
        raise


def _within(facts: Facts, share: Amounts) -> Facts:
    whole = {pool: share[pool] for pool in shares.pools(facts.machine)}
    return replace(facts, machine=shares.limited(facts.machine, whole), share=whole)


def _limits(machine: Machine) -> Iterator[Amounts]:
    """Falling limits on each accelerator's memory, or on main memory if there is no accelerator."""
    free = shares.free_in(machine)
    kept = Counter({HOST: free[HOST]}) if machine.accelerators else Counter()
    for step in range(STEPS, -1, -1):
        yield Counter({pool: amount * step // STEPS for pool, amount in free.items()}) | kept


def _least_loss(small_first: list[Facts], alone: list[Plan]) -> list[Plan] | None:
    """The cheapest plans whose least needs fit together. `_with_spare` then sizes their caches."""
    best: list[Plan] | None = None
    held: list[Amounts] = []
    for limit in _limits(small_first[0].machine):
        if held and all(need <= limit for need in held):
            continue  # This limit would change nothing.
        plans: list[Plan] = []
        free = shares.free_in(small_first[0].machine)
        with suppress(StokerError):
            for facts in small_first:
                share = free if facts is small_first[-1] else free & limit
                plans.append(plan_with_published(_within(facts, share)))
                free -= shares.needed_by(plans[-1])
        held = list(map(shares.needed_by, plans[: len(small_first) - 1]))
        if len(plans) == len(small_first) and (best is None or _loss(plans) < _loss(best)):
            best = plans
        if best and _loss(best) <= _loss(alone):
            break
    return best


def _loss(plans: list[Plan]) -> tuple[int, float]:
    """The cost is compromise**4 x parameters, so two small losses beat one large one. Context breaks ties."""
    compromises = sum(plan.compromise**4 * plan.model.weights.parameters for plan in plans)
    return compromises, -sum(math.log(plan.setup.context) for plan in plans)


def _with_spare(small_first: list[Facts], fitted: list[Plan]) -> list[Facts]:
    """Divide spare memory equally among the KV caches, and pass unused parts on."""
    machine = small_first[0].machine
    needs = list(map(shares.needed_by, fitted))
    wishes = [shares.taken_by(plan) - need for plan, need in zip(fitted, needs, strict=True)]
    margins = {pool: capacity.margin(machine, device) for pool, device in shares.pools(machine).items()}
    free = shares.free_in(machine)
    offered: list[Amounts] = []
    taken: list[Amounts] = []
    for index, facts in enumerate(small_first):
        spare = free - sum(needs[index:], Counter()) - Counter(margins)
        takers = Counter(pool for wish in wishes[index:] for pool in wish)
        parts = Counter({pool: amount // max(1, takers[pool]) for pool, amount in spare.items()})
        later = zip(needs[index + 1 :], wishes[index + 1 :], strict=True)
        offered.append(free - sum((need + (wish & parts) for need, wish in later), Counter()))
        taken.append(shares.taken_by(plan_with_published(_within(facts, offered[-1]))))
        free -= taken[-1]
    # A later plan, after a failure, must not count on what the others have taken since.
    return [
        _within(facts, its_offer & (free + its_take))
        for facts, its_offer, its_take in zip(small_first, offered, taken, strict=True)
    ]


def _require_disk(shared: list[Facts]) -> None:
    plans = list(map(plan_with_published, shared))
    machine = shared[0].machine
    needed = sum(plan.download_bytes for plan in plans)
    free = machine.download_disk_free
    if free is None:  # The prepared copies are on the same disk.
        parts = [part for plan in plans for part in plan.parts]
        needed += sum(p.recipe.disk_bytes for p in parts if p.model_folder.name not in shared[0].prepared)
        free = machine.disk_free
    if free is not None and needed > free:
        message = f"Together these models need {size(needed)} of disk space, and {size(free)} is free."
        plans[0].job.predict_failure("disk-full", message)


def _refusal(every: Sequence[Facts], settings: Settings) -> StokerError:
    lines = [f"These models do not fit together: {every[0].machine.describe()}."]
    numbers = []
    for facts in every:
        plan = _plan_alone(facts)
        smallest = _smallest(facts, plan)
        whole = _on_its_devices(plan)
        least = _on_its_devices(smallest)
        down_to = f", or {size(least)} as {smallest.describe()}" if least < whole else ""
        lines.append(f"{facts.name} needs {size(whole)} as {plan.describe()}{down_to}.")
        numbers.append({"name": facts.name, "needs": whole, "needs_at_least": least})
    commands = list(islice(_commands_that_plan(every, settings), MOST_COMMANDS))
    fix = "Leave one out, or use a smaller or quantised model."
    if commands:
        fix += f" This would work: {commands[0]}"
    return StokerError("out-of-memory", "\n".join(lines), fix, details={"models": numbers}, commands=commands)


def _commands_that_plan(every: Sequence[Facts], settings: Settings) -> Iterator[str]:
    """Commands whose models fit together: with a flag left out, or else with a model left out."""

    def command(kept: Sequence[Facts], settings: Settings) -> str:
        return command_line([f.settings.name or f.models[0].origin.reference for f in kept], settings)

    given = [flag for flag in COSTLY_FLAGS if flag in settings.flags()]
    choices = [[flag] for flag in given]
    if len(given) > 1:
        choices.append(given)
    for flags in choices:
        with suppress(StokerError):
            if _shared([replace(facts, settings=facts.settings.without_flags(*flags)) for facts in every]):
                yield command(every, settings.without_flags(*flags))
    for left_out in reversed(every):
        kept = [facts for facts in every if facts is not left_out]
        if _shared(kept):
            yield command(kept, settings)


def _smallest(facts: Facts, plan: Plan) -> Plan:
    """The last plan that stays on the same kind of device, as the memory shrinks."""
    plans = [plan]
    with suppress(StokerError):
        for limit in _limits(facts.machine):
            if not shares.needed_by(plans[-1]) <= limit:
                plans.append(plan_with_published(_within(facts, limit)))
    return min(
        (each for each in plans if each.setup.device.kind == plan.setup.device.kind), key=_on_its_devices
    )


def _on_its_devices(plan: Plan) -> int:
    needs = shares.needed_by(plan)
    return sum(needs[shares.pool_of(device)] for device in plan.setup.devices)
