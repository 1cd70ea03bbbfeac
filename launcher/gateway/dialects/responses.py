"""OpenAI's Responses."""

from functools import partial
from typing import Any

from aiohttp import web

from launcher.backend.api import HttpError, Json, Request
from launcher.backend.api.http_error import CONTEXT_FULL
from launcher.gateway.caller import current_caller
from launcher.gateway.checks.history import too_many_messages
from launcher.gateway.checks.schema import validate
from launcher.gateway.dialects.client_tools import ClientTools
from launcher.gateway.dialects.openai import format_error
from launcher.gateway.dialects.response_store import ResponseStore, ResponseStores
from launcher.gateway.dialects.responses_reply import ResponsesReply, response_of
from launcher.gateway.dialects.responses_request import FIELDS, as_chat
from launcher.gateway.http.dialect import Dialect, named_sse_event
from launcher.gateway.limits import MOST_MESSAGES
from launcher.gateway.proxy import Exchange
from launcher.gateway.routing import exchange_for

PATH = "/v1/responses"
FORGOTTEN = {"role": "assistant", "content": "[This part of the conversation is no longer stored.]"}
REFERENCE_TYPES = ("item_reference", None)
STORES = web.AppKey("responses", ResponseStores)


def _failed(error: HttpError) -> Json:
    """The event that ends a stream which has had only heartbeats."""
    return ResponsesReply("", {}, ClientTools(), lambda _: None).fail(error)


routes = web.RouteTableDef()
DIALECT = Dialect(routes, format_error, named_sse_event, stream_error=_failed)


@routes.post(PATH)
async def create(request: web.Request) -> web.StreamResponse:
    store = _own_store(request)
    async with exchange_for(request, streams_in=DIALECT) as exchange:
        body = exchange.body
        items = _items(body, store)
        tools = ClientTools()
        keep = partial(request.app[STORES].add, current_caller().key_name, items=items)
        reply = ResponsesReply(exchange.proxy.name, body, tools, keep)
        try:
            asked = await _request(exchange, store, items, tools)
            events = exchange.generate_with_usage(asked)
            if asked.streams:
                return await DIALECT.stream(request, reply.stream(events), reply.fail)
            return web.json_response(await reply.whole(events))
        except HttpError as error:
            if error.code != CONTEXT_FULL or body.get("stream") is not True:
                raise
            return await DIALECT.stream(request, reply.refuse(error))  # Codex compacts only after this event.


@routes.post(f"{PATH}/input_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    async with exchange_for(request) as exchange:
        store = _own_store(request)
        asked = await _request(exchange, store, _items(exchange.body, store), ClientTools())
        count = await exchange.pipeline.count_prompt(asked)
    return web.json_response({"object": "response.input_tokens", "input_tokens": count})


@routes.get(PATH + "/{id}")
async def retrieve(request: web.Request) -> web.Response:
    return web.json_response(_own_store(request).response(request.match_info["id"]))


@routes.delete(PATH + "/{id}")
async def delete(request: web.Request) -> web.Response:
    _own_store(request).remove(request.match_info["id"])
    return web.json_response({"id": request.match_info["id"], "object": "response", "deleted": True})


def _own_store(request: web.Request) -> ResponseStore:
    return request.app[STORES].of(current_caller().key_name)


def _items(body: Json, store: ResponseStore) -> list[Any]:
    """Validate the request, and give this turn's items with their references resolved."""
    validate(body, FIELDS)
    if not body.keys() & {"input", "previous_response_id"}:
        raise HttpError(400, "input is required.", param="input")
    given = body.get("input", [])
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    if len(given) > MOST_MESSAGES:  # `_request` refuses it.
        return list(given)
    outputs: dict[str, list[Json]] = {}
    items = [_resolved(entry, store, outputs) for entry in given]
    if items and items[-1] is FORGOTTEN:
        raise HttpError(404, "The last item of input is not stored. Send the item itself.", param="input")
    return items


async def _request(exchange: Exchange, store: ResponseStore, items: list[Any], tools: ClientTools) -> Request:
    """The request for the whole conversation."""
    if len(items) > MOST_MESSAGES:
        raise too_many_messages("input")
    history = store.history(exchange.body.get("previous_response_id"))
    return await exchange.parse_request(as_chat(exchange.body, [*history, *items], tools))


def _resolved(item: Any, store: ResponseStore, outputs: dict[str, list[Json]]) -> Any:
    """The item that a reference names. One that has expired must not end its conversation."""
    match item:
        case {"id": str(item_id)} if item.get("type") in REFERENCE_TYPES and "role" not in item:
            owner = response_of(item_id)
            if owner not in outputs:
                outputs[owner] = store.output(owner)
            return next((each for each in outputs[owner] if each["id"] == item_id), FORGOTTEN)
    return item
