"""The routes that describe the server and its models. None of them loads a model."""

import time

from aiohttp import web
from pydantic import ConfigDict, TypeAdapter, with_config
from typing_extensions import TypedDict

from launcher.gateway.checks.schema import Object, validate
from launcher.gateway.dialects.ollama import details
from launcher.gateway.dialects.ollama.keep_alive import FOREVER
from launcher.gateway.dialects.ollama.wire import dialect_of, read_named, timestamp
from launcher.gateway.routing import ROUTER, find_model

# Clients choose features by it, so it is that of the Ollama whose replies the tests compare with ours.
VERSION = "0.24.0"


@with_config(ConfigDict(strict=True))
class ShowFields(TypedDict, total=False):
    verbose: bool
    system: str
    options: Object


SHOW_FIELDS = TypeAdapter(ShowFields)

routes = web.RouteTableDef()
DIALECT = dialect_of(routes)


@routes.get("/api/version")
async def version(request: web.Request) -> web.Response:
    return web.json_response({"version": VERSION})


@routes.get("/api/tags")
async def tags(request: web.Request) -> web.Response:
    router = request.app[ROUTER]
    await router.admin.refresh()
    models = []
    for proxy in router.proxies:
        entry = details.summary(proxy)
        entry["modified_at"] = details.modified_at(proxy)
        entry["size"] = details.card_or_blank(proxy).stored_bytes
        entry["capabilities"] = details.capabilities(proxy, proxy.upstream.rules if proxy.upstream else None)
        models.append(entry)
    return web.json_response({"models": models})


@routes.get("/api/ps")
async def running(request: web.Request) -> web.Response:
    models = []
    for proxy in request.app[ROUTER].proxies:
        if proxy.is_loaded:
            card = details.card_or_blank(proxy)
            entry = details.summary(proxy)
            entry["size"] = card.memory_bytes
            entry["size_vram"] = card.accelerator_bytes
            entry["expires_at"] = timestamp(time.time() + min(proxy.seconds_to_expiry, FOREVER))
            entry["context_length"] = proxy.context or 0
            models.append(entry)
    return web.json_response({"models": models})


@routes.post("/api/show")
async def show(request: web.Request) -> web.Response:
    name, body = await read_named(request)
    validate(body, SHOW_FIELDS)
    proxy = await find_model(request, name)
    if proxy.card is None:  # Clients remember the capabilities, so a starting model must not lack them.
        proxy.require_accepting()
    facts = await details.file_facts(proxy, with_vocabulary=body.get("verbose", False))
    return web.json_response(details.show_document(proxy, facts, body))
