"""The planner's entry point: a plan, or a refusal with commands that would work."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from launcher.config import Settings
from launcher.errors import StokerError
from launcher.hardware.machine import Machine
from launcher.hardware.profiles import built_in, load_profile
from launcher.planning import published
from launcher.planning.advice import with_tip_to_skip_the_build
from launcher.planning.calibrated import best_plan
from launcher.planning.commands import command_line
from launcher.planning.fit.limit import least_that_works
from launcher.planning.fit.precision import Compromise
from launcher.planning.plan import Facts, Plan

MOST_COMMANDS = 3
CARD_COUNTS = (2, 4, 8)


def make_plan(facts: Facts, *, finds_larger: bool = True) -> Plan:
    try:
        plan = published.plan_with_published(facts)
    except StokerError as error:
        _add_commands(error, facts, finds_larger)
        error.details = {"model": facts.models[-1].to_json(), "rejected": [], **error.details}
        raise
    plan = with_tip_to_skip_the_build(plan, facts)
    return published.as_replacement(plan, facts.replaces) if facts.replaces else plan


def _add_commands(error: StokerError, facts: Facts, finds_larger: bool) -> None:
    model, asked = facts.models[0].origin.reference, facts.settings
    working = _alternatives_that_plan(facts)
    if larger_limit := _with_a_larger_limit(facts):
        error.fix = f"--max-memory {asked.max_memory} is too little for this model."
        working.insert(0, larger_limit)
    offers = published.offers(facts)[: max(1, MOST_COMMANDS - len(working))]
    working = working[: MOST_COMMANDS - len(offers)]
    error.commands = [command_line(model, settings) for settings, _ in working] + [line for _, line in offers]
    others = sorted(
        {*(engine for _, engine in working), *(plan.backend_name for plan, _ in offers)} - {asked.backend}
    )
    if asked.engine_args and asked.backend and others:
        error.fix += f" Check that {' or '.join(others)} takes the arguments after `--`."
    if error.commands:
        error.fix += f" This would work: {error.commands[0]}"
    elif finds_larger and error.cause in published.MEMORY_CAUSES and (larger := _on_a_larger_machine(facts)):
        error.commands = [command_line(model, larger)]
        error.fix += f" The smallest machine that holds it: {error.commands[0]}"


def _with_a_larger_limit(facts: Facts) -> tuple[Settings, str] | None:
    """The settings with the least --max-memory that plans, and their engine, if the limit is the cause."""
    engines = {}

    def works(max_memory: int) -> bool:
        with suppress(StokerError):
            engines[max_memory] = best_plan(facts.with_flags(max_memory=max_memory)).backend_name
        return max_memory in engines

    too_little = facts.settings.max_memory
    least = too_little and least_that_works(too_little, facts.machine, works)
    return (facts.settings.with_flags(max_memory=least), engines[least]) if least else None


def _on_a_larger_machine(facts: Facts) -> Settings | None:
    """The smallest built-in profile that holds the model whole; or else any that runs it."""
    *_, settings = _other_settings(facts)
    running = []
    for machine in _profiles_by_size():
        larger = settings.with_flags(profile=machine.name)
        with suppress(StokerError):
            plan = best_plan(replace(facts, machine=machine, settings=larger, environments=()))
            if plan.compromise < Compromise.EXPERTS_ON_THE_CPU:
                return larger
            running.append(larger)
    return next(iter(running), None)


def _profiles_by_size() -> list[Machine]:
    single = sorted(map(load_profile, built_in()), key=_memory_of)
    cards = [
        machine.name for machine in single if machine.accelerators and not machine.accelerators[0].integrated
    ]
    several = (load_profile(f"{name}:{count}") for name in cards[-3:] for count in CARD_COUNTS)
    return single + sorted(several, key=_memory_of)


def _memory_of(machine: Machine) -> int:
    return sum(card.memory_total for card in machine.accelerators) or machine.memory_total


def _alternatives_that_plan(facts: Facts) -> list[tuple[Settings, str]]:
    """Settings that plan, each with its engine: single changes or, if none is enough, all of them at once."""
    working: list[tuple[Settings, str]] = []
    *single_changes, everything = _other_settings(facts)
    for settings in (*single_changes, everything):
        is_enough = len(working) == MOST_COMMANDS or (working and settings is everything)
        if not is_enough and settings.flags() != facts.settings.flags():
            with suppress(StokerError):
                working.append((settings, best_plan(_facts_for_settings(settings, facts)).backend_name))
    return working


def _other_settings(facts: Facts) -> Iterator[Settings]:
    """Yield the user's settings with one flag added or left out, and last without any limiting flag."""
    asked = facts.settings
    trusting = asked.with_flags(trust_remote_code=asked.trust_remote_code or facts.models[0].needs_code)
    yield trusting
    groups = [("no_install", "offline"), ("context",), ("dtype",), ("devices",), ("cache_bits",)]
    groups += [("cache_tokens",), ("concurrency",), ("draft", "draft_revision"), ("max_memory",)]
    yield from (asked.without_flags(*group) for group in groups)
    yield from (asked.with_flags(quantize=bits) for bits in ("8bit", "4bit"))
    last_groups = [("quantize",), ("backend", "engine_python"), ("strict",)]
    yield from (asked.without_flags(*group) for group in last_groups)
    yield trusting.without_flags(*(name for group in (*groups, *last_groups) for name in group))


def _facts_for_settings(settings: Settings, facts: Facts) -> Facts:
    """Without --engine-python, that Python is not found, and a profile stands for a fresh machine."""
    environments = facts.environments
    if not settings.engine_python:
        others = (e for e in environments if e.folder or e.executable != facts.settings.engine_python)
        environments = () if settings.profile else tuple(others)
    return replace(facts, settings=settings, environments=environments)
