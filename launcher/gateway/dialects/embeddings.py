"""OpenAI's embeddings."""

import asyncio
from collections.abc import Mapping
from typing import Any

from aiohttp import web
from pydantic_core import to_json

from launcher.backend.api import HttpError, Usage
from launcher.backend.api.http_error import NOT_IMPLEMENTED
from launcher.gateway.cache_separation import salted
from launcher.gateway.checks.media import check_content
from launcher.gateway.checks.schema import validate
from launcher.gateway.pooling import vectors
from launcher.gateway.pooling.client import Outputs
from launcher.gateway.pooling.fields import EMBED_FIELDS, choose_prompt, read_limit
from launcher.gateway.pooling.vectors import Vector
from launcher.gateway.proxy import Exchange
from launcher.gateway.routing import exchange_for
from launcher.gateway.upstream import EMBEDDINGS

VECTORS_AT_ONCE = 64  # are rendered, before other requests get their turn

routes = web.RouteTableDef()


@routes.post(EMBEDDINGS)
async def embed(request: web.Request) -> web.Response:
    async with exchange_for(request, "embed") as exchange:
        body = exchange.body
        upstream = exchange.pipeline.upstream
        if upstream.pooling is None:
            return await _pass_through(exchange)
        validate(body, EMBED_FIELDS)
        require_dimensions(body, upstream.pooling.dimensions)
        found = await _vectors(exchange)
        require_dimensions(body, len(found.values[0]))
        exchange.proxy.metrics.count_usage(Usage(found.tokens))
        data = await _render(found.values, body, upstream.pooling.normalize)
        rest = to_json({"object": "list", "model": exchange.proxy.name, "usage": found.usage})
        return web.Response(body=b'%s,"data":[%s]}' % (rest[:-1], data), content_type="application/json")


async def _vectors(exchange: Exchange) -> Outputs[Vector]:
    body = exchange.body
    pooler = exchange.pipeline.pooler
    upstream = exchange.pipeline.upstream
    limit = read_limit(body, upstream)
    given = body["input"]
    inputs = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    if isinstance(inputs[0], str):
        prompt = choose_prompt(pooler.pooling, body.get("prompt_name"), body.get("input_type"))
        return await pooler.embed(inputs, prompt, limit)
    if named := next((name for name in ("prompt_name", "input_type") if name in body), None):
        raise HttpError(400, f"Token ids are embedded as they are, so {named} needs text.", param=named)
    if upstream.vocabulary and max(map(max, inputs)) >= upstream.vocabulary:
        message = (
            f"input must be this model's token ids, which are below {upstream.vocabulary}. "
            "LangChain sends text with check_embedding_ctx_length=False."
        )
        raise HttpError(400, message, param="input")
    return await pooler.embed_ids(inputs, limit)


def require_dimensions(body: Mapping[str, Any], most: int) -> None:
    if most and body.get("dimensions", 0) > most:
        raise HttpError(400, f"dimensions may be at most {most} for this model.", param="dimensions")


async def _render(found: list[Vector], body: Mapping[str, Any], normalize: bool) -> bytes:
    """Encode the vectors with pydantic, which writes floats ten times as fast as json."""
    dimensions = body.get("dimensions")
    entries = []
    for at, whole in enumerate(found):
        is_shortened = dimensions and dimensions < len(whole)
        vector = vectors.shorten(whole, body["dimensions"], normalize) if is_shortened else whole
        embedding = vectors.to_base64(vector) if body.get("encoding_format") == "base64" else vector.tolist()
        entries.append(to_json({"object": "embedding", "index": at, "embedding": embedding}))
        if (at + 1) % VECTORS_AT_ONCE == 0:
            await asyncio.sleep(0)
    return b",".join(entries)


async def _pass_through(exchange: Exchange) -> web.Response:
    """Forward the request as it is: to an attached engine, or one that the user's arguments made embed."""
    proxy = exchange.proxy
    upstream = exchange.pipeline.upstream
    check_content(exchange.body, upstream, proxy.may_fetch)
    body = {**salted(exchange.body, upstream.api), "model": upstream.model_name}
    try:
        reply = await exchange.pipeline.client.ask(EMBEDDINGS, body)
    except HttpError as error:
        if error.code == NOT_IMPLEMENTED and upstream.task == "generate":
            raise proxy.wrong_task("generate", "embed") from None
        raise
    proxy.metrics.count_usage(Usage.read(reply.get("usage"), reply))
    return web.json_response({**reply, "model": proxy.name})
