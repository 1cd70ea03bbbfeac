"""The stage that gives a chat the same reasoning, text and tool calls, whichever engine wrote it."""

from collections import defaultdict
from contextlib import aclosing
from dataclasses import dataclass

from launcher.backend.api import Delta, Events, HttpError, RawText, Request, Stage, expand
from launcher.chat_formats.reasoning_parser import ReasoningParser
from launcher.chat_formats.tool_parser import new_call_id
from launcher.gateway.pipeline.missed_calls import find_missed_calls
from launcher.gateway.upstream import Upstream
from launcher.models.templates.reasoning import UNKNOWN_REASONING


@dataclass
class CleanUpChat:
    inner: Stage
    upstream: Upstream

    def __call__(self, request: Request) -> Events:
        return self._clean(request) if request.is_chat else self.inner(request)

    async def _clean(self, request: Request) -> Events:
        replies: dict[int, _ChatReply] = defaultdict(lambda: _ChatReply(request, self.upstream))
        is_one_reply = request.choices == 1
        async with aclosing(self.inner(request)) as events:
            async for event in events:
                if isinstance(event, RawText) and is_one_reply and replies[0].is_answering:
                    yield event
                    continue
                for each in expand(event):
                    if isinstance(each, Delta):
                        replies[each.index].clean(each)
                    yield each


class _ChatReply:
    """The state of one reply between its deltas."""

    def __init__(self, request: Request, upstream: Upstream) -> None:
        self._request = request
        self._backend = upstream.backend
        self._tool_format = upstream.rules.tool_format
        self._parser = _reasoning_parser(request, upstream)
        self._is_all_answer = _continues_an_answer(request, upstream)
        # A grammar allows new lines after a thought, and an engine's parser leaves no sign of an empty one.
        may_think = bool(upstream.reasoning and upstream.reasoning.markers)
        self._may_begin_with_gap = may_think and request.has_constraint
        self._has_thought = self._has_text = False
        self._after_thought = ""  # white space, which is dropped unless more reasoning follows
        self._before_text = ""  # white space, which is dropped unless text follows without any reasoning
        self._calls: set[int] = set()

    @property
    def is_answering(self) -> bool:
        """Further text needs no change."""
        return self._has_text and (self._parser is None or self._parser.is_answering)

    def clean(self, delta: Delta) -> None:
        is_last = bool(delta.finish_reason) or not self._request.streams
        if self._is_all_answer:
            delta.text = delta.reasoning + delta.text
            delta.reasoning = ""
        if delta.reasoning and not self._has_thought and not self._has_text:
            self._parser = None  # The engine has a parser of its own.
        if self._parser:
            delta.reasoning, delta.text = self._parser.add(delta.text, is_last)
        if not self._request.streams:
            find_missed_calls(delta, self._request, self._tool_format)
        self._check_calls(delta)
        delta.reasoning = self._trim_thought(delta.reasoning)
        delta.text = self._trim_text(delta.text, is_last)
        if delta.finish_reason == "stop":
            if self._calls:
                delta.finish_reason = "tool_calls"
            elif self._request.forces_tool and not self._request.fields.get("stop"):
                raise self._ignored_choice()

    def _trim_thought(self, thought: str) -> str:
        thought = self._after_thought + thought if self._has_thought else thought.lstrip()
        trimmed = thought.rstrip()
        self._after_thought = thought[len(trimmed) :]
        self._has_thought |= bool(trimmed)
        return trimmed

    def _trim_text(self, text: str, is_last: bool) -> str:
        if self._has_text:
            return text
        text = self._before_text + text
        follows_thought = self._has_thought or bool(self._parser and self._parser.has_thought)
        if text.strip():
            self._has_text = True
            continues = self._request.fields.get("continue_final_message")
            is_trimmed = self._request.offers_tools and not continues  # as some engines' parsers of calls do
            if self._may_begin_with_gap and not continues:
                text = text.lstrip("\n")
            return text.lstrip() if follows_thought or is_trimmed else text
        self._before_text = text
        return text if is_last and not follows_thought and not self._calls else ""

    def _check_calls(self, delta: Delta) -> None:
        """Give each new call an id, and check that it is to the tool that the client named."""
        for call in delta.calls:
            if call["index"] not in self._calls:
                self._calls.add(call["index"])
                call["id"] = call.get("id") or new_call_id()
                name = call["function"].get("name")
                if name and self._request.named_tool not in (None, name):
                    raise self._ignored_choice()

    def _ignored_choice(self) -> HttpError:
        return HttpError(502, f"{self._backend} did not follow tool_choice.", "engine_failed", "tool_choice")


def _continues_an_answer(request: Request, upstream: Upstream) -> bool:
    """Whether the reply continues an answer. An engine sees no closing marker, and may call it reasoning."""
    if not request.fields.get("continue_final_message"):
        return False
    begun = request.fields["messages"][-1]
    if not begun.get("content") or begun.get("reasoning_content"):
        return False
    markers = (upstream.reasoning or UNKNOWN_REASONING).markers
    return markers is None or markers.opener not in str(begun["content"])


def _reasoning_parser(request: Request, upstream: Upstream) -> ReasoningParser | None:
    reasoning = upstream.reasoning or UNKNOWN_REASONING
    if reasoning.markers is None or upstream.parses_reasoning or request.fields.get("continue_final_message"):
        return None
    is_open = reasoning.is_opened(request.fields.get("chat_template_kwargs", {}), request.fields["messages"])
    # An engine that knows nothing of reasoning holds the reply to its grammar from the first token.
    return ReasoningParser(reasoning.markers, is_open and not request.is_constrained)
