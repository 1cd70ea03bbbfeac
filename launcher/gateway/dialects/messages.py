"""Anthropic's Messages."""

import json
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace

from aiohttp import web

from launcher.gateway.dialects.messages_request import as_chat
from launcher.gateway.errors import HttpError
from launcher.gateway.events import Arguments, End, Event, Reasoning, Text, ToolCall, reply_events
from launcher.gateway.proxy import Exchange
from launcher.gateway.request import Json, Request
from launcher.gateway.routing import exchange_for
from launcher.gateway.streams import named_event, send_stream

PATH = "/v1/messages"
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
SIGNATURE = "unsigned"  # Some clients do not send back a thought that has none.

routes = web.RouteTableDef()


@routes.post(PATH)
async def create(request: web.Request) -> web.StreamResponse:
    async with exchange_for(request) as exchange:
        asked, message = exchange.request(as_chat(exchange.body)), _Message(exchange.generator.name)
        async with aclosing(_events(exchange, asked)) as events:
            if asked.streams:
                rendered = (b"".join(map(named_event, message.add(found))) async for found in events)
                return await send_stream(request, rendered, lambda error: named_event(word_error(error)))
            async for found in events:
                list(message.add(found))
    return web.json_response(message.document)


@routes.post(f"{PATH}/count_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    async with exchange_for(request) as exchange:
        count = await exchange.generator.count_prompt(exchange.request(as_chat(exchange.body)))
    return web.json_response({"input_tokens": count})


def word_error(error: HttpError) -> Json:
    kind = ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    details = {"type": kind, "message": error.message, "param": error.param, "code": error.code}
    return {"type": "error", "error": details}


def _events(exchange: Exchange, request: Request) -> AsyncGenerator[Event, None]:
    # Unless it streams, llama.cpp repeats the beginning that the client wrote.
    if request.fields.get("continue_final_message"):
        request = request.changed(stream=True)
    return reply_events(exchange.generator, replace(request, names_stop=True))


class _Message:
    """Builds the reply, and gives the stream's events for each step."""

    def __init__(self, model: str) -> None:
        self._blocks: list[Json] = []
        self._pieces: list[str] | None = None  # of the last block, while it is open
        self._has_begun = False
        self.document: Json = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }

    def add(self, found: Event) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield {"type": "message_start", "message": self.document}
        match found:
            case Text(text):
                yield from self._open({"type": "text", "text": ""})
                yield self._extend("text_delta", "text", text)
            case Reasoning(text):
                yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
                yield self._extend("thinking_delta", "thinking", text)
            case ToolCall(call_id, name):
                yield from self._close()
                yield from self._open({"type": "tool_use", "id": call_id, "name": name, "input": {}})
            case Arguments(text):
                yield self._extend("input_json_delta", "partial_json", text)
            case End(reason, usage, stop_text):
                yield from self._close()
                stop_reason = "stop_sequence" if stop_text else STOP_REASONS.get(reason, "end_turn")
                ending = {"stop_reason": stop_reason, "stop_sequence": stop_text}
                counts = {
                    "input_tokens": usage.prompt - usage.cached,
                    "cache_read_input_tokens": usage.cached,
                    "output_tokens": usage.generated,
                }
                self.document |= {**ending, "usage": counts}
                yield {"type": "message_delta", "delta": ending, "usage": counts}
                yield {"type": "message_stop"}

    def _open(self, block: Json) -> Iterator[Json]:
        if self._pieces is None or self._blocks[-1]["type"] != block["type"]:
            yield from self._close()
            self._blocks.append(block)
            self._pieces = []
            yield self._about_block("start", content_block=block)

    def _extend(self, kind: str, key: str, text: str) -> Json:
        if self._pieces is not None:
            self._pieces.append(text)
        return self._about_block("delta", delta={"type": kind, key: text})

    def _close(self) -> Iterator[Json]:
        if self._pieces is None:
            return
        block, text, self._pieces = self._blocks[-1], "".join(self._pieces), None
        if block["type"] == "tool_use":
            with suppress(ValueError, TypeError):  # max_tokens can cut a call short.
                block["input"] = dict(json.loads(text))
        else:
            block[block["type"]] = text
        if block["type"] == "thinking":
            block["signature"] = SIGNATURE
            yield self._about_block("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        yield self._about_block("stop")

    def _about_block(self, step: str, **fields: Json) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._blocks) - 1, **fields}
