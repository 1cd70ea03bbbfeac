"""Reranking, in the shape that the clients of Cohere, Jina and vLLM share."""

from aiohttp import web

from launcher.backend.api import Json, Usage
from launcher.gateway.checks.features import unsupported
from launcher.gateway.checks.schema import validate
from launcher.gateway.engine_client import REQUEST_ID
from launcher.gateway.pooling.fields import RERANK_FIELDS, read_limit
from launcher.gateway.routing import exchange_for
from launcher.gateway.upstream import RERANK

routes = web.RouteTableDef()


@routes.post(RERANK)
@routes.post("/v2/rerank")
@routes.post("/rerank")
async def rerank(request: web.Request) -> web.Response:
    async with exchange_for(request, "rerank") as exchange:
        body = exchange.body
        pooler = exchange.pipeline.pooler
        upstream = exchange.pipeline.upstream
        validate(body, RERANK_FIELDS)
        limit = read_limit(body, upstream)
        if limit.truncates and upstream.pooling is None and "truncate_prompt_tokens" in upstream.api.missing:
            raise unsupported("truncation when it is attached", upstream, [], "truncate")
        read = documents = [each if isinstance(each, str) else each["text"] for each in body["documents"]]
        most = body.get("max_tokens_per_doc")
        if most and most < limit.tokens:
            read = [await pooler.cut(text, most) for text in documents]
        scores = await pooler.rerank(body["query"], read, limit, body.get("instruction"))
        exchange.proxy.metrics.count_usage(Usage(scores.tokens))
    best = sorted(range(len(documents)), key=lambda at: -scores.values[at])[: body.get("top_n") or None]
    results: list[Json] = [{"index": at, "relevance_score": scores.values[at]} for at in best]
    if body.get("return_documents", True):
        for result in results:
            result["document"] = {"text": documents[result["index"]]}
    reply = {"id": f"rerank-{REQUEST_ID.get()}", "model": exchange.proxy.name}
    return web.json_response({**reply, "results": results, "usage": scores.usage})
