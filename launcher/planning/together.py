"""Plans several models for one machine, so that they fit together and share what is spare.

Each model is planned alone, on a copy of the machine on which only its share is free. The small ones go
first, and the largest gets the rest. If any then needs a compromise, the small ones are limited to less and
less memory, and the split with the lowest total cost wins. The margin and the command's --max-memory are for
all the models together, so both are outside the shares.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from operator import itemgetter, or_
from typing import Any

from launcher.config import Settings
from launcher.config.model_list import require_distinct
from launcher.errors import StokerError
from launcher.hardware.machine import Device, Machine
from launcher.planning.commands import command_line
from launcher.planning.fit import limit, margin, shares
from launcher.planning.fit.precision import Compromise
from launcher.planning.fit.shares import HOST, Amounts
from launcher.planning.kept_state import state_as_json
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
    tip: str | None = None

    @property
    def taking_turns(self) -> list[Plan]:
        """Those of models that are loaded on demand."""
        return [plan for plan in self.plans if plan.job.settings.waits_for_a_request]

    def memory(self) -> list[tuple[Device, int]]:
        """The bytes that the models need at once, on each device that they use."""
        always = [plan for plan in self.plans if not plan.job.settings.waits_for_a_request]
        taken = shares.taken_by_all(always)
        taken += reduce(or_, map(shares.taken_by, self.taking_turns), Counter[str]())
        return [(device, taken[pool]) for pool, device in shares.pools(self.machine).items() if taken[pool]]

    def to_json(self) -> dict[str, Any]:
        if len(self.plans) == 1:
            return _as_json(self.plans[0])
        memory = [
            {"device": d.name, "total": taken, "available": d.memory_free} for d, taken in self.memory()
        ]
        return {
            "ok": True,
            "schema": SCHEMA,
            "models": [_as_json(plan) for plan in self.plans],
            "memory": memory,
        }


def _as_json(plan: Plan) -> dict[str, Any]:
    state = state_as_json(plan)
    return {**plan.to_json(), "state": state} if state else plan.to_json()


def plan_together(every: Sequence[Facts], settings: Settings, *, finds_larger: bool = True) -> JointPlan:
    shared = share_out(every, settings)
    plans = [make_plan(facts, finds_larger=finds_larger) for facts in shared]
    return JointPlan(every[0].machine, tuple(plans), tip_to_take_turns(every, shared, settings))


def share_out(every: Sequence[Facts], settings: Settings) -> list[Facts]:
    """The same facts, each with its share of the machine. `settings` are those of the whole command."""
    if len(every) <= 1:
        return list(every)
    every = [replace(facts, machine=every[0].machine) for facts in every]
    require_distinct([facts.name for facts in every])
    if any(facts.settings.waits_for_a_request for facts in every):
        return _in_turns(every, settings)
    shared = _shared(every, settings.max_memory)
    if not shared:
        raise _refusal(every, settings)
    _require_disk(shared)
    return shared


def tip_to_take_turns(every: Sequence[Facts], shared: Sequence[Facts], settings: Settings) -> str | None:
    """Advice, if sharing the machine costs a model bits, or puts more of it on the CPU."""
    if len(every) <= 1 or settings.on_demand or every[0].machine.in_cluster:
        return None
    for whole, share in zip(every, shared, strict=True):
        plan = plan_with_published(share)
        if plan.task == "generate" and plan.compromise > Compromise.THIN_MARGIN:
            alone = plan_with_published(whole)
            if alone.compromise < plan.compromise:
                return f"With --on-demand they take turns, and {plan.name} gets {alone.describe()}."
    return None


def _in_turns(every: Sequence[Facts], settings: Settings) -> list[Facts]:
    """The pinned models share the machine, and each of the others may have all that they leave."""
    pinned = share_out([facts for facts in every if not facts.settings.waits_for_a_request], settings)
    rest = limit.beside([make_plan(facts) for facts in pinned], every[0].machine, settings.max_memory)
    return [
        replace(facts, machine=rest) if facts.settings.waits_for_a_request else pinned.pop(0)
        for facts in every
    ]


def _shared(every: Sequence[Facts], max_memory: int | None) -> list[Facts] | None:
    order = sorted(range(len(every)), key=lambda index: every[index].models[0].weights.stored_bytes)
    small_first = [every[index] for index in order]
    if max_memory is None:
        shared = _divide(small_first, shares.free_in(every[0].machine))
    else:
        shared = _divide_within(max_memory, small_first)
    return shared and [shared[order.index(index)] for index in range(len(every))]


def _divide_within(max_memory: int, small_first: list[Facts]) -> list[Facts] | None:
    """Beside a card, main memory is limited only if the models that run on the CPU would take too much."""
    machine = small_first[0].machine
    models = [facts.models[0] for facts in small_first]
    everywhere = limit.amounts_within(max_memory, machine, models, on_host=True)
    if not all(card.integrated for card in machine.accelerators):
        on_cards = limit.amounts_within(max_memory, machine, models, on_host=False)
        shared = _divide(small_first, shares.free_in(shares.limited(machine, on_cards)))
        plans = map(plan_with_published, shared or ())
        in_main_memory = (plan for plan in plans if plan.setup.device.uses_main_memory)
        if shares.taken_by_all(in_main_memory)[HOST] <= everywhere[HOST]:
            return shared
    return _divide(small_first, shares.free_in(shares.limited(machine, everywhere)))


def _divide(small_first: list[Facts], allowed: Amounts) -> list[Facts] | None:
    """Each model's facts with its share of `allowed`, and with the widest margin that costs little."""
    machine = small_first[0].machine
    alone = list(map(_plan_alone, small_first))
    margins = shares.margins_in(machine)
    personal = {pool for pool, device in shares.pools(machine).items() if not device.is_for_data_centres}
    if any(card.is_for_data_centres for card in machine.accelerators):
        personal.discard(HOST)
    free = shares.free_in(machine)

    def attempt(part: float) -> tuple[list[Facts], margin.Loss] | None:
        kept = Counter({pool: int(part * margins[pool]) for pool in personal})
        room = allowed & (free - kept)
        with suppress(StokerError):
            if fitted := _least_loss(small_first, alone, room):
                shared = _with_spare(small_first, fitted, room, roomy=allowed & (free - margins))
                return shared, margin.Loss.of(fitted)
        return None

    first = next(iter(shares.pools(machine).values()))
    result = margin.with_widest_margin(attempt, itemgetter(1), first) if personal else attempt(1)
    return result[0] if result else None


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


