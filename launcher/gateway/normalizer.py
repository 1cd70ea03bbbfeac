"""Rewrites an engine's replies into OpenAI's form."""

import re
from collections import defaultdict
from typing import Any

from launcher.gateway.chat_choice import ChatChoice
from launcher.gateway.errors import HttpError, cut_short, parse_reply
from launcher.gateway.request import Request
from launcher.gateway.streams import event, payloads
from launcher.gateway.upstream import Upstream
from launcher.workers.openai_api.text import MarkerSearch

# Inside a JSON string a quote is escaped, so generated text cannot match these.
NEEDS_PARSING = re.compile(
    rb'"(?:usage": ?\{|error": ?["{]|(?:finish_reason|role|reasoning(?:_content)?)": ?"|tool_calls": ?[\[{])'
    rb"|^data: ?\[DONE\]",
    re.M,
)
FAILED_REASONS = ("error", "abort")


class ResponseNormalizer:
    def __init__(self, request: Request, upstream: Upstream, name: str) -> None:
        fields, stops = request.fields, request.fields.get("stop", ())
        self._request, self._upstream, self._name = request, upstream, name
        self._end_token_reason = upstream.api.end_token_reason if request.streams else None
        # The text-generation client names the model "tgi", and needs more keys.
        self._for_tgi_client = fields.get("model") == "tgi"
        self._trims = (
            upstream.api.keeps_stop_text and bool(stops) and not fields.get("include_stop_str_in_output")
        )
        self._stops: dict[int, MarkerSearch] = defaultdict(lambda: MarkerSearch(stops))
        self._chats: dict[int, ChatChoice] = defaultdict(lambda: ChatChoice(request, upstream))
        self._rewrites_all = self._for_tgi_client or self._trims or {"prompt", "logprobs"} <= fields.keys()
        self._passes_text = False
        self._has_finished = False
        self._error: HttpError | None = None
        self.usage: Any = None

    def whole(self, document: dict[str, Any]) -> dict[str, Any]:
        self._normalize(document)
        return document

    def events(self, events: bytes) -> bytes:
        """Up to an error, if they hold one."""
        if self._passes_text and not NEEDS_PARSING.search(events):
            return events
        normalized = []
        for payload in payloads(events):
            if payload == b"[DONE]":
                self._has_finished = True
                continue
            try:
                self._normalize(document := parse_reply(payload))
            except HttpError as error:
                self._error = error
                break
            if not self._request.wants_usage:
                document.pop("usage", None)
            if document.get("choices") or document.get("usage"):
                normalized.append(event(document))
        return b"".join(normalized)

    def raise_error(self) -> None:
        if self._error:
            raise self._error

    def require_end(self) -> None:
        if not self._has_finished:
            raise cut_short()

    def _normalize(self, document: dict[str, Any]) -> None:
        if document.get("error"):
            raise HttpError.from_stream(document)
        self.usage = document.get("usage") or self.usage
        if document.get("model", self._name) != self._name:
            self._rewrites_all = True
            document["model"] = self._name
        for choice in document.get("choices") or ():
            self._normalize_choice(choice)
        if self._for_tgi_client:
            document["system_fingerprint"] = document.get("system_fingerprint") or self._upstream.backend
        is_answering = not self._request.is_chat or (
            self._request.choices == 1 and self._chats[0].is_answering
        )
        self._passes_text = is_answering and not self._rewrites_all

    def _normalize_choice(self, choice: dict[str, Any]) -> None:
        if "text" in choice:
            normalize_completion(choice, self._end_token_reason)
        if reason := choice.get("finish_reason"):
            self._has_finished = True
            choice["finish_reason"] = self._upstream.api.finish_reasons.get(reason, reason)
            if reason in FAILED_REASONS:
                text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get(
                    "content"
                )
                raise HttpError.from_stream({"error": text or "The engine aborted the request."})
        if self._trims:
            self._trim(choice)
        if self._request.is_chat:
            self._chats[choice.get("index", 0)].normalize(choice)
        if self._for_tgi_client:
            choice.setdefault("logprobs", None)
            if "delta" in choice:
                choice["delta"] = {"role": "assistant", "tool_calls": None, **choice["delta"]}

    def _trim(self, choice: dict[str, Any]) -> None:
        key = "text" if "text" in choice else "content"
        holder = choice if "text" in choice else choice.get("delta") or choice.get("message") or {}
        search = self._stops[choice.get("index", 0)]
        text = search.add(holder.get(key) or "")
        if choice.get("finish_reason") and not search.found:
            text += search.held
        if text or holder.get(key):
            holder[key] = text


def normalize_completion(choice: dict[str, Any], end_token_reason: str | None) -> None:
    """Drops an end token that came as text, and reshapes log-probabilities that came as a chat's."""
    if end_token_reason and choice.get("finish_reason") == end_token_reason:
        choice["text"] = ""
    if "content" in (choice.get("logprobs") or {}):
        entries = choice["logprobs"]["content"] or []
        alternatives = (entry.get("top_logprobs") or () for entry in entries)
        choice["logprobs"] = {
            "tokens": [entry.get("token") for entry in entries],
            "token_ids": [entry.get("id", -1) for entry in entries],
            "token_logprobs": [entry.get("logprob") for entry in entries],
            "top_logprobs": [{top["token"]: top["logprob"] for top in tops} for tops in alternatives],
        }
