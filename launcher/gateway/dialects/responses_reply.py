"""Renders events as a reply of OpenAI's Responses API."""

import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator
from itertools import count
from typing import Any

from launcher.backend.api import HttpError, Json, Usage
from launcher.backend.api.http_error import CONTEXT_FULL
from launcher.gateway.dialects.blocks import BlockKind, BlockReply
from launcher.gateway.dialects.client_tools import ClientTool, ClientTools
from launcher.gateway.dialects.openai import format_error
from launcher.gateway.dialects.responses_tools import call_item
from launcher.gateway.http import replica_tag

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
ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
NAMED_TOOLS = ("function", "custom")  # An item of another type is announced once its arguments are whole.
PART_TYPES = {"text": "output_text", "reasoning": "reasoning_text"}


def response_of(item_id: str) -> str:
    """The id of the response that an output item belongs to, which is part of the item's own id."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class ResponsesReply(BlockReply):
    def __init__(self, model: str, body: Json, tools: ClientTools, store: Callable[[Json], None]) -> None:
        self._tools = tools
        self._called = ClientTool("")  # by the open block
        self._store = store
        self._key = replica_tag.TAG + uuid.uuid4().hex
        self._numbers = count()
        self._items: list[Json] = []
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

    def open_block(self, kind: BlockKind, call_id: str, name: str) -> Iterator[Json]:
        self._called = self._tools.called(name)
        empty: dict[BlockKind, Json] = {
            "reasoning": {"type": "reasoning", "summary": [], "content": []},
            "text": {"type": "message", "role": "assistant", "content": []},
            "call": {"call_id": call_id, **call_item(self._called, "")},
        }
        item_id = f"{ID_PREFIXES[kind]}_{self._key}_{len(self._items)}"
        self._items.append({"id": item_id, "status": "in_progress", **empty[kind]})
        self._logprobs = []
        if kind != "call" or self._called.kind in NAMED_TOOLS:
            yield self._item_event("added")
        if kind in PART_TYPES:
            yield self._about_item("content_part.added", content_index=0, part=self._part(kind, ""))

    def extend_block(self, kind: BlockKind, text: str, logprobs: Json | None) -> Iterator[Json]:
        if kind == "text":
            entries = [_with_bytes(entry) for entry in (logprobs or {}).get("content") or ()]
            self._logprobs += entries
            yield self._about_item("output_text.delta", delta=text, content_index=0, logprobs=entries)
        elif kind == "reasoning":
            yield self._about_item("reasoning_text.delta", delta=text, content_index=0)
        elif self._called.kind == "function":
            yield self._about_item("function_call_arguments.delta", delta=text)

    def close_block(self, kind: BlockKind, text: str, is_cut_short: bool) -> Iterator[Json]:
        if kind == "call":
            yield from self._close_call(text or "{}")
        else:
            part = self._part(kind, text)
            self._items[-1]["content"] = [part]
            done = f"{PART_TYPES[kind]}.done"
            yield self._about_item(done, content_index=0, text=text, logprobs=self._logprobs)
            yield self._about_item("content_part.done", content_index=0, part=part)
        self._items[-1]["status"] = "incomplete" if is_cut_short else "completed"
        yield self._item_event("done")

    def _close_call(self, arguments: str) -> Iterator[Json]:
        """Only a function's arguments have been streamed. Other calls need theirs whole, to translate."""
        begun = {key: self._items[-1][key] for key in ("id", "status", "call_id")}
        item = self._items[-1] = {**begun, **call_item(self._called, arguments)}
        if self._called.kind == "function":
            yield self._about_item("function_call_arguments.done", name=item["name"], arguments=arguments)
        elif self._called.kind == "custom":
            yield self._about_item("custom_tool_call_input.delta", delta=item["input"])
            yield self._about_item("custom_tool_call_input.done", input=item["input"])
        else:
            yield self._item_event("added")

    def end(self, reason: str, usage: Usage, stop_text: str | None) -> Iterator[Json]:
        status = "incomplete" if reason == "length" else "completed"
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
        yield self._event(status, response=self.document)

    async def refuse(self, error: HttpError) -> AsyncGenerator[Json, None]:
        """A stream that only fails."""
        for document in self.begin():
            yield document
        yield self.fail(error)

    def fail(self, error: HttpError) -> Json:
        code = CONTEXT_FULL if error.code == CONTEXT_FULL else "server_error"
        self.document |= {"status": "failed", "error": {"code": code, "message": error.message}}
        # OpenAI's SDKs raise only for an event that has the key "error".
        return {**self._event("failed", response=self.document), **format_error(error)[1]}

    def _part(self, kind: str, text: str) -> Json:
        details = {"annotations": [], "logprobs": self._logprobs} if kind == "text" else {}
        return {"type": PART_TYPES[kind], "text": text, **details}

    def _item_event(self, step: str) -> Json:
        return self._event(f"output_item.{step}", output_index=len(self._items) - 1, item=self._items[-1])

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
