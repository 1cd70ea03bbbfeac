"""Reads a request's JSON within the stated limits."""

import asyncio
import json
import math
from typing import Any, NoReturn

from aiohttp import web

from launcher.gateway.errors import HttpError
from launcher.units import MIB, size

LARGEST_BODY = 32 * MIB
DEEPEST_JSON = 64
READ_TIMEOUT = 60


async def read_body(request: web.Request) -> dict[str, Any]:
    """Without its null fields, which mean "not set" in every API that we speak."""
    too_large = HttpError(413, f"The body is over the limit of {size(LARGEST_BODY)}.", "request_too_large")
    if (request.content_length or 0) > LARGEST_BODY:
        raise too_large
    # A timer, because wait_for would cost every request a task of its own.
    timer = asyncio.get_running_loop().call_later(
        READ_TIMEOUT, request.content.set_exception, asyncio.TimeoutError()
    )
    try:
        data = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except asyncio.TimeoutError:
        raise HttpError(408, f"The body did not arrive in {READ_TIMEOUT} s.") from None
    except web.RequestPayloadError as error:
        raise HttpError(400, f"The body could not be read: {error}") from None
    finally:
        timer.cancel()

    too_deep = HttpError(400, f"The JSON is nested deeper than {DEEPEST_JSON} levels.")
    try:
        body = json.loads(data, parse_constant=_not_json, parse_float=_finite)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise HttpError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise HttpError(400, "The body must be a JSON object.")
    if data.count(b"[") + data.count(b"{") > DEEPEST_JSON and _is_too_deep(body):
        raise too_deep
    return {key: value for key, value in body.items() if value is not None}


def encode(body: dict[str, Any]) -> bytes:
    try:
        return json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise HttpError(400, "The text holds half of a surrogate pair, so it is not Unicode.") from None


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a number")


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _not_json(text)


def _is_too_deep(body: Any) -> bool:
    level = [body]
    for _ in range(DEEPEST_JSON):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)
