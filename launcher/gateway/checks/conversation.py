"""Fits a conversation to the model's chat template, for every dialect and engine.

A conversation that the template takes whole stays as it is. Any other gets the rewrites that this template
needs. Those are learnt once, from samples, so that every turn of a conversation is rewritten alike.
"""

import asyncio
import json
import re
import uuid
from collections.abc import Iterator, Sequence
from itertools import count

from launcher.backend.api import Json, Request
from launcher.chat_formats.parts import text_part, tool_call
from launcher.gateway.checks import rewrites
from launcher.gateway.checks.rewrites import Messages, Rewrite, as_parts
from launcher.models.templates.prompt import PromptTemplate, TemplateRefusal

MOST_CHECKED_MESSAGES = 512  # Some templates take quadratic time, so longer chats rely on the samples.
MARK = f"m{uuid.uuid4().hex[:12]}x"
MARKS = re.compile(rf"{MARK}(\d+)x")


def _calls(*ids: str) -> Json:
    calls = [tool_call(id, "look", "{}") for id in ids]
    return {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": calls}


def _result(id: str) -> Json:
    return {"role": "tool", "tool_call_id": id, "name": "look", "content": "Text."}


SYSTEM = {"role": "system", "content": "Text."}
USER = {"role": "user", "content": "Text."}
BARE_ANSWER = {"role": "assistant", "content": "Text."}
ANSWER = {**BARE_ANSWER, "reasoning_content": ""}
CALL = _calls("call00001")
RESULT = _result("call00001")
SECOND_RESULT = _result("call00002")
NAMELESS_RESULT = {key: value for key, value in RESULT.items() if key != "name"}
PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": "A place."}}}
TOOL = {"type": "function", "function": {"name": "look", "description": "Look.", "parameters": PARAMETERS}}

TOOL_LOOPS = [[USER, CALL, RESULT], [USER, CALL, RESULT, ANSWER, USER]]
# In the order in which they apply. A template needs a rewrite if it does not take one of its samples.
SAMPLES: dict[Rewrite, list[Messages]] = {
    rewrites.without_empty_messages: [
        [USER, {**ANSWER, "content": ""}, USER],
        [{**USER, "content": ""}, ANSWER, USER],
    ],
    rewrites.join_leading_system: [[SYSTEM, SYSTEM, USER]],
    rewrites.later_system_as_user: [[SYSTEM, USER, ANSWER, SYSTEM, USER], [USER, SYSTEM]],
    rewrites.system_as_user: [[SYSTEM, USER], [SYSTEM, USER, ANSWER, USER], [SYSTEM, USER, ANSWER]],
    rewrites.calls_as_text: TOOL_LOOPS,
    rewrites.results_as_user: TOOL_LOOPS,
    rewrites.results_after_their_calls: [
        [USER, RESULT],
        [USER, ANSWER, RESULT],
        [USER, CALL],
        [USER, CALL, USER],
        [USER, CALL, RESULT, SECOND_RESULT],
    ],
    rewrites.text_beside_calls_as_reasoning: [[USER, {**CALL, **ANSWER, "reasoning_content": "Hm."}, RESULT]],
    rewrites.join_answers: [[USER, ANSWER, ANSWER, USER]],
    rewrites.user_between_assistants: [[USER, ANSWER, CALL, RESULT, ANSWER, USER]],
    rewrites.one_call_in_a_turn: [[USER, _calls("call00001", "call00002"), RESULT, SECOND_RESULT]],
    rewrites.named_results: [[USER, CALL, NAMELESS_RESULT], [USER, NAMELESS_RESULT]],
    rewrites.short_call_ids: [[USER, _calls("call_1"), _result("call_1")]],
    rewrites.assistant_after_results: [[USER, CALL, RESULT, USER]],
    rewrites.user_first: [[ANSWER, USER], [SYSTEM]],
    rewrites.join_users: [[USER, USER]],
    rewrites.with_empty_reasoning: [[USER, BARE_ANSWER, USER]],
}
TOOLS_AS_TEXT = (rewrites.calls_as_text, rewrites.results_as_user)
# What is left is a user and an assistant who speak in turn.
PLAIN_TURNS = (
    rewrites.without_empty_messages,
    rewrites.system_as_user,
    *TOOLS_AS_TEXT,
    rewrites.join_answers,
    rewrites.user_first,
    rewrites.join_users,
)


class ConversationFitter:
    def __init__(self, template: PromptTemplate | None) -> None:
        self._template = template
        self._needed: dict[bool, list[Rewrite]] = {}  # by whether tools are offered

    async def fit(self, request: Request) -> Request:
        """The request in the first form that the template takes. If there is none, the engine says why."""
        if self._template is None or not request.is_chat or self._is_known_to_fit(request):
            return request
        return await asyncio.to_thread(self._fit, request)

    def _is_known_to_fit(self, request: Request) -> bool:
        """Spares the commonest requests a thread."""
        roles = [message["role"] for message in request.fields["messages"][:3]]
        if request.offers_tools or False not in self._needed:
            return False
        takes_system = rewrites.system_as_user not in self._needed[False]
        return roles == ["user"] or (takes_system and roles == ["system", "user"])

    def _fit(self, request: Request) -> Request:
        messages = request.fields["messages"]
        needed = self._rewrites(request.offers_tools)
        if len(messages) > MOST_CHECKED_MESSAGES:
            return self._with_tools_taken(request.changed(messages=self._apply(needed, messages)))
        if self._takes(request):
            return request
        described = self._with_tools_taken(request)
        for form in self._forms(messages, needed, bool(request.fields.get("continue_final_message"))):
            fitted = described.changed(messages=form)
            if self._takes(fitted):
                return fitted
        return request

    def _with_tools_taken(self, request: Request) -> Request:
        if not request.offers_tools or self._takes(request.changed(messages=[USER])):
            return request
        return request.changed(tools=rewrites.complete_tools(request.fields["tools"]))

    def _rewrites(self, offers_tools: bool) -> list[Rewrite]:
        if offers_tools not in self._needed:
            fields = {"tools": [TOOL]} if offers_tools else {}
            needed: list[Rewrite] = []
            for rewrite, samples in SAMPLES.items():
                requests = (Request({**fields, "messages": self._apply(needed, each)}) for each in samples)
                if not all(map(self._takes, requests)):
                    needed.append(rewrite)
            self._needed[offers_tools] = needed
        return self._needed[offers_tools]

    def _forms(self, messages: Messages, needed: list[Rewrite], is_continued: bool) -> Iterator[Messages]:
        """Each changes more than the one before. The last three are for what no sample has shown."""
        yield messages
        yield self._apply(needed, messages)
        yield self._apply([each for each in SAMPLES if each in needed or each not in TOOLS_AS_TEXT], messages)
        yield self._apply(PLAIN_TURNS, messages)
        if not is_continued:
            yield rewrites.as_transcript(messages)
        elif len(messages) > 1:
            yield [*rewrites.as_transcript(messages[:-1]), messages[-1]]

    def _apply(self, steps: Sequence[Rewrite], messages: Messages) -> Messages:
        for rewrite in steps:
            if rewrite is rewrites.calls_as_text and self._template:
                messages = rewrites.calls_as_text(messages, self._template.jinja)
            else:
                messages = rewrite(messages)
        return messages

    def _takes(self, request: Request) -> bool:
        return self._template is None or takes_whole(self._template, request)


def takes_whole(template: PromptTemplate, request: Request) -> bool:
    """Whether the template renders the chat with every text and call in it.

    It may drop the model's own reasoning, and its words beside a call, as it did when the model was trained.
    """
    numbers = count()
    marked = [_marked(message, numbers) for message in request.fields["messages"]]
    try:
        prompt = template.render({**request.fields, "messages": marked})
    except TemplateRefusal:
        return False
    return len(set(MARKS.findall(prompt))) == next(numbers)


def _marked(message: Json, numbers: Iterator[int]) -> Json:
    """The message with a numbered mark in its text, or in each of its calls."""
    if message["role"] == "assistant" and message.get("tool_calls"):
        calls = []
        for call in message["tool_calls"]:
            arguments = json.dumps({"at": f"{MARK}{next(numbers)}x"})
            calls.append({**call, "function": {**call["function"], "arguments": arguments}})
        return {**message, "tool_calls": calls}
    if not message["content"]:
        return message
    mark = f"{MARK}{next(numbers)}x"
    parts = list(as_parts(message["content"]))
    for place in reversed(range(len(parts))):
        if parts[place]["type"] == "text":
            parts[place] = text_part(parts[place]["text"] + mark)
            return {**message, "content": parts}
    return {**message, "content": [*parts, text_part(mark)]}
