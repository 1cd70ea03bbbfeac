"""Applies --max-memory, and finds a larger value that works when it is too little."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from launcher.backend import Job, Machine, Model
from launcher.planning.fit import shares
from launcher.planning.fit.shares import HOST, Amounts
from launcher.planning.plan import Plan
from launcher.units import MIB, Bytes

# Stoker's own processes: the gateway, and a keeper and a tokenizer for each model. Measured.
GATEWAY_BYTES = 96 * MIB
KEEPER_BYTES = 16 * MIB
TOKENIZER_BYTES = 1200  # for each token of the vocabulary
ROUND_SIZES = [Bytes(first * MIB * 2**power) for power in range(13) for first in (256, 320, 384, 448)]


def amounts_within(limit: int, machine: Machine, models: Iterable[Model], on_host: bool) -> dict[str, int]:
    """The most that the engines may take of each pool. Main memory has a limit only if `on_host`."""
    amounts = {shares.pool_of(card): limit for card in machine.accelerators}
    if on_host:
        for_models = sum(KEEPER_BYTES + TOKENIZER_BYTES * model.shape.vocabulary for model in models)
        amounts[HOST] = max(0, limit - GATEWAY_BYTES - for_models)
    return amounts


def amounts_for(limit: int, plans: Sequence[Plan]) -> dict[str, int]:
    """The most that these may take together. Beside a card, main memory is limited only if one runs there."""
    on_host = any(plan.setup.device.uses_main_memory for plan in plans)
    return amounts_within(limit, plans[0].job.machine, [plan.model for plan in plans], on_host)


def beside(loaded: Sequence[Plan], machine: Machine, limit: int | None) -> Machine:
    """What these models leave of a machine, and of --max-memory."""
    held = shares.taken_by_all(loaded)
    machine = shares.with_free(machine, shares.free_in(machine) - held)
    if limit is None or not loaded:
        return machine
    allowed = amounts_for(limit, loaded)
    return shares.limited(machine, {pool: allowed[pool] - held[pool] for pool in allowed if held[pool]})


def within_limit(job: Job) -> Job:
    """The job on a machine on which no more is free than --max-memory allows."""
    limit = job.settings.max_memory
    if limit is None:
        return job
    on_host = job.device.uses_main_memory
    machine = shares.limited(job.machine, amounts_within(limit, job.machine, [job.model], on_host))
    by_pool = shares.pools(machine)
    return replace(job, machine=machine, devices=tuple(by_pool[shares.pool_of(d)] for d in job.devices))


def room_beside_margins(job: Job) -> Amounts:
    """All that may be taken of each pool, within --max-memory and with the whole margin left free."""
    machine = within_limit(job).machine
    unused = Counter({pool: device.memory_unused for pool, device in shares.pools(machine).items()})
    return shares.free_in(machine) & (unused - shares.margins_in(machine))


def room_to_convert(job: Job) -> int:
    """The main memory for a conversion. That is brief, so one of several models may use the margin."""
    machine = job.machine
    if job.settings.max_memory:
        return machine.memory_free
    return machine.memory_free + min(machine.memory_withheld, machine.margin(machine.host))


def least_that_works(too_little: int, machine: Machine, works: Callable[[Bytes], bool]) -> Bytes | None:
    """The smallest round value of --max-memory that works. None if the limit is not the cause."""
    most_free = max(shares.free_in(machine).values())
    sizes = [size for size in ROUND_SIZES if too_little < size < 2 * most_free]
    if too_little >= most_free or not sizes or not works(sizes[-1]):
        return None
    return sizes[bisect_left(sizes, True, hi=len(sizes) - 1, key=works)]
