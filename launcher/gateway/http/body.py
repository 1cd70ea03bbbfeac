"""Reads a request's JSON within the stated limits."""

import asyncio
import json
import math
from collections.abc import Callable
from typing import Any, NoReturn

from aiohttp import web

from launcher.backend.api import HttpError
from launcher.gateway.limits import DEEPEST_JSON, MOST_JSON_VALUES
from launcher.units import size

READ_TIMEOUT = 60


async def read_body(request: web.Request, largest: int, hold: Callable[[int], None]) -> dict[str, Any]:
    """Read the JSON object, and drop its null fields, which mean "not set" in every dialect.

    `hold` is told the size so far as the body arrives, and may refuse it.
    """
    _require_size(request.content_length or 0, largest)
    # A timer, because wait_for would cost every request a task of its own.
    timer = asyncio.get_running_loop().call_later(
        READ_TIMEOUT, request.content.set_exception, asyncio.TimeoutError()
    )
    data = bytearray()
    try:
        while chunk := await request.content.readany():
            data += chunk
            _require_size(len(data), largest)
            hold(len(data))
    except asyncio.TimeoutError:
        raise HttpError(408, f"The body did not arrive in {READ_TIMEOUT} s.") from None
    except web.RequestPayloadError as error:
        raise HttpError(400, f"The body could not be read: {error}") from None
    finally:
        timer.cancel()
    return _parse(data)


def _require_size(length: int, largest: int) -> None:
    if length > largest:
        raise HttpError(413, f"The body is over the limit of {size(largest)}.", "request_too_large")


def _parse(data: bytearray) -> dict[str, Any]:
    containers = data.count(b"[") + data.count(b"{")
    if containers + data.count(b",") > MOST_JSON_VALUES:
        message = f"The JSON has more than {MOST_JSON_VALUES} commas and brackets."
        raise HttpError(413, message, "request_too_large")
    too_deep = HttpError(400, f"The JSON is nested deeper than {DEEPEST_JSON} levels.")
    try:
        body = json.loads(data, parse_constant=_not_json, parse_float=_finite)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise HttpError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise HttpError(400, "The body must be a JSON object.")
    if containers > DEEPEST_JSON and _is_too_deep(body):
        raise too_deep
    return {key: value for key, value in body.items() if value is not None}


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a number")


def _finite(text: str) -> float:
    number = float(text)
    return number if math.isfinite(number) else _not_json(text)


def _is_too_deep(body: Any) -> bool:
    level = [body]
    for _ in range(DEEPEST_JSON):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)
