"""Checks a started engine: by one answer if nothing has changed since a sound start, else by the trials."""

from launcher.facts import sound_starts
from launcher.gateway.upstream import Upstream
from launcher.planning.plan import Plan
from launcher.server.sanity.conditions import conditions_of
from launcher.server.sanity.generation import find_doubts, short_answer


def check_start(plan: Plan, upstream: Upstream) -> list[str]:
    """What the model failed at; nothing if it is sound."""
    settings = plan.job.settings
    conditions = conditions_of(plan)
    answer = None
    if expected := sound_starts.recall_answer(plan, conditions):
        answer = short_answer(upstream, settings.start_timeout)
        if answer == expected:
            return []

    sound_starts.forget(plan)
    doubts = find_doubts(upstream, settings.start_timeout, needs_chat=not settings.force)
    if not doubts:
        sound_starts.remember(plan, conditions, answer or short_answer(upstream, settings.start_timeout))
    return doubts
