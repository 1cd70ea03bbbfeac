"""Asking an engine directly, without the gateway: whether it is up, and what it calls its model."""

import http.client
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from launcher.backend import Api
from launcher.gateway.upstream import Upstream

BAD_REPLY = (OSError, http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError)


def is_healthy(upstream: Upstream, timeout: float) -> bool:
    try:
        return request(upstream, "GET", upstream.health, None, timeout)[0] == 200
    except (OSError, http.client.HTTPException):
        return False


def identify(upstream: Upstream, apis: Mapping[str, Api]) -> Upstream | None:
    """An attached engine, with what its list of models says of it. Old ones have /health and no list."""
    try:
        status, reply = request(upstream, "GET", "/v1/models", None, 5)
        if status == 404:
            upstream = replace(upstream, health="/health")
            return upstream if is_healthy(upstream, 5) else None
        models = json.loads(reply)["data"]
        model = next((each for each in models if each["id"] == upstream.model_name), models[0])
        for name, api in apis.items():
            if api.owner and api.owner == model.get("owned_by"):
                upstream = replace(upstream, backend=name, api=api)
        context = model.get("max_model_len") or (model.get("meta") or {}).get("n_ctx")
        return replace(
            upstream, model_name=model["id"], context=upstream.context or (context and int(context))
        )
    except BAD_REPLY:
        return None


def request(upstream: Upstream, method: str, route: str, body: Any, timeout: float) -> tuple[int, str]:
    # http.client, because a proxy from the environment must never be asked for our own engine.
    url = urlsplit(upstream.url)
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    connection = kind(url.netloc, timeout=timeout)
    try:
        connection.request(method, url.path + route, body and json.dumps(body), upstream.headers)
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")
    finally:
        connection.close()
