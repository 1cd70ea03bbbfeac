"""OpenAI's embeddings."""

from aiohttp import web

from launcher.gateway.adapt import unsupported
from launcher.gateway.media import check_content
from launcher.gateway.routing import exchange_for

EMBEDDINGS = "/v1/embeddings"

routes = web.RouteTableDef()


@routes.post(EMBEDDINGS)
async def embed(request: web.Request) -> web.Response:
    async with exchange_for(request, task=None) as exchange:
        proxy, upstream = exchange.proxy, exchange.generator.upstream
        if EMBEDDINGS not in upstream.api.extra_routes:
            raise unsupported(EMBEDDINGS, upstream, [])
        check_content(exchange.body, upstream, proxy.may_fetch)
        body = {**exchange.body, "model": upstream.model_name}
        reply = await exchange.generator.client.ask(EMBEDDINGS, body, exchange.request_id)
        proxy.metrics.count_usage(reply.get("usage"))
        return web.json_response({**reply, "model": proxy.name})
