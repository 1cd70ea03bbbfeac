"""/api/embed, and the older /api/embeddings."""

import asyncio
import time
from typing import Annotated, Any
from weakref import WeakSet

from aiohttp import web
from pydantic import ConfigDict, Field, TypeAdapter, with_config
from pydantic_core import to_json
from typing_extensions import TypedDict

from launcher.backend.api import HttpError, Json, Usage
from launcher.backend.api.http_error import CONTEXT_FULL, NOT_IMPLEMENTED
from launcher.gateway.checks.schema import Count, Items, Object, validate
from launcher.gateway.dialects.embeddings import VECTORS_AT_ONCE, require_dimensions
from launcher.gateway.dialects.ollama.keep_alive import apply_keep_alive
from launcher.gateway.dialects.ollama.options import Options
from launcher.gateway.dialects.ollama.wire import dialect_of, json_line, name_in_reply
from launcher.gateway.limits import MOST_INPUTS
from launcher.gateway.pooling import vectors
from launcher.gateway.pooling.client import Outputs
from launcher.gateway.pooling.fields import choose_prompt, read_limit
from launcher.gateway.pooling.lengths import Limit
from launcher.gateway.pooling.vectors import Vector
from launcher.gateway.proxy import EngineProxy, Exchange
from launcher.gateway.routing import route


class SharedFields(TypedDict, total=False):
    model: str
    keep_alive: Any
    options: Object  # Those for sampling do not change a vector.
    stream: bool  # Some clients send it on every route.
    truncate: bool


@with_config(ConfigDict(strict=True, extra="forbid"))
class EmbedFields(SharedFields, total=False):
    input: str | Annotated[Items[str], Field(max_length=MOST_INPUTS)]
    dimensions: Count


@with_config(ConfigDict(strict=True, extra="forbid"))
class EmbeddingsFields(SharedFields, total=False):
    prompt: str


EMBED_FIELDS = TypeAdapter(EmbedFields)
EMBEDDINGS_FIELDS = TypeAdapter(EmbeddingsFields)

routes = web.RouteTableDef()
DIALECT = dialect_of(routes)
_warned: WeakSet[EngineProxy] = WeakSet()  # of a truncation that no request asked for


@routes.post("/api/embed")
async def embed(request: web.Request) -> web.Response:
    arrived = time.monotonic_ns()
    async with route(request, "embed") as routed:
        body = routed.body
        validate(body, EMBED_FIELDS)
        apply_keep_alive(body, routed.proxy)
        given = body.get("input") or []
        async with routed.exchange() as exchange:
            loaded = time.monotonic_ns()
            found = await _embed_or_truncate([given] if isinstance(given, str) else given, exchange)
        rows = await _render(found.values, body)
        document: Json = {"model": name_in_reply(body, routed.proxy)}
        if found.values:
            document["total_duration"] = time.monotonic_ns() - arrived
            document["load_duration"] = loaded - arrived
            document["prompt_eval_count"] = found.tokens
        data = b'{"embeddings":[%s],%s' % (rows, json_line(document)[1:])
        return web.Response(body=data, content_type="application/json")


@routes.post("/api/embeddings")
async def embeddings(request: web.Request) -> web.Response:
    async with route(request, "embed") as routed:
        body = routed.body
        validate(body, EMBEDDINGS_FIELDS)
        apply_keep_alive(body, routed.proxy)
        async with routed.exchange() as exchange:
            found = await _embed([body["prompt"]] if body.get("prompt") else [], _limit(exchange), exchange)
    return web.json_response({"embedding": found.values[0].tolist() if found.values else []})


async def _embed_or_truncate(texts: list[str], exchange: Exchange) -> Outputs[Vector]:
    """This route truncates unless it is told not to, and its clients rely on that. The log says so once."""
    try:
        return await _embed(texts, _limit(exchange), exchange)
    except HttpError as error:
        if error.code != CONTEXT_FULL or "truncate" in exchange.body:
            raise
    limit = Limit.of(exchange.pipeline.upstream, truncate_to=-1)
    if exchange.proxy not in _warned:
        _warned.add(exchange.proxy)
        exchange.proxy.reporter.warn(
            f"/api/embed got a text of over {limit.tokens} tokens, and embedded only its start. "
            'Have the client send shorter texts, or "truncate": false for an error. This is said only once.'
        )
    return await _embed(texts, limit, exchange)


def _limit(exchange: Exchange) -> Limit:
    """`num_ctx` shortens a text only in a request that asks for truncation."""
    upstream = exchange.pipeline.upstream
    num_ctx = Options.read(exchange.body).num_ctx
    if num_ctx and exchange.body.get("truncate"):
        return Limit.of(upstream, truncate_to=num_ctx)
    return read_limit(exchange.body, upstream)


async def _embed(texts: list[str], limit: Limit, exchange: Exchange) -> Outputs[Vector]:
    if not texts:  # The request only loads the model.
        return Outputs()
    pooler = exchange.pipeline.pooler
    try:
        found = await pooler.embed(texts, choose_prompt(pooler.pooling), limit)
    except HttpError as error:
        if error.code == NOT_IMPLEMENTED and exchange.pipeline.upstream.task == "generate":
            raise exchange.proxy.wrong_task("generate", "embed") from None
        raise
    require_dimensions(exchange.body, len(found.values[0]))
    exchange.proxy.metrics.count_usage(Usage(found.tokens))
    return found


async def _render(found: list[Vector], body: Json) -> bytes:
    """The vectors at length 1, as lists of JSON. Other requests get their turn meanwhile."""
    rows = []
    for number, whole in enumerate(found, 1):
        vector = vectors.shorten(whole, body.get("dimensions") or len(whole), normalize=True)
        rows.append(to_json(vector.tolist()))
        if number % VECTORS_AT_ONCE == 0:
            await asyncio.sleep(0)
    return b",".join(rows)
