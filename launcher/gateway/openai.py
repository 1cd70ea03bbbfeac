"""OpenAI's routes. Streams are passed on as bytes, and parsed only where something must change."""

import time
from collections.abc import Callable
from typing import Any

import aiohttp
from aiohttp import web

from launcher.gateway.adapt import CHAT, COMPLETIONS, adapt
from launcher.gateway.body import read_body
from launcher.gateway.errors import HttpError
from launcher.gateway.normalizer import ResponseNormalizer
from launcher.gateway.proxy import PROXY, EngineProxy
from launcher.gateway.streams import EventStream

GENERATING_ROUTES = (CHAT, COMPLETIONS, "/v1/embeddings", "/v1/responses", "/v1/messages")

routes = web.RouteTableDef()


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [_model(request.app[PROXY])]})


@routes.get("/v1/models/{name:.+}")
async def show_model(request: web.Request) -> web.Response:
    return web.json_response(_model(request.app[PROXY]))


async def generate(request: web.Request) -> web.StreamResponse:
    proxy = request.app[PROXY]
    with proxy.admitted() as upstream:
        body = await read_body(request)
        adapted = adapt(request.path, body, upstream, proxy.apis, proxy.may_fetch)
        normalizer = ResponseNormalizer(proxy, upstream, body, adapted.get("stop", []))
        stream, started = EventStream(request), time.monotonic()
        try:
            async with proxy.call(request.path, adapted, request) as reply:
                if reply.content_type != "text/event-stream":
                    return web.json_response(normalizer.whole(await proxy.from_engine(reply.read())))
                is_openai = request.path in (CHAT, COMPLETIONS)
                await _relay(proxy, reply, stream, normalizer.events if is_openai else bytes, started)
            if is_openai:
                await stream.send(normalizer.ending())
        except HttpError as error:
            await stream.fail(error)
        return stream.response


for path in GENERATING_ROUTES:
    routes.post(path)(generate)


def _model(proxy: EngineProxy) -> dict[str, Any]:
    proxy.upstream()
    described = {"id": proxy.name, "object": "model", "created": proxy.created, "owned_by": "stoker"}
    return {**described, "max_model_len": proxy.plan.get("context")}


async def _relay(
    proxy: EngineProxy,
    reply: aiohttp.ClientResponse,
    stream: EventStream,
    normalizer: Callable[[bytes], bytes],
    started: float,
) -> None:
    async for events in proxy.events(reply):
        if normalized := normalizer(events):
            if not stream.response.prepared:
                proxy.metrics.first_token(started)
            await stream.send(normalized)
