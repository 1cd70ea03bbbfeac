"""The planner's entry point: a plan, or a refusal with commands that would work."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from launcher.errors import StokerError
from launcher.flags import options
from launcher.planning.plan import Facts, Plan
from launcher.planning.ranking import best_plan
from launcher.settings import DEADLINES, SERVING, Settings

MOST_COMMANDS = 3
SECRET = re.compile(r"(--[\w-]*(?:api.?keys?|(?:hf|auth).token|secret|password)[ =])(?:'[^']*'|\S)+")


def make_plan(facts: Facts) -> Plan:
    try:
        return best_plan(facts)
    except StokerError as error:
        if working := _alternatives_that_plan(facts):
            error.commands = [
                _command_line(facts.models[0].origin.reference, settings) for settings, _ in working
            ]
            others = sorted({engine for _, engine in working} - {facts.settings.backend})
            if facts.settings.engine_args and facts.settings.backend and others:
                error.fix += f" Check that {' or '.join(others)} takes the arguments after `--`."
            error.fix += f" This would work: {error.commands[0]}"
        error.details = {"model": facts.models[-1].to_json(), "rejected": [], **error.details}
        raise


def _alternatives_that_plan(facts: Facts) -> list[tuple[Settings, str]]:
    """Settings that plan, each with its engine: single changes or, if none is enough, all of them at once."""
    working: list[tuple[Settings, str]] = []
    *single_changes, everything = _other_settings(facts)
    for settings in (*single_changes, everything):
        is_enough = len(working) == MOST_COMMANDS or (working and settings is everything)
        if not is_enough and settings != facts.settings:
            with suppress(StokerError):
                working.append((settings, best_plan(_facts_for_settings(settings, facts)).backend))
    return working


def _other_settings(facts: Facts) -> Iterator[Settings]:
    """A flag can be added or left out. What the user's variables and settings file say stays in force."""
    asked = facts.settings
    trusting = asked.changed(trust_remote_code=asked.trust_remote_code or facts.models[0].needs_code)
    yield trusting
    groups = [("no_install", "offline"), ("context",), ("dtype",), ("devices",)]
    yield from (asked.without_flags(*group) for group in groups)
    yield from (asked.changed(quantize=bits) for bits in ("8bit", "4bit"))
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


def _command_line(model: str, settings: Settings) -> str:
    flags, verb = settings.flags(), ["run"] if model.isalpha() else []  # A bare word may be a command's name.
    if settings.profile or (settings.nodes > 1 and settings.node_rank is None):
        flags, verb = {k: v for k, v in flags.items() if k not in (*SERVING, *DEADLINES)}, ["plan"]
    engine_args = ("--", *settings.engine_args) if settings.engine_args else ()
    return SECRET.sub(r"\1SECRET", shlex.join(["serve", *verb, model, *options(**flags), *engine_args]))
