"""What all of Ollama's routes share: the form of errors, streams, times and names."""

import json
import time
from collections.abc import Sequence
from datetime import datetime, timezone

from aiohttp import web

from launcher.backend.api import HttpError, Json
from launcher.gateway.http.dialect import Dialect
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.routing import ROUTER

LATEST = ":latest"


def format_error(error: HttpError) -> tuple[int, Json]:
    """Ollama's errors have no code, so its clients look for these words."""
    message = error.message
    if error.code == "model_not_found":
        message = f"model not found. {message}"
    if error.code == "unsupported_parameter" and error.param == "tools":
        message = f"The model does not support tools. {message}"
    return (503 if error.status == 429 else error.status), {"error": message}


def json_line(document: Json) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def dialect_of(routes: Sequence[web.AbstractRouteDef]) -> Dialect:
    return Dialect(routes, format_error, json_line, "application/x-ndjson")


def timestamp(seconds: float | None = None) -> str:
    """A Unix time, or else now, as RFC 3339 has it."""
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, timezone.utc)
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def tagged(name: str) -> str:
    """Every name in Ollama's lists has a tag. Some clients add it to the name that they look for."""
    return name if ":" in name.rpartition("/")[2] else name + LATEST


def name_in_reply(body: Json, proxy: EngineProxy) -> str:
    """A reply repeats the name that the client used."""
    return str(body.get("model") or tagged(proxy.name))


async def read_named(request: web.Request) -> tuple[str, Json]:
    """Read a request that is about a model and does not use it. Returns the name, and the body."""
    router = request.app[ROUTER]
    with router.room_for_a_body() as hold:
        body = await router.read_unrouted(request, hold)
    name = body.get("model") or body.get("name")
    if not isinstance(name, str):
        raise HttpError(400, "model is required, as text.", "model_required", "model")
    return name, body
