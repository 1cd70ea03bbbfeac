"""Anthropic's Messages."""

import json
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from aiohttp import web

from launcher.backend.api import HttpError, Json, Usage
from launcher.gateway.dialects.anthropic_request import as_chat
from launcher.gateway.dialects.blocks import BlockKind, BlockReply
from launcher.gateway.dialects.openai import ERROR_TYPES as OPENAI_ERROR_TYPES
from launcher.gateway.http.dialect import Dialect, named_sse_event
from launcher.gateway.routing import exchange_for

PATH = "/v1/messages"
ERROR_TYPES = {**OPENAI_ERROR_TYPES, 404: "not_found_error", 413: "request_too_large"}
STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
# For each kind of block: the type of its deltas, and their field.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
SIGNATURE = "unsigned"  # Some clients do not send back a thought that has none.


def format_error(error: HttpError) -> tuple[int, Json]:
    kind = ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    details = {"type": kind, "message": error.message, "param": error.param, "code": error.code}
    return error.status, {"type": "error", "error": details}


routes = web.RouteTableDef()
DIALECT = Dialect(routes, format_error, named_sse_event)


@routes.post(PATH)
async def create(request: web.Request) -> web.StreamResponse:
    async with exchange_for(request, streams_in=DIALECT) as exchange:
        asked = await exchange.parse_request(as_chat(exchange.body))
        streams = asked.streams
        if asked.fields.get("continue_final_message"):  # Some engines repeat the prefill unless they stream.
            asked = asked.changed(stream=True)
        events = exchange.generate_with_usage(replace(asked, needs_stop_text=True))
        reply = AnthropicReply(exchange.proxy.name, exchange.pipeline.upstream.context)
        if streams:
            return await DIALECT.stream(request, reply.stream(events))
        return web.json_response(await reply.whole(events))


@routes.post(f"{PATH}/count_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    async with exchange_for(request) as exchange:
        count = await exchange.pipeline.count_prompt(await exchange.parse_request(as_chat(exchange.body)))
    return web.json_response({"input_tokens": count})


class AnthropicReply(BlockReply):
    def __init__(self, model: str, context: int | None) -> None:
        self._context = context
        self._blocks: list[Json] = []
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

    def open_block(self, kind: BlockKind, call_id: str, name: str) -> Iterator[Json]:
        empty: dict[BlockKind, Json] = {
            "reasoning": {"type": "thinking", "thinking": "", "signature": ""},
            "text": {"type": "text", "text": ""},
            "call": {"type": "tool_use", "id": call_id, "name": name, "input": {}},
        }
        self._blocks.append(empty[kind])
        yield self._about_block("start", content_block=empty[kind])

    def extend_block(self, kind: BlockKind, text: str, logprobs: Json | None) -> Iterator[Json]:
        delta_type, field = DELTAS[kind]
        yield self._about_block("delta", delta={"type": delta_type, field: text})

    def close_block(self, kind: BlockKind, text: str, is_cut_short: bool) -> Iterator[Json]:
        block = self._blocks[-1]
        if kind == "call":
            with suppress(ValueError, TypeError):  # max_tokens can cut a call short.
                block["input"] = dict(json.loads(text))
        else:
            block[block["type"]] = text
        if kind == "reasoning":
            block["signature"] = SIGNATURE
            yield self._about_block("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        yield self._about_block("stop")

    def end(self, reason: str, usage: Usage, stop_text: str | None) -> Iterator[Json]:
        stop_reason = "stop_sequence" if stop_text else STOP_REASONS.get(reason, "end_turn")
        if reason == "length" and self._context and usage.prompt + usage.generated >= self._context:
            stop_reason = "model_context_window_exceeded"
        ending = {"stop_reason": stop_reason, "stop_sequence": stop_text}
        counts = {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "output_tokens": usage.generated,
        }
        self.document |= {**ending, "usage": counts}
        yield {"type": "message_delta", "delta": ending, "usage": counts}
        yield {"type": "message_stop"}

    def _about_block(self, step: str, **fields: Json) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._blocks) - 1, **fields}
