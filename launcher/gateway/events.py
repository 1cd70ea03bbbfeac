"""One reply as a stream of events, from which each dialect renders its own. A failure is an HttpError."""

import json
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from launcher.gateway.generator import Generator
from launcher.gateway.request import Request
from launcher.gateway.stops import answer_stops
from launcher.gateway.usage import Usage, read_usage


@dataclass(frozen=True)
class Text:
    text: str
    logprobs: Mapping[str, Any] = field(default_factory=dict)  # in OpenAI's shape
    is_last: bool = False


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str


@dataclass(frozen=True)
class Arguments:
    """More of the last call's JSON."""

    text: str


@dataclass(frozen=True)
class End:
    reason: str  # stop, length or tool_calls
    usage: Usage
    stop_text: str | None = None


Event = Text | Reasoning | ToolCall | Arguments | End


async def reply_events(generator: Generator, request: Request) -> AsyncGenerator[Event, None]:
    """The last is always an End."""
    reason, usage, calls = "stop", Usage(), set[int]()
    stops, stop_text = answer_stops(request, generator.upstream), None
    if request.streams:
        request = request.changed(stream_options={"include_usage": True})
    async with aclosing(generator.documents(request)) as documents:
        async for document in documents:
            usage = read_usage(document["usage"]) if document.get("usage") else usage
            for choice in (document.get("choices") or ())[:1]:
                reason = choice.get("finish_reason") or reason
                if choice.get("stop_reason") in stops:
                    stop_text = choice["stop_reason"]
                for found in _events(choice, calls):
                    yield found
    yield End(reason, usage, stop_text)


def _events(choice: Mapping[str, Any], calls: set[int]) -> Iterator[Event]:
    message = choice.get("delta") or choice.get("message") or {}
    if thought := message.get("reasoning_content"):
        yield Reasoning(thought)
    text, logprobs = choice.get("text") or message.get("content") or "", choice.get("logprobs") or {}
    if text or logprobs.get("token_logprobs"):
        yield Text(text, logprobs, bool(choice.get("finish_reason")))
    for position, call in enumerate(message.get("tool_calls") or ()):
        function = call.get("function") or {}
        if (index := call.get("index", position)) not in calls:
            calls.add(index)
            yield ToolCall(call["id"], function.get("name") or "")
        if arguments := function.get("arguments"):
            yield Arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
