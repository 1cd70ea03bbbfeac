"""The readiness check: an engine must generate real text before it gets a client's request."""

import http.client
import json
import re
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from launcher.gateway.upstream import Upstream

TOKENS = 4
# One prompt may fairly end at once, or in blank lines. A model that does so for all three is broken.
TRIALS = (
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": "What is the capital of France?"}]}),
    ("/v1/completions", {"prompt": "The capital of France is"}),
    ("/v1/completions", {"prompt": "one, two, three, four,"}),
)
# Logits that are all NaN pick token 0, or the last one, again and again. Repeating real words is no fault.
NONSENSE = re.compile(r"(!|\ufffd|\x00|<unk>|<pad>|\[PAD\d*\]|<unused\d+>|G(?=G|$)|\bnan\b|\s)*", re.I)
BAD_REPLY = (OSError, http.client.HTTPException, ValueError, LookupError, TypeError, AttributeError)


class NotSane(Exception):
    def __init__(self, cause: str, what: str) -> None:
        super().__init__(what)
        self.cause = cause


def is_healthy(upstream: Upstream, timeout: float) -> bool:
    try:
        return _request(upstream, "GET", upstream.health, None, timeout)[0] == 200
    except (OSError, http.client.HTTPException):
        return False


def identify(upstream: Upstream) -> Upstream | None:
    """An attached engine, with the name that it has for its model. Old ones have /health and no list."""
    try:
        status, reply = _request(upstream, "GET", "/v1/models", None, 5)
        if status == 404:
            upstream = replace(upstream, health="/health")
            return upstream if is_healthy(upstream, 5) else None
        names = [model["id"] for model in json.loads(reply)["data"]]
        return upstream if upstream.model_name in names else replace(upstream, model_name=names[0])
    except BAD_REPLY:
        return None


def check_generation(upstream: Upstream, timeout: float) -> None:
    texts, refusals = [], []
    for route, prompt in TRIALS:
        body = {"model": upstream.model_name, "max_tokens": TOKENS, "temperature": 0, **prompt}
        try:
            status, reply = _request(upstream, "POST", route, body, timeout)
            if status >= 500:
                raise NotSane("engine-failed", f"HTTP {status}: {reply[:400]}")
            if status != 200:  # Such as a context too short for the chat template.
                refusals.append(f"HTTP {status}: {reply[:400]}")
                continue
            choice = json.loads(reply)["choices"][0]
            message = choice.get("message") or {}
            reasoning = message.get("reasoning_content") or message.get("reasoning")
            texts.append(choice.get("text") or message.get("content") or reasoning or "")
        except BAD_REPLY as error:
            raise NotSane("engine-failed", f"no valid reply: {error!r}") from error
        if not NONSENSE.fullmatch(texts[-1]):
            return
    if not texts:
        raise NotSane("engine-failed", refusals[0])
    raise NotSane("dtype-overflow", f"it wrote only {', '.join(map(repr, texts))}")


def _request(upstream: Upstream, method: str, route: str, body: Any, timeout: float) -> tuple[int, str]:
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
