"""Rewrites an engine's replies into OpenAI's form."""

import json
import re
from collections import defaultdict
from typing import Any

from launcher.gateway.errors import HttpError
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.streams import event, payloads
from launcher.gateway.upstream import Upstream
from launcher.workers.openai_api.text import MarkerSearch

# Inside a JSON string a quote is escaped, so generated text cannot match these.
NEEDS_PARSING = re.compile(rb'"usage": ?\{|"error": ?["{]|"finish_reason": ?"|^data: ?\[DONE\]', re.M)
DONE = b"data: [DONE]\n\n"


class ResponseNormalizer:
    def __init__(
        self, proxy: EngineProxy, upstream: Upstream, asked: dict[str, Any], stops: list[str]
    ) -> None:
        self._proxy, self._upstream = proxy, upstream
        options = asked.get("stream_options")
        self._end_token_reason = upstream.api.end_token_reason if asked.get("stream") else None
        self._wants_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        # The text-generation client names the model "tgi", needs more keys, and fails on [DONE].
        self._for_tgi_client = asked.get("model") == "tgi"
        self._trims = upstream.api.keeps_stop_text and bool(stops)
        self._stops: dict[int, MarkerSearch] = defaultdict(lambda: MarkerSearch(stops))
        self._rewrites_all = self._for_tgi_client or self._trims or {"prompt", "logprobs"} <= asked.keys()
        self._has_begun = False
        self._has_finished = False
        self._usage: Any = None
        self._error: HttpError | None = None

    def whole(self, data: bytes) -> dict[str, Any]:
        document = self._normalize(data)
        if self._error:
            raise self._error
        self._proxy.metrics.count_usage(self._usage)
        return document

    def events(self, events: bytes) -> bytes:
        if self._error:
            return b""
        if self._has_begun and not self._rewrites_all and not NEEDS_PARSING.search(events):
            return events
        normalized = []
        for payload in payloads(events):
            if payload == b"[DONE]":
                self._has_finished = True
                continue
            document = self._normalize(payload)
            if self._error:
                break
            if not self._wants_usage:
                document.pop("usage", None)
            if document.get("choices") or document.get("usage"):
                normalized.append(event(document))
        return b"".join(normalized)

    def ending(self) -> bytes:
        self._proxy.metrics.count_usage(self._usage)
        if self._error or not self._has_finished:
            raise self._error or HttpError(
                503, "The engine stopped in the middle of its reply.", "engine_failed"
            )
        return b"" if self._for_tgi_client else DONE

    def _normalize(self, data: bytes) -> dict[str, Any]:
        try:
            document = dict(json.loads(data))
        except (ValueError, TypeError) as error:
            raise HttpError(502, "The engine's reply is not a JSON object.", "engine_failed") from error
        if document.get("error"):
            self._error = HttpError.from_stream(document)
        self._usage = document.get("usage") or self._usage
        self._has_begun = True
        if document.get("model", self._proxy.name) != self._proxy.name:
            self._rewrites_all = True
            document["model"] = self._proxy.name
        for choice in document.get("choices") or ():
            self._normalize_choice(choice)
        if self._for_tgi_client:
            document["system_fingerprint"] = document.get("system_fingerprint") or self._upstream.backend
        return document

    def _normalize_choice(self, choice: dict[str, Any]) -> None:
        if "text" in choice:
            normalize_completion(choice, self._end_token_reason)
        if reason := choice.get("finish_reason"):
            self._has_finished = True
            choice["finish_reason"] = self._upstream.api.finish_reasons.get(reason, reason)
            if reason in ("error", "abort"):
                text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get(
                    "content"
                )
                self._error = HttpError.from_stream({"error": text or "The engine aborted the request."})
        if self._for_tgi_client:
            choice.setdefault("logprobs", None)
            if "delta" in choice:
                choice["delta"] = {"role": "assistant", "tool_calls": None, **choice["delta"]}
        if self._trims:
            self._trim(choice)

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
