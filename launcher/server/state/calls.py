"""Calls the routes with which an engine saves, restores, sleeps and wakes."""

import json
from typing import Any

from launcher.backend import EngineRefusal
from launcher.gateway.upstream import Upstream
from launcher.server import readiness

# The engine died, hangs or makes no sense. After an `EngineRefusal` it is still sound.
ENGINE_LOST = readiness.BAD_REPLY


def call_engine(upstream: Upstream, timeout: float, route: str, body: Any = None) -> Any:
    status, text = readiness.request(upstream, "GET" if body is None else "POST", route, body, timeout)
    if status != 200:
        raise EngineRefusal(f"status {status}")  # Without its text, which may quote a client.
    return json.loads(text)
