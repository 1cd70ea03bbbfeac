"""Asks an engine directly, without the gateway: whether it is up, and what it calls its model."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import aiohttp

from launcher.backend import Api
from launcher.gateway.upstream import Upstream

NO_REPLY = (aiohttp.ClientError, asyncio.TimeoutError, OSError)
BAD_REPLY = (*NO_REPLY, ValueError, LookupError, TypeError, AttributeError)


def is_healthy(upstream: Upstream, timeout: float) -> bool:
    try:
        return request(upstream, "GET", upstream.health, None, timeout)[0] == 200
    except NO_REPLY:
        return False


def identify(upstream: Upstream, apis: Mapping[str, Api]) -> Upstream | None:
    """Fill in what an attached engine's list of models says of it. None if it does not answer."""
    try:
        status, reply = request(upstream, "GET", "/v1/models", None, 5)
        if status == 404:  # Old engines have /health, and no list.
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
    """Returns the status and the text. Like the gateway, it never asks a proxy of the environment."""

    async def ask() -> tuple[int, str]:
        async with aiohttp.request(
            method,
            upstream.url + route,
            json=body,
            headers=upstream.headers,
            timeout=aiohttp.ClientTimeout(total=timeout),
            allow_redirects=False,
        ) as response:
            return response.status, await response.text("utf-8", errors="replace")

    return asyncio.run(ask())
