"""OpenAI's Responses."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

from aiohttp import web

from launcher.gateway.dialects.parsing import listed, unreadable
from launcher.gateway.dialects.response_store import ResponseStore
from launcher.gateway.dialects.responses_reply import Response, response_of
from launcher.gateway.dialects.responses_request import as_chat
from launcher.gateway.errors import HttpError
from launcher.gateway.events import End, reply_events
from launcher.gateway.proxy import Exchange
from launcher.gateway.request import Json, Request
from launcher.gateway.routing import exchange_for
from launcher.gateway.streams import named_event, send_stream

PATH = "/v1/responses"
STORE = web.AppKey("responses", ResponseStore)

routes = web.RouteTableDef()


@routes.post(PATH)
async def create(request: web.Request) -> web.StreamResponse:
    store = request.app[STORE]
    async with exchange_for(request) as exchange:
        items, asked = _read(exchange, store)
        response = Response(exchange.generator.name, exchange.body)

        async def render() -> AsyncGenerator[bytes, None]:
            async with aclosing(reply_events(exchange.generator, asked)) as events:
                async for found in events:
                    rendered = _encode(response.add(found))
                    if isinstance(found, End) and response.document["store"]:
                        store.add(response.document, items)  # before the client can name it
                    yield rendered

        if asked.streams:
            return await send_stream(request, render(), lambda error: _encode(response.fail(error)))
        async for _ in render():
            pass
    return web.json_response(response.document)


@routes.post(f"{PATH}/input_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    async with exchange_for(request) as exchange:
        count = await exchange.generator.count_prompt(_read(exchange, request.app[STORE])[1])
    return web.json_response({"object": "response.input_tokens", "input_tokens": count})


@routes.get(PATH + "/{id}")
async def retrieve(request: web.Request) -> web.Response:
    return web.json_response(request.app[STORE].response(request.match_info["id"]))


@routes.delete(PATH + "/{id}")
async def delete(request: web.Request) -> web.Response:
    request.app[STORE].remove(request.match_info["id"])
    return web.json_response({"id": request.match_info["id"], "object": "response", "deleted": True})


def _read(exchange: Exchange, store: ResponseStore) -> tuple[list[Any], Request]:
    """This turn's items, and the request for the whole conversation."""
    body, previous = exchange.body, exchange.body.get("previous_response_id")
    if not isinstance(previous, str | None):
        raise HttpError(400, "previous_response_id must be a string.", param="previous_response_id")
    given = body.get("input", [] if previous else None)
    entries = [{"role": "user", "content": given}] if isinstance(given, str) else listed(given, "input")
    outputs: dict[str, list[Json]] = {}
    items = [_resolved(entry, store, outputs) for entry in entries]
    return items, exchange.request(as_chat(body, [*store.history(previous), *items]))


def _resolved(item: Any, store: ResponseStore, outputs: dict[str, list[Json]]) -> Any:
    match item:
        case {"id": str(item_id)} if item.get("type") == "item_reference" or item.keys() == {"id"}:
            if (owner := response_of(item_id)) not in outputs:
                outputs[owner] = store.response(owner)["output"]
            if found := next((each for each in outputs[owner] if each["id"] == item_id), None):
                return found
            raise unreadable(item, "input")
    return item


def _encode(events: Iterable[Json]) -> bytes:
    return b"".join(map(named_event, events))
