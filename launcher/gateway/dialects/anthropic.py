"""Anthropic's Messages."""

import json
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from aiohttp import web

from launcher.backend.api import HttpError, Json, Usage
from launcher.gateway.dialects.anthropic_request import as_chat
from launcher.gateway.dialects.blocks import BlockReply
from launcher.gateway.http.dialect import Dialect, named_sse_event
from launcher.gateway.routing import exchange_for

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


def format_error(error: HttpError) -> tuple[int, Json]:
    kind = ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    details = {"type": kind, "message": error.message, "param": error.param, "code": error.code}
    return error.status, {"type": "error", "error": details}


routes = web.RouteTableDef()
DIALECT = Dialect(routes, format_error, named_sse_event)


@routes.post(PATH)
async def create(request: web.Request) -> web.StreamResponse:
    async with exchange_for(request) as exchange:
        asked = exchange.request(as_chat(exchange.body))
        streams = asked.streams
        if asked.fields.get("continue_final_message"):  # Some engines repeat the prefill unless they stream.
            asked = asked.changed(stream=True)
        events = exchange.generate_with_usage(replace(asked, names_stop=True))
        reply = AnthropicReply(exchange.proxy.name)
        if streams:
            return await DIALECT.stream(request, reply.stream(events))
        return web.json_response(await reply.whole(events))


@routes.post(f"{PATH}/count_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    async with exchange_for(request) as exchange:
        count = await exchange.pipeline.count_prompt(exchange.request(as_chat(exchange.body)))
    return web.json_response({"input_tokens": count})


class AnthropicReply(BlockReply):
    def __init__(self, model: str) -> None:
        self._blocks: list[Json] = []
        self._pieces: list[str] | None = None  # of the last block, while it is open
        document = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }
        super().__init__(document)

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.document}

    def add_reasoning(self, text: str) -> Iterator[Json]:
        yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
        yield self._extend("thinking_delta", "thinking", text)

    def add_text(self, text: str, logprobs: Json) -> Iterator[Json]:
        yield from self._open({"type": "text", "text": ""})
        yield self._extend("text_delta", "text", text)

    def begin_call(self, call_id: str, name: str) -> Iterator[Json]:
        yield from self._close()
        yield from self._open({"type": "tool_use", "id": call_id, "name": name, "input": {}})

    def add_arguments(self, text: str) -> Json:
        return self._extend("input_json_delta", "partial_json", text)

    def end(self, reason: str, usage: Usage, stop_text: str | None) -> Iterator[Json]:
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
        block = self._blocks[-1]
        text = "".join(self._pieces)
        self._pieces = None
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
