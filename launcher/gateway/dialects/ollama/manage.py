"""The routes that change the set of models."""

import hashlib
from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import web

from launcher.backend.api import HttpError, Json
from launcher.gateway.dialects.ollama.wire import dialect_of, read_named, tagged
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.routing import ROUTER, Router
from launcher.report import Stage

routes = web.RouteTableDef()
DIALECT = dialect_of(routes)


@routes.post("/api/pull")
async def pull(request: web.Request) -> web.StreamResponse:
    """A model that is here already is not updated, and needs no permission."""
    name, body = await read_named(request)
    router = request.app[ROUTER]
    await router.admin.discover()
    documents = _pull(name, router)
    if body.get("stream", True):
        return await DIALECT.stream(request, documents)
    async for document in documents:
        last = document
    return web.json_response(last)


@routes.delete("/api/delete")
async def delete(request: web.Request) -> web.Response:
    name, _ = await read_named(request)
    router = request.app[ROUTER]
    await router.admin.discover()
    proxy = _listed_as(name, router)
    if proxy is None:
        message = f"No model is listed as {name[:200]!r}. To delete one, give its whole name from /api/tags."
        raise HttpError(404, message, "model_not_found", "model")
    await router.admin.delete(proxy)
    return web.Response()


@routes.post("/api/create")
@routes.post("/api/copy")
@routes.route("*", "/api/blobs")  # so that the paths below it get this dialect's errors
@routes.route("*", "/api/blobs/{digest}")
async def create(request: web.Request) -> web.Response:
    message = (
        "Stoker does not create or copy models. Give a model its name, system prompt and defaults in a "
        "[[models]] table of the settings; or create it with Ollama itself, whose store Stoker reads."
    )
    raise HttpError(403, message, "forbidden")


@routes.post("/api/push")
async def push(request: web.Request) -> web.Response:
    raise HttpError(403, "Stoker does not upload models. Push with Ollama itself.", "forbidden")


async def _pull(name: str, router: Router) -> AsyncGenerator[Json, None]:
    is_short_name = "/" not in name  # It names nothing on a hub.
    is_here = is_short_name and len(router.called(name)) == 1
    if not is_here and _listed_as(name, router) is None:
        async with aclosing(router.admin.pull(name)) as stages:
            async for stage in stages:
                yield _progress(stage)
    yield {"status": "success"}


def _listed_as(name: str, router: Router) -> EngineProxy | None:
    """The model of exactly this name. A likeness is good enough for a chat, but not to delete by."""
    found = [proxy for proxy in router.proxies if tagged(proxy.name) == tagged(name)]
    if not found:
        found = [
            proxy for proxy in router.proxies if tagged(proxy.name).casefold() == tagged(name).casefold()
        ]
    return found[0] if len(found) == 1 else None


def _progress(stage: Stage) -> Json:
    """Clients draw a bar for each digest."""
    if not stage.total or stage.unit != "bytes":
        return {"status": stage.title}
    digest = hashlib.sha256(stage.title.encode(errors="replace")).hexdigest()
    completed = min(stage.done, stage.total)
    return {"status": stage.title, "digest": f"sha256:{digest}", "total": stage.total, "completed": completed}
