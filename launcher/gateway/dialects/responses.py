"""OpenAI's Responses."""

from typing import Any

from aiohttp import web

from launcher.backend.api import HttpError, Json, Request
from launcher.gateway.dialects.openai import format_error
from launcher.gateway.dialects.parsing import listed, unreadable
from launcher.gateway.dialects.response_store import ResponseStore
from launcher.gateway.dialects.responses_reply import ResponsesReply, response_of
from launcher.gateway.dialects.responses_request import as_chat
from launcher.gateway.http.dialect import Dialect, named_sse_event
from launcher.gateway.proxy import Exchange
from launcher.gateway.routing import exchange_for

PATH = "/v1/responses"
STORE = web.AppKey("responses", ResponseStore)

routes = web.RouteTableDef()
DIALECT = Dialect(routes, format_error, named_sse_event)


@routes.post(PATH)
async def create(request: web.Request) -> web.StreamResponse:
    store = request.app[STORE]
    async with exchange_for(request) as exchange:
        items, asked = _read(exchange, store)
        reply = ResponsesReply(exchange.proxy.name, exchange.body, lambda done: store.add(done, items))
        events = exchange.generate_with_usage(asked)
        if asked.streams:
            return await DIALECT.stream(request, reply.stream(events), reply.fail)
        return web.json_response(await reply.whole(events))


@routes.post(f"{PATH}/input_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    async with exchange_for(request) as exchange:
        count = await exchange.pipeline.count_prompt(_read(exchange, request.app[STORE])[1])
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
    body = exchange.body
    previous = body.get("previous_response_id")
    if not isinstance(previous, str | None):
        raise HttpError(400, "previous_response_id must be a string.", param="previous_response_id")
    given = body.get("input", [] if previous else None)
    entries = [{"role": "user", "content": given}] if isinstance(given, str) else listed(given, "input")
    outputs: dict[str, list[Json]] = {}
    items = [_resolved(entry, store, outputs) for entry in entries]
    return items, exchange.parse_request(as_chat(body, [*store.history(previous), *items]))


def _resolved(item: Any, store: ResponseStore, outputs: dict[str, list[Json]]) -> Any:
    match item:
        case {"id": str(item_id)} if item.get("type") == "item_reference" or item.keys() == {"id"}:
            owner = response_of(item_id)
            if owner not in outputs:
                outputs[owner] = store.response(owner)["output"]
            if found := next((each for each in outputs[owner] if each["id"] == item_id), None):
                return found
            raise unreadable(item, "input")
    return item
