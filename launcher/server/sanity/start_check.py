"""Checks a started engine: by one answer if nothing has changed since a sound start, else by the trials."""

from launcher.facts import sound_starts
from launcher.gateway.upstream import Upstream
from launcher.planning.plan import Plan
from launcher.server.sanity.conditions import conditions_of
from launcher.server.sanity.generation import find_doubts, greet, short_answer


def check_start(plan: Plan, upstream: Upstream) -> list[str]:
    """What the model failed at; nothing if it is sound."""
    timeout = plan.job.settings.start_timeout
    needs_chat = not plan.job.settings.force
    conditions = conditions_of(plan)
    greeting = greet(upstream, timeout, needs_chat)
    answer = short_answer(upstream, timeout, greeting)
    if answer and answer == sound_starts.recall_answer(plan, conditions):
        return []

    sound_starts.forget(plan)
    doubts = find_doubts(upstream, timeout, needs_chat, greeting)
    if not doubts:
        sound_starts.remember(plan, conditions, answer)
    return doubts
