"""/api/chat and /api/generate."""

import time
from dataclasses import replace
from functools import partial

from aiohttp import web

from launcher.backend.api import HttpError, Json
from launcher.gateway.dialects.ollama.keep_alive import apply_keep_alive
from launcher.gateway.dialects.ollama.options import Options
from launcher.gateway.dialects.ollama.reply import Piece, Reply, document
from launcher.gateway.dialects.ollama.request import read_chat, read_generate
from launcher.gateway.dialects.ollama.truncation import truncated
from launcher.gateway.dialects.ollama.wire import dialect_of, json_line, name_in_reply
from launcher.gateway.pipeline.missed_calls import find_missed_calls
from launcher.gateway.proxy import EngineProxy, Exchange
from launcher.gateway.routing import Routed, route
from launcher.gateway.upstream import Upstream
from launcher.models.templates.reasoning import EFFORT

CHAT = "/api/chat"
GENERATE = "/api/generate"


def _heartbeat(path: str, body: Json) -> bytes | None:
    """An empty chunk, since some clients parse every line."""
    if not body.get("stream", True):
        return None
    return json_line(document(body.get("model", ""), path == CHAT, Piece()))


routes = web.RouteTableDef()
DIALECT = replace(dialect_of(routes), heartbeat=_heartbeat)


@routes.post(CHAT)
@routes.post(GENERATE)
async def generate(request: web.Request) -> web.StreamResponse:
    """What can be refused without the model is refused first, so that it makes no other model leave."""
    arrived = time.monotonic_ns()
    is_chat = request.path == CHAT
    async with route(request, task=None) as routed:  # An empty request also unloads a model that embeds.
        body = routed.body
        proxy = routed.proxy
        fields = read_chat(body) if is_chat else read_generate(body)
        options = Options.read(body)
        if body.get("think"):
            _require_thinking(proxy)
        if fields is None:
            reason = await _load_or_unload(routed)
            return web.json_response(document(name_in_reply(body, proxy), is_chat, Piece(), reason))
        proxy.require_task("generate")
        apply_keep_alive(body, proxy)
        async with routed.exchange(streams_in=DIALECT) as exchange:
            loaded = time.monotonic_ns()
            upstream = exchange.pipeline.upstream
            fields = await _complete(fields, options, exchange)
            asked = await exchange.parse_request(fields, "messages" if "messages" in fields else "prompt")
            events = exchange.generate_with_usage(options.with_penalty_window(asked, upstream))
            history = None if is_chat else fields.get("messages")
            reply = Reply(name_in_reply(body, proxy), is_chat, arrived, loaded, history)
            if body.get("stream", True):
                return await DIALECT.stream(request, reply.stream(events))
            find_calls = partial(find_missed_calls, request=asked, tool_format=upstream.rules.tool_format)
            return web.json_response(await reply.whole(events, find_calls))


async def _load_or_unload(routed: Routed) -> str:
    """Answer an empty request. Returns its `done_reason`."""
    proxy = routed.proxy
    if apply_keep_alive(routed.body, proxy) != 0:
        async with routed.exchange():
            return "load"
    if proxy.is_pinned:
        message = f"A request may not unload {proxy.name}: it is served with --pin or --attach."
        raise HttpError(403, message, "forbidden")
    await proxy.request_unload()
    return "unload"


def _require_thinking(proxy: EngineProxy) -> None:
    """An attached engine's model is not known, so that engine is simply asked to think."""
    card = proxy.card
    if card and card.model and not card.thinks:
        message = f'"{proxy.name}" does not support thinking. Leave out think.'
        raise HttpError(400, message, "unsupported_parameter", "think")


async def _complete(fields: Json, options: Options, exchange: Exchange) -> Json:
    """Add what depends on the loaded model, and truncate if the request asks for that."""
    upstream = exchange.pipeline.upstream
    is_chat = "messages" in fields
    fields = {**options.fields(upstream, is_chat), **fields}
    effort = _effort(exchange.body.get("think"), upstream)
    if is_chat and effort:
        fields[EFFORT] = effort
    if exchange.body.get("truncate"):
        return await truncated(fields, options, exchange)
    return fields


def _effort(think: bool | str | None, upstream: Upstream) -> str | None:
    """`think` as OpenAI's reasoning_effort. As in Ollama, a model thinks unless it is told not to."""
    if isinstance(think, str):
        return think
    if think is False:
        return "none"
    reasoning = upstream.reasoning
    if reasoning is None:  # The chat template is not known.
        return "medium" if think else None
    can_switch = "chat_template_kwargs" not in upstream.api.missing
    return "medium" if reasoning.is_off_by_default and (think or can_switch) else None