def _limits(machine: Machine, free: Amounts) -> Iterator[Amounts]:
    """Falling limits on each accelerator's memory, or on main memory if there is no accelerator."""
    kept = Counter({HOST: free[HOST]}) if machine.accelerators else Counter()
    for step in range(STEPS, -1, -1):
        yield Counter({pool: amount * step // STEPS for pool, amount in free.items()}) | kept


def _least_loss(small_first: list[Facts], alone: list[Plan], room: Amounts) -> list[Plan] | None:
    """The cheapest plans whose least needs fit together. `_with_spare` then sizes their caches."""
    best: list[Plan] | None = None
    held: list[Amounts] = []
    for most in _limits(small_first[0].machine, room):
        if held and all(need <= most for need in held):
            continue  # This limit would change nothing.
        plans: list[Plan] = []
        free = room.copy()
        with suppress(StokerError):
            for facts in small_first:
                share = free if facts is small_first[-1] else free & most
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


def _with_spare(small_first: list[Facts], fitted: list[Plan], room: Amounts, roomy: Amounts) -> list[Facts]:
    """Divide spare memory equally among the KV caches, and pass unused parts on.

    The models may need all of `room`, but their caches grow only within `roomy`, which has the whole margin.
    """
    needs = list(map(shares.needed_by, fitted))
    wishes = [shares.taken_by(plan) - need for plan, need in zip(fitted, needs, strict=True)]
    free = roomy | (room & sum(needs, Counter()))
    offered: list[Amounts] = []
    taken: list[Amounts] = []
    for index, facts in enumerate(small_first):
        spare = free - sum(needs[index:], Counter())
        takers = Counter(pool for wish in wishes[index:] for pool in wish)
        parts = Counter({pool: amount // max(1, takers[pool]) for pool, amount in spare.items()})
        later = zip(needs[index + 1 :], wishes[index + 1 :], strict=True)
        offered.append(free - sum((need + (wish & parts) for need, wish in later), Counter()))
        taken.append(shares.taken_by(plan_with_published(_within(facts, offered[-1]))))
        free -= taken[-1]
    # A later plan, after a failure, must not count on what the others have taken since.
    if any(facts.settings.max_memory for facts in small_first):  # Nor may two count on the same rest.
        free = Counter({pool: amount // len(small_first) for pool, amount in free.items()})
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
    larger = _larger_limit(every, settings)
    within = f" within --max-memory {settings.max_memory}" if larger else ""
    lines = [f"These models do not fit together{within}: {every[0].machine.describe()}."]
    numbers = []
    for facts in every:
        plan = _plan_alone(facts)
        smallest = _smallest(facts, plan)
        whole = _on_its_devices(plan)
        least = _on_its_devices(smallest)
        down_to = f", or {size(least)} as {smallest.describe()}" if least < whole else ""
        lines.append(f"{facts.name} needs {size(whole)} as {plan.describe()}{down_to}.")
        numbers.append({"name": facts.name, "needs": whole, "needs_at_least": least})
    commands = list(islice(_commands_that_plan(every, settings, larger), MOST_COMMANDS))
    fix = "Leave one out, or use a smaller or quantised model."
    if commands:
        fix += f" This would work: {commands[0]}"
    return StokerError("out-of-memory", "\n".join(lines), fix, details={"models": numbers}, commands=commands)


def _larger_limit(every: Sequence[Facts], settings: Settings) -> int | None:
    """The least --max-memory within which the models fit together, if that is why they do not."""

    def works(max_memory: int) -> bool:
        return bool(_shared([facts.with_flags(max_memory=max_memory) for facts in every], max_memory))

    if settings.max_memory is None:
        return None
    return limit.least_that_works(settings.max_memory, every[0].machine, works)


def _commands_that_plan(
    every: Sequence[Facts], settings: Settings, larger_limit: int | None
) -> Iterator[str]:
    """Commands whose models fit: with more memory, in turns, without a flag, or without a model."""

    def command(kept: Sequence[Facts], settings: Settings) -> str:
        return command_line([f.settings.name or f.models[0].origin.reference for f in kept], settings)

    if larger_limit:
        yield command(every, settings.with_flags(max_memory=larger_limit))
    if not settings.on_demand and not every[0].machine.in_cluster:
        yield command(every, settings.with_flags(on_demand=True))
    given = [flag for flag in COSTLY_FLAGS if flag in settings.flags()]
    choices = [[flag] for flag in given]
    if len(given) > 1:
        choices.append(given)
    for flags in choices:
        with suppress(StokerError):
            freer = [replace(facts, settings=facts.settings.without_flags(*flags)) for facts in every]
            if _shared(freer, settings.max_memory):
                yield command(every, settings.without_flags(*flags))
    for left_out in reversed(every):
        kept = [facts for facts in every if facts is not left_out]
        if _shared(kept, settings.max_memory):
            yield command(kept, settings)


def _smallest(facts: Facts, plan: Plan) -> Plan:
    """The last plan that stays on the same kind of device, as the memory shrinks."""
    plans = [plan]
    with suppress(StokerError):
        for most in _limits(facts.machine, shares.free_in(facts.machine)):
            if not shares.needed_by(plans[-1]) <= most:
                plans.append(plan_with_published(_within(facts, most)))
    return min(
        (each for each in plans if each.setup.device.kind == plan.setup.device.kind), key=_on_its_devices
    )


def _on_its_devices(plan: Plan) -> int:
    needs = shares.needed_by(plan)
    return sum(needs[shares.pool_of(device)] for device in plan.setup.devices)
