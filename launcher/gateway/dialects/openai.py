"""OpenAI's chat, completions and models."""

from datetime import datetime, timezone
from typing import Any

from aiohttp import web
from pydantic_core import to_json

from launcher.backend.api import HttpError, Json
from launcher.backend.api.request import CHAT, COMPLETIONS
from launcher.gateway.dialects.openai_reply import OpenAiReply
from launcher.gateway.dialects.openai_tools import with_custom_calls, with_functions_only
from launcher.gateway.http.dialect import Dialect
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.routing import ROUTER, exchange_for, find_model

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def format_error(error: HttpError) -> tuple[int, Json]:
    kind = ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    details = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    return error.status, {"error": details}


routes = web.RouteTableDef()
DIALECT = Dialect(routes, format_error)


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    await request.app[ROUTER].admin.refresh()
    proxies = request.app[ROUTER].proxies
    if proxies and not any(proxy.accepts_requests for proxy in proxies):
        proxies[0].require_accepting()  # Clients wait for a server on this route.
    return web.json_response({"object": "list", "data": list(map(_model, proxies)), "has_more": False})


@routes.get("/v1/models/{name:.+}")
async def show_model(request: web.Request) -> web.Response:
    proxy = await find_model(request, request.match_info["name"])
    proxy.require_accepting()
    return web.json_response(_model(proxy))


@routes.post(CHAT)
@routes.post(COMPLETIONS)
async def generate(request: web.Request) -> web.StreamResponse:
    async with exchange_for(request, streams_in=DIALECT) as exchange:
        fields, custom_tools = with_functions_only(exchange.body)
        asked = await exchange.parse_request(fields, "messages" if request.path == CHAT else "prompt")
        reply = OpenAiReply(asked, exchange.proxy.name, exchange.pipeline.upstream.backend)
        events = with_custom_calls(exchange.pipeline.generate(asked), custom_tools)
        if asked.streams:
            return await DIALECT.stream(request, reply.chunks(events))
        return web.json_response(body=to_json(await reply.whole(events), ensure_ascii=True))


def _model(proxy: EngineProxy) -> dict[str, Any]:
    described = {"id": proxy.name, "object": "model", "created": proxy.created, "owned_by": "stoker"}
    created = datetime.fromtimestamp(proxy.created, timezone.utc).isoformat()
    for_anthropic = {"type": "model", "display_name": proxy.name, "created_at": created}
    context = proxy.context
    return {**described, **for_anthropic, "task": proxy.task, "stage": proxy.stage, "max_model_len": context}
