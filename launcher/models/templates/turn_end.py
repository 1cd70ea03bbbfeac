"""Finds the token with which a chat template ends the assistant's turn."""

import re
from collections.abc import Collection
from concurrent.futures import TimeoutError as NoAnswer
from functools import partial

from launcher.models.templates.prompt import PromptTemplate, TemplateRefusal
from launcher.models.templates.rendering import QUESTION, SECONDS
from launcher.process.probe import in_background

ANSWER = "One who feeds the fire."
NEXT_QUESTION = "Which fire?"
CHAT = [
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": ANSWER},
    {"role": "user", "content": NEXT_QUESTION},
]


def unlisted_turn_end(
    template: PromptTemplate, markers: Collection[str], listed: Collection[str]
) -> str | None:
    """The one of `markers` that ends a turn, unless one of the `listed` end tokens does that already."""
    at_the_end = _markers_after_answer(template, CHAT[:2], markers)
    before_next_turn = _markers_after_answer(template, CHAT, markers)
    # Some templates add a token after the last turn only. Others end a turn by beginning the next.
    in_both = [marker for marker in at_the_end if marker in before_next_turn]
    ending = in_both or at_the_end or before_next_turn[:1]
    if not ending or any(marker in listed for marker in ending):
        return None
    return ending[0]


def _markers_after_answer(
    template: PromptTemplate, messages: list[dict[str, str]], markers: Collection[str]
) -> list[str]:
    render = partial(template.render, {"messages": messages, "add_generation_prompt": False})
    try:
        text = in_background(render).result(SECONDS)
    except (TemplateRefusal, NoAnswer):
        return []
    after = text.partition(ANSWER)[2].partition(NEXT_QUESTION)[0]
    present = sorted(
        (marker for marker in markers if marker.strip() and marker in after), key=len, reverse=True
    )
    return re.findall("|".join(map(re.escape, present)), after) if present else []
