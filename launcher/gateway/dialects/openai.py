"""OpenAI's chat, completions and models. Stream chunks that need no change pass as bytes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime, timezone
from typing import Any

from aiohttp import web

from launcher.gateway.errors import HttpError
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.request import CHAT, COMPLETIONS
from launcher.gateway.routing import ROUTER, exchange_for
from launcher.gateway.streams import event, send_stream

DONE = b"data: [DONE]\n\n"
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

routes = web.RouteTableDef()


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    proxies = request.app[ROUTER].proxies
    max(proxies, key=lambda proxy: proxy.is_ready).require_ready()  # Clients wait for a server on this route.
    return web.json_response({"object": "list", "data": list(map(_model, proxies)), "has_more": False})


@routes.get("/v1/models/{name:.+}")
async def show_model(request: web.Request) -> web.Response:
    (proxy := request.app[ROUTER].find(request.match_info["name"])).require_ready()
    return web.json_response(_model(proxy))


@routes.post(CHAT)
@routes.post(COMPLETIONS)
async def generate(request: web.Request) -> web.StreamResponse:
    async with exchange_for(request) as exchange:
        asked = exchange.request(exchange.body, "messages" if request.path == CHAT else "prompt")
        if not asked.streams:
            return web.json_response(await exchange.generator.whole(asked))
        events = exchange.generator.stream(asked)
        # The text-generation client names the model "tgi", and fails on [DONE].
        source = events if asked.fields.get("model") == "tgi" else _until_done(events)
        return await send_stream(request, source, lambda error: event(word_error(error)))


def word_error(error: HttpError) -> dict[str, Any]:
    kind = ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


async def _until_done(source: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(source):
        async for events in source:
            yield events
    yield DONE


def _model(proxy: EngineProxy) -> dict[str, Any]:
    described = {"id": proxy.name, "object": "model", "created": proxy.created, "owned_by": "stoker"}
    created = datetime.fromtimestamp(proxy.created, timezone.utc).isoformat()
    for_anthropic = {"type": "model", "display_name": proxy.name, "created_at": created}
    ours = {
        "task": proxy.task,
        "stage": proxy.stage,
        "max_model_len": proxy.upstream and proxy.upstream.context,
    }
    return {**described, **for_anthropic, **ours}
