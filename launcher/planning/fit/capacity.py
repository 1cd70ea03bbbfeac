"""Spends the memory that a fitted setup leaves on more requests at once, and on a larger cache or batch."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from launcher.backend import Job, Setup, Support, keeps_conversations
from launcher.backend.swapping import state_memory_bound
from launcher.planning.fit.memory_check import MemoryCheck
from launcher.units import GIB

PERSONAL_CONCURRENCY = 8
# From each size of a card on, in GiB.
CONCURRENCY_BY_MEMORY = {0: PERSONAL_CONCURRENCY, 10: 32, 20: 64, 38: 256, 128: 512}
TYPICAL_REQUEST_TOKENS = 1024  # A default concurrency leaves each request this much of the cache.
CPU_REQUEST_TOKENS = 2048  # A CPU cannot keep many long requests going, so its cache stays small.
PERSONAL_REQUEST_TOKENS = 4096  # One person seldom has several long requests at once.
PERSONAL_CACHE_BYTES = 4 * GIB  # unless one context needs more
LEAST_MARGIN = GIB // 2  # A server's card keeps only this, if that lets it take several requests at all.
CACHE_STEP = 256
MOST_CACHE_TOKENS = 2**31
# To embed or rerank. Larger batches are no faster, so the rest of the memory is left alone.
CPU_BATCH_TOKENS = 2048
ACCELERATOR_BATCH_TOKENS = 16384
SMALLEST_BATCH_TOKENS = 256


def is_for_one_person(job: Job) -> bool:
    """Whether the plan is for somebody's own machine, which has other uses for its memory."""
    is_for_many = job.preference == "throughput" or job.settings.asked_concurrency or job.machine.in_cluster
    return not (is_for_many or job.device.is_for_data_centres)


def usual_concurrency(support: Support) -> int:
    """The default on a personal machine, and the least on any other."""
    return min(support.most_concurrency or PERSONAL_CONCURRENCY, PERSONAL_CONCURRENCY)


def default_concurrency(job: Job, support: Support) -> int:
    most = support.most_concurrency or PERSONAL_CONCURRENCY
    if job.model.pooling:  # A request holds no memory of its own, however small the device is.
        return most
    if is_for_one_person(job) or job.machine.shares_with_desktop(job.device):
        return usual_concurrency(support)
    gibibytes = job.device.memory_total / GIB
    return min(most, max(count for least, count in CONCURRENCY_BY_MEMORY.items() if gibibytes >= least))


def with_capacity(fitted: Setup, check: MemoryCheck) -> Setup:
    """The setup with as much concurrency, and cache or batch, as the spare memory allows."""
    return _with_batch(fitted, check) if check.job.model.pooling else _with_cache(fitted, check)


def _with_batch(fitted: Setup, check: MemoryCheck) -> Setup:
    tokens = CPU_BATCH_TOKENS if fitted.device.kind == "cpu" or fitted.spills else ACCELERATOR_BATCH_TOKENS
    while tokens >= SMALLEST_BATCH_TOKENS:
        for concurrency in _concurrencies(fitted, check):
            setup = replace(fitted, concurrency=concurrency, batch_tokens=tokens)
            is_free = check.memory(setup).total <= check.memory(fitted).total
            if is_free or check.fits(setup, LEAST_MARGIN if tokens > fitted.context else 0):
                return setup
        tokens //= 2
    return fitted


def _with_cache(fitted: Setup, check: MemoryCheck) -> Setup:
    job = check.job
    is_sized_by_engine = check.overrides.cache_bytes or check.overrides.memory_share
    spare = 0 if is_sized_by_engine else max(map(job.machine.margin, fitted.devices))
    for concurrency in _concurrencies(fitted, check):
        setup = replace(fitted, concurrency=concurrency)
        kept = spare if concurrency > PERSONAL_CONCURRENCY else min(spare, LEAST_MARGIN)
        if setup != fitted and not check.fits(setup, kept):
            continue
        if check.support.sizes_cache and not job.settings.cache_tokens:
            wanted = MOST_CACHE_TOKENS if is_sized_by_engine else _wanted_cache(job, setup)
            set_aside = 0 if is_sized_by_engine else _room_for_state(fitted, check)
            setup = _largest_cache(setup, wanted, replace(check, set_aside=set_aside), spare)
        has_enough = setup.cache_tokens >= concurrency * min(setup.context, TYPICAL_REQUEST_TOKENS)
        if has_enough or concurrency <= max(fitted.concurrency, PERSONAL_CONCURRENCY):
            return setup
    raise AssertionError("The last concurrency is the fitted one.")


def _room_for_state(fitted: Setup, check: MemoryCheck) -> int:
    """What the cache leaves of each device for the state of unloaded models. The context comes first.

    A cache that fills lazily leaves nothing, since the state can lie in its unused part.
    """
    job = check.job
    if not fitted.device.uses_main_memory:
        return check.support.room_for_sleepers
    if check.support.fills_cache_lazily or not keeps_conversations(job.settings, job.machine):
        return 0
    bound = state_memory_bound(job.settings, job.machine.memory_total)
    # Without --on-demand each model has a share of its own, and leaves room for one context in that.
    return bound if job.settings.on_demand else min(bound, check.memory(fitted).kv_cache)


def _wanted_cache(job: Job, setup: Setup) -> int:
    """The tokens of the default cache, if the memory allows them."""
    each = setup.context
    if setup.device.kind == "cpu":
        each = min(each, CPU_REQUEST_TOKENS)
    if not is_for_one_person(job):
        return setup.concurrency * each
    most = PERSONAL_CACHE_BYTES // max(1, job.model.shape.kv_bytes_per_token)
    return min(setup.concurrency * min(each, PERSONAL_REQUEST_TOKENS), most // CACHE_STEP * CACHE_STEP)


def warnings(job: Job, setup: Setup) -> Iterator[str]:
    asked = job.settings.asked_concurrency
    held = setup.cache_tokens // setup.context
    if asked and held < asked and not job.model.pooling:
        yield (
            f"The cache of {setup.cache_tokens} tokens holds {held} of the {asked} requests at full context. "
            f"All run at once only if they average {setup.cache_tokens // asked} tokens; otherwise some wait."
        )


def _concurrencies(fitted: Setup, check: MemoryCheck) -> Iterator[int]:
    concurrency = check.job.settings.asked_concurrency or default_concurrency(check.job, check.support)
    if fitted.spills:
        concurrency = min(concurrency, PERSONAL_CONCURRENCY)
    while concurrency > fitted.concurrency:
        yield concurrency
        concurrency //= 2
    yield fitted.concurrency


def _largest_cache(setup: Setup, wanted: int, check: MemoryCheck, spare: int) -> Setup:
    sizes = range(wanted, setup.context, -CACHE_STEP)
    position = bisect_left(sizes, True, key=lambda size: check.fits(replace(setup, cache_size=size), spare))
    return replace(setup, cache_size=sizes[position]) if position < len(sizes) else setup
