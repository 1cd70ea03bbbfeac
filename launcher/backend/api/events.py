"""The events that an engine's reply is parsed into, whether it is streamed or whole."""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from launcher.backend.api.http_error import HttpError, parse_reply
from launcher.backend.api.request import Json
from launcher.chat_formats.tool_parser import join_calls

FAILED_REASONS = ("error", "abort")  # finish reasons by which an engine reports a failure


@dataclass(slots=True)
class Delta:
    """The next piece of one reply. A reply that the engine did not stream is a single delta."""

    index: int  # which of the request's replies
    text: str
    reasoning: str
    calls: list[Json]  # pieces of tool calls, as OpenAI streams them
    logprobs: Json | None  # in OpenAI's form
    finish_reason: str | None
    # What the engine sent, from which a client gets the fields that Stoker does not know.
    message: Json
    choice: Json
    envelope: Json  # the top level of its JSON, without `choices` and `usage`
    stop_text: str | None = None  # the stop string that ended the reply, if the gateway found it


@dataclass(slots=True)
class Usage:
    """The token counts of a request, so far. A later event replaces an earlier one."""

    prompt: int = 0
    generated: int = 0
    cached: int = 0
    reasoning: int = 0
    reported: Json = field(default_factory=dict)  # OpenAI's `usage`
    envelope: Json = field(default_factory=dict)  # as in `Delta`

    @classmethod
    def read(cls, reported: Any, envelope: Json) -> "Usage":
        """Parse OpenAI's `usage`. What is missing, or is not a count, is zero."""
        if not isinstance(reported, dict):
            reported = {}
        cached = _count(reported.get("prompt_tokens_details"), "cached_tokens")
        reasoning = _count(reported.get("completion_tokens_details"), "reasoning_tokens")
        prompt = _count(reported, "prompt_tokens")
        return cls(prompt, _count(reported, "completion_tokens"), cached, reasoning, reported, envelope)

    @classmethod
    def total(cls, usages: Mapping[int, "Usage"], replies_to_each: int, envelope: Json) -> "Usage":
        """Add up a request's numbered parts. A prompt counts once, however many replies it gets."""
        firsts = [usage for number, usage in usages.items() if number % replies_to_each == 0]
        generated = sum(usage.generated for usage in usages.values())
        counts = cls.of(sum(usage.prompt for usage in firsts), generated, envelope).reported
        details = {"cached_tokens": sum(usage.cached for usage in firsts)}
        return cls.read({**counts, "prompt_tokens_details": details}, envelope)

    @classmethod
    def of(cls, prompt: int, generated: int, envelope: Json) -> "Usage":
        """For counts that a stage has worked out itself."""
        counts = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        return cls.read(counts, envelope)


@dataclass
class RawText:
    """Stream chunks that hold only more text, left as bytes so that they can be passed on unparsed."""

    data: bytes  # server-sent events

    @cached_property
    def events(self) -> "list[Delta | Usage]":
        return [event for payload in payloads(self.data) for event in read_events(payload)]


Event = Delta | Usage | RawText
Events = AsyncGenerator[Event, None]


def expand(event: Event) -> list[Delta | Usage]:
    """The event itself, or the events that a `RawText` holds."""
    return event.events if isinstance(event, RawText) else [event]


async def parsed(events: Events) -> AsyncGenerator[Delta | Usage, None]:
    """The same events with each `RawText` parsed, for a stage that reads or changes text."""
    async with aclosing(events):
        async for event in events:
            for each in expand(event):
                yield each


async def edit_deltas(events: Events, edit: Callable[[Delta], None]) -> Events:
    """The same events, parsed, after `edit` has changed each `Delta` in place."""
    async with aclosing(parsed(events)) as source:
        async for event in source:
            if isinstance(event, Delta):
                edit(event)
            yield event


def join_deltas(deltas: list[Delta]) -> Delta:
    """One delta for a whole reply. A completion's log-probabilities must come in one already."""
    if len(deltas) == 1:
        return deltas[0]
    entries = [entry for delta in deltas for entry in (delta.logprobs or {}).get("content") or ()]
    calls = join_calls([call for delta in deltas for call in delta.calls])
    return replace(
        next((delta for delta in deltas if delta.finish_reason), deltas[-1]),
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        calls=[{**call, "index": index} for index, call in enumerate(calls)],
        logprobs={"content": entries} if entries else None,
    )


def payloads(data: bytes) -> Iterator[bytes]:
    """The data of each server-sent event."""
    return (line[5:].strip() for line in data.split(b"\n") if line.startswith(b"data:"))


def read_events(data: bytes) -> Iterator[Delta | Usage]:
    """Parse a whole reply, or one chunk of a stream. Raises HttpError if that reports a failure."""
    envelope = parse_reply(data)
    if envelope.get("error"):
        raise HttpError.from_stream(envelope)
    usage = envelope.pop("usage", None)
    for choice in envelope.pop("choices", None) or ():
        yield _read_delta(choice, envelope)
    if usage:
        yield Usage.read(usage, envelope)


def _read_delta(choice: Json, envelope: Json) -> Delta:
    streamed = choice.pop("delta", None)
    message = choice.pop("message", None) or streamed or {}
    text = choice.get("text") or message.get("content") or ""
    reason = choice.get("finish_reason")
    if reason in FAILED_REASONS:
        raise HttpError.from_stream({"error": text or "The engine aborted the request."})
    calls = message.get("tool_calls") or []
    if isinstance(calls, dict):  # Some engines stream one call, without a list.
        calls = [calls]
    for position, call in enumerate(calls):
        call["index"] = call.get("index", position) if streamed else position
    logprobs = choice.get("logprobs")
    if logprobs and "text" in choice:
        logprobs = completion_logprobs(logprobs)
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    return Delta(choice.get("index", 0), text, reasoning, calls, logprobs, reason, message, choice, envelope)


def completion_logprobs(logprobs: Json) -> Json:
    """A completion's log-probabilities in OpenAI's form. Some engines send them in a chat's form."""
    if "content" not in logprobs:
        return logprobs
    entries = logprobs["content"] or []
    alternatives = (entry.get("top_logprobs") or () for entry in entries)
    return {
        "tokens": [entry.get("token") for entry in entries],
        "token_ids": [entry.get("id", -1) for entry in entries],
        "token_logprobs": [entry.get("logprob") for entry in entries],
        "top_logprobs": [{top["token"]: top["logprob"] for top in tops} for tops in alternatives],
    }


def _count(counts: Any, name: str) -> int:
    count = counts.get(name) if isinstance(counts, dict) else None
    return max(0, count) if isinstance(count, int) else 0
