"""Amounts of a machine's memory, by pool: main memory is one pool, and each accelerator is another."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from launcher.backend import Device, Machine, Memory
from launcher.planning.fit.capacity import PERSONAL_CONCURRENCY
from launcher.planning.fit.memory_check import on_host
from launcher.planning.plan import Plan

HOST = "cpu"

Amounts = Counter[str]  # bytes in each pool


def pool_of(device: Device) -> str:
    return HOST if device.kind == "cpu" else f"{device.kind}:{device.selector}"


def pools(machine: Machine) -> dict[str, Device]:
    return {pool_of(device): device for device in (*machine.accelerators, machine.host)}


def free_in(machine: Machine) -> Amounts:
    return Counter({pool: device.memory_free for pool, device in pools(machine).items()})


def margins_in(machine: Machine) -> Amounts:
    """The margin of each pool. An integrated GPU's is also that of main memory, which holds its models."""
    margins = Counter({pool: machine.margin(device) for pool, device in pools(machine).items()})
    if machine.accelerators and all(card.integrated for card in machine.accelerators):
        margins[HOST] = machine.margin(machine.accelerators[0])
    return margins


def with_free(machine: Machine, free: Amounts) -> Machine:
    """The machine as it would be with this much free."""
    cards = tuple(
        replace(card, memory_free=free[pool_of(card)], memory_withheld=0) for card in machine.accelerators
    )
    return replace(machine, memory_free=free[HOST], memory_withheld=0, accelerators=cards)


def limited(machine: Machine, share: Mapping[str, int]) -> Machine:
    """The machine as a model with this share sees it: no more is free, and the rest is withheld."""

    def limit(device: Device) -> Device:
        free = max(0, min(device.memory_free, share.get(pool_of(device), device.memory_free)))
        return replace(device, memory_free=free, memory_withheld=device.memory_unused - free)

    host = limit(machine.host)
    cards = tuple(map(limit, machine.accelerators))
    return replace(
        machine, memory_free=host.memory_free, memory_withheld=host.memory_withheld, accelerators=cards
    )


def taken_by(plan: Plan) -> Amounts:
    return _amounts(plan, plan.memory)


def taken_by_all(plans: Iterable[Plan]) -> Amounts:
    return sum(map(taken_by, plans), Counter[str]())


def needed_by(plan: Plan) -> Amounts:
    return _amounts(plan, least_memory(plan, plan.setup.context)) & taken_by(plan)


def least_memory(plan: Plan, context: int) -> Memory:
    """The plan's memory at this context, without the cache, batch and concurrency added from spare."""
    settings = plan.job.settings
    least = replace(
        plan.setup,
        context=context,
        cache_size=settings.cache_tokens or 0,
        batch_tokens=0,
        concurrency=settings.asked_concurrency or min(plan.setup.concurrency, PERSONAL_CONCURRENCY),
    )
    memory = plan.backend.memory(plan.job, plan.support, least)
    return replace(memory, overhead=memory.overhead + plan.calibration.unpredicted_bytes)


def _amounts(plan: Plan, memory: Memory) -> Amounts:
    on_each = memory.total + plan.support.unusable_bytes
    on_devices = Counter({pool_of(device): on_each for device in plan.setup.devices})
    return on_devices + Counter({HOST: on_host(plan.setup, memory)})
