"""Renders events as a reply of OpenAI's Responses API."""

import time
import uuid
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from launcher.backend.api import HttpError, Json, Usage
from launcher.gateway.dialects.blocks import BlockReply
from launcher.gateway.dialects.openai import format_error

# The request's fields that a response repeats, with their defaults.
REPEATED: Json = {
    **dict.fromkeys(
        "instructions max_output_tokens previous_response_id reasoning temperature top_p".split()
    ),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "metadata": {},
    "store": True,
}
ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}


def response_of(item_id: str) -> str:
    """The id of the response that an output item belongs to, which is part of the item's own id."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class ResponsesReply(BlockReply):
    def __init__(self, model: str, body: Json, store: Callable[[Json], None]) -> None:
        self._store = store
        self._key = uuid.uuid4().hex
        self._numbers = count()
        self._items: list[Json] = []
        self._pieces: list[str] | None = None  # of the last item, while it is open
        self._logprobs: list[Any] = []
        document = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._items,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: body.get(name, default) for name, default in REPEATED.items()},
        }
        super().__init__(document)

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self.document)
        yield self._event("in_progress", response=self.document)

    def add_reasoning(self, text: str) -> Iterator[Json]:
        yield from self._open("reasoning", summary=[], content=[])
        yield self._extend("reasoning_text", text, content_index=0)

    def add_text(self, text: str, logprobs: Json) -> Iterator[Json]:
        yield from self._open("message", role="assistant", content=[])
        entries = [_with_bytes(entry) for entry in logprobs.get("content") or ()]
        self._logprobs += entries
        yield self._extend("output_text", text, content_index=0, logprobs=entries)

    def begin_call(self, call_id: str, name: str) -> Iterator[Json]:
        yield from self._close()
        yield from self._open("function_call", call_id=call_id, name=name, arguments="")

    def add_arguments(self, text: str) -> Json:
        return self._extend("function_call_arguments", text)

    def end(self, reason: str, usage: Usage, stop_text: str | None) -> Iterator[Json]:
        status = "incomplete" if reason == "length" else "completed"
        closing = list(self._close(status))
        self.document |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.generated,
            },
        }
        if self.document["store"]:
            self._store(self.document)  # before the client can name it
        yield from closing
        yield self._event(status, response=self.document)

    def fail(self, error: HttpError) -> Json:
        self.document |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        # OpenAI's SDKs raise only for an event that has the key "error".
        return {**self._event("failed", response=self.document), **format_error(error)[1]}

    def _open(self, kind: str, **fields: Any) -> Iterator[Json]:
        if self._pieces is not None and self._items[-1]["type"] == kind:
            return
        yield from self._close()
        item_id = f"{ID_PREFIXES[kind]}_{self._key}_{len(self._items)}"
        self._items.append({"id": item_id, "type": kind, "status": "in_progress", **fields})
        self._pieces = []
        self._logprobs = []
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])
        if kind in PART_TYPES:
            yield self._about_item("content_part.added", content_index=0, part=self._part(kind, ""))

    def _extend(self, name: str, text: str, **fields: Any) -> Json:
        if self._pieces is not None:
            self._pieces.append(text)
        return self._about_item(f"{name}.delta", delta=text, **fields)

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if self._pieces is None:
            return
        item = self._items[-1]
        text = "".join(self._pieces)
        self._pieces = None
        if item["type"] == "function_call":
            item["arguments"] = text or "{}"
            yield self._about_item(
                "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
            )
        else:
            part = self._part(item["type"], text)
            item["content"] = [part]
            yield self._about_item(
                f"{part['type']}.done", content_index=0, text=text, logprobs=self._logprobs
            )
            yield self._about_item("content_part.done", content_index=0, part=part)
        item["status"] = status
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _part(self, kind: str, text: str) -> Json:
        details = {"annotations": [], "logprobs": self._logprobs} if kind == "message" else {}
        return {"type": PART_TYPES[kind], "text": text, **details}

    def _about_item(self, name: str, /, **fields: Any) -> Json:
        return self._event(name, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _with_bytes(entry: Json) -> Json:
    """Add `bytes` to a log-probability. A chat may leave them out, and a response may not."""
    entry = {**entry, "bytes": entry.get("bytes") or []}
    if "top_logprobs" in entry:
        entry["top_logprobs"] = list(map(_with_bytes, entry["top_logprobs"]))
    return entry
