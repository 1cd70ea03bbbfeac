"""Gives one reply of a chat the same reasoning, text and tool calls, whichever engine wrote it."""

from typing import Any

from launcher.gateway.errors import HttpError
from launcher.gateway.request import Request
from launcher.gateway.upstream import Upstream
from launcher.models.templates.reasoning import UNKNOWN_REASONING
from launcher.workers.openai_api.calls import new_call_id
from launcher.workers.openai_api.reasoning import ReasoningReader

REASONING_FIELDS = ("reasoning_content", "reasoning")  # Clients read one or the other.


class ChatChoice:
    """Takes the whole reply, or each of its chunks."""

    def __init__(self, request: Request, upstream: Upstream) -> None:
        self._request, self._backend = request, upstream.backend
        self._reader = _reasoning_reader(request, upstream)
        self._is_all_answer = _continues_an_answer(request, upstream) or (
            "structured_outputs" in request.fields and not upstream.api.thinks_before_grammar
        )
        self._has_role = self._has_thought = self._has_text = False
        self._after_thought = ""  # white space, which is dropped unless more reasoning follows
        self._before_text = ""  # white space, which is dropped unless text follows without any reasoning
        self._calls: set[int] = set()

    @property
    def is_answering(self) -> bool:
        """Further text needs no change."""
        return self._has_text and (self._reader is None or self._reader.is_answering)

    def normalize(self, choice: dict[str, Any]) -> None:
        is_whole, reason = "message" in choice, choice.get("finish_reason")
        message = choice.get("message" if is_whole else "delta") or {}
        if self._has_role:  # Some engines repeat it in every chunk, and OpenAI's client would join those.
            message.pop("role", None)
        self._has_role |= bool(message.get("role"))
        thought = next(filter(None, map(message.get, REASONING_FIELDS)), "")
        text = message.get("content") or ""
        if self._is_all_answer:
            thought, text = "", thought + text
        if thought and not self._has_thought and not self._has_text:
            self._reader = None  # The engine has a parser of its own.
        if self._reader:
            thought, text = self._reader.add(text, is_whole or bool(reason))
        self._read_calls(message, is_whole)
        thought, text = self._trim_thought(thought), self._trim_text(text, is_whole or bool(reason))
        for name in REASONING_FIELDS:
            if thought or message.get(name):
                message[name] = thought or None
        if text or message.get("content") or is_whole:
            message["content"] = text or (None if self._calls else "")
        choice["message" if is_whole else "delta"] = message
        if reason == "stop" and self._calls:
            choice["finish_reason"] = "tool_calls"
        elif reason == "stop" and self._request.forces_tool and not self._request.fields.get("stop"):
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
        follows_thought = self._has_thought or bool(self._reader and self._reader.has_thought)
        if text.strip():
            self._has_text = True
            return text.lstrip() if follows_thought else text
        self._before_text = text
        return text if is_last and not follows_thought and not self._calls else ""

    def _read_calls(self, message: dict[str, Any], is_whole: bool) -> None:
        calls = message.get("tool_calls") or []
        if isinstance(calls, dict):  # Old releases of TGI stream one call, without a list.
            calls = message["tool_calls"] = [calls]
        for position, call in enumerate(calls):
            index = position if is_whole else call.get("index", position)
            if index not in self._calls:
                self._calls.add(index)
                call["id"] = call.get("id") or new_call_id()
                name, demanded = call["function"].get("name"), self._request.named_tool
                if name and demanded and name != demanded:
                    raise self._ignored_choice()

    def _ignored_choice(self) -> HttpError:
        return HttpError(502, f"{self._backend} did not follow tool_choice.", "engine_failed", "tool_choice")


def _continues_an_answer(request: Request, upstream: Upstream) -> bool:
    """An engine's parser may take the rest for a thought, since it sees no closing marker."""
    if not request.fields.get("continue_final_message"):
        return False
    begun, markers = request.fields["messages"][-1], (upstream.reasoning or UNKNOWN_REASONING).markers
    if not begun.get("content") or any(begun.get(name) for name in REASONING_FIELDS):
        return False
    return markers is None or markers.opener not in str(begun["content"])


def _reasoning_reader(request: Request, upstream: Upstream) -> ReasoningReader | None:
    reasoning, fields = upstream.reasoning or UNKNOWN_REASONING, request.fields
    if reasoning.markers is None or upstream.parses_reasoning or fields.get("continue_final_message"):
        return None
    is_open = reasoning.is_opened(fields.get("chat_template_kwargs", {}), fields["messages"])
    # An engine that knows nothing of reasoning holds the reply to its grammar from the first token.
    return ReasoningReader(reasoning.markers, is_open and not request.is_constrained)
