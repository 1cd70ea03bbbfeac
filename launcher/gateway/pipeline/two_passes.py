"""The stage that asks an engine twice for what it cannot enforce at once.

Under a schema, most engines cannot call a tool. Told that a call is required, some let prose go on without
end before it. So a first pass leaves the model free to call. If it does not, the second gives the
constrained answer, or the call that the client demands.
"""

import re
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

from launcher.backend.api import Api, Delta, Event, Events, HttpError, Request, Stage, parsed
from launcher.chat_formats.parts import tool_call
from launcher.chat_formats.tool_formats import tool_format_of
from launcher.gateway.tokens import Tokenizer

GAP_IN_A_CALL = re.compile(r'\s+[{<\[]+"?')
LONGEST_PREAMBLE = 64  # chunks of a stream's text that may still lead to a call


def needs_two_passes(request: Request, api: Api) -> bool:
    if not request.offers_tools or not request.is_constrained or "continue_final_message" in request.fields:
        return False
    return not (api.forces_calls if request.forces_tool else api.joins_tools_and_schema)


@dataclass
class TwoPasses:
    inner: Stage
    api: Api
    tokenizer: Tokenizer

    def __call__(self, request: Request) -> Events:
        return self._twice(request) if needs_two_passes(request, self.api) else self.inner(request)

    async def _twice(self, request: Request) -> Events:
        thought = ""
        has_called = has_sent_thought = False
        held: list[Event] = []  # from the first text on, until a call shows that this pass will do
        async with aclosing(parsed(self.inner(_unconstrained(request)))) as events:
            async for event in events:
                is_answering = bool(held)
                if isinstance(event, Delta):
                    thought += event.reasoning
                    has_called |= bool(event.calls)
                    is_answering |= bool(event.text) or event.finish_reason == "stop"
                held.append(event)
                if has_called or not is_answering:
                    has_sent_thought = bool(thought)
                    while held:
                        yield held.pop(0)
                elif len(held) > LONGEST_PREAMBLE:
                    break
        if not held:
            return
        async with aclosing(parsed(self.inner(await self._second_request(request, thought)))) as events:
            async for event in events:
                if isinstance(event, Delta) and has_sent_thought:
                    event.reasoning = ""
                yield event

    async def _second_request(self, request: Request, thought: str) -> Request:
        """If a call is demanded and the engine can continue a message, begin the call for the model."""
        can_begin_call = request.forces_tool and await self.tokenizer.can_continue(request)
        opener = await self._call_opener(request) if can_begin_call else None
        if opener is None:
            return request
        return _unconstrained(request).changed(tool_choice="required").continuing(opener, thought)

    async def _call_opener(self, request: Request) -> str | None:
        """The text with which this model begins a call, as a rendered conversation shows it."""
        tool = request.fields["tools"][0]
        call = tool_call("call00001", tool["function"]["name"], "{}")
        messages = [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "Done."},
        ]
        with suppress(HttpError):
            prompt = await self.tokenizer.render(Request({"messages": messages, "tools": [tool]}))
            if tool_format := tool_format_of(prompt):
                opener = tool_format.openers[0]
                # An engine may take the white space after it for a part of it, and a template trims that.
                gap = GAP_IN_A_CALL.match(prompt.rpartition(opener)[2])
                return opener + (gap[0] if gap else "")
        return None


def _unconstrained(request: Request) -> Request:
    free = request.without_constraint().changed(**request.only_named_tool, tool_choice="auto")
    return replace(free, expects_call=request.forces_tool)
