"""Serving an engine that somebody else started, such as another container of the pod."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from launcher.backend import Api
from launcher.causes import ExitCode
from launcher.errors import StokerError, during, suggest, usage_error
from launcher.gateway.server import Gateway
from launcher.gateway.upstream import Upstream
from launcher.server import readiness, sanity
from launcher.server.supervisor import Ready
from launcher.workspace import Workspace

KEY_VARIABLE = "STOKER_ENGINE_KEY"
MISSED_CHECKS = 3
TOKENIZER = "tokenizer.json"
# An engine that has not said what it is might ignore a constraint.
UNKNOWN_API = Api(extensions=frozenset({"chat_template_kwargs"}), reads_named_tool=False)


def attach(model: str, gateway: Gateway, workspace: Workspace, on_ready: Callable[[Ready], None]) -> NoReturn:
    """We cannot watch its process, so --start-timeout is the only deadline."""
    url = _checked_url(workspace.settings.attach or "")
    backend = workspace.settings.backend
    if backend and backend not in gateway.apis:
        raise usage_error(f"There is no engine called {backend}.", suggest(backend, gateway.apis))
    expected = Upstream(
        url,
        os.environ.get(KEY_VARIABLE, ""),
        "/v1/models",
        gateway.name,
        backend or "the engine",
        gateway.apis[backend] if backend else UNKNOWN_API,
        context=workspace.settings.context,
        tokenizer=_tokenizer_file(model),
    )
    while True:
        upstream, doubt = _await_ready(expected, {} if backend else gateway.apis, workspace)
        if doubt and workspace.settings.strict:
            raise doubt
        ready = Ready(None, None, None, doubt)
        gateway.open(upstream, {"backend": upstream.backend, "context": upstream.context}, ready.sanity)
        try:
            on_ready(ready)
            missed = 0
            while missed < MISSED_CHECKS:
                answers = gateway.traffic.answers
                time.sleep(1)
                is_alive = readiness.is_healthy(upstream, 10) or gateway.traffic.answers != answers
                missed = 0 if is_alive else missed + 1
        except KeyboardInterrupt:
            gateway.drain()
            raise
        gateway.close(f"{url} stopped answering.")
        workspace.reporter.warn(f"{url} stopped answering.")


@during("start")
def _await_ready(
    upstream: Upstream, apis: Mapping[str, Api], workspace: Workspace
) -> tuple[Upstream, StokerError | None]:
    limit = workspace.settings.start_timeout
    with workspace.reporter.stage("start", f"Waiting for the engine at {upstream.url}") as stage:
        while not (found := readiness.identify(upstream, apis)):
            if stage.elapsed > limit:
                message = f"Nothing answered at {upstream.url} in {limit:g} s."
                fix = f"Check the engine's own log, and set {KEY_VARIABLE} if it needs a key."
                raise StokerError("start-timeout", message, fix)
            time.sleep(0.25)
        try:
            doubts = sanity.find_doubts(found, max(1, limit - stage.elapsed), needs_chat=False)
        except sanity.NotSane as failure:
            message = f"The engine at {upstream.url} gave no sane answer: {failure}"
            raise StokerError(
                failure.cause, message, "Check the engine's own log.", ExitCode.ENGINE_FAILED
            ) from None
    message = f"The engine at {upstream.url} runs, but it may write nonsense."
    return found, sanity.doubtful(message, doubts) if doubts else None


def _tokenizer_file(model: str) -> Path:
    """In the model's folder, or in the Hub cache. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):
        if not Path(model).is_dir() and isinstance(found := try_to_load_from_cache(model, TOKENIZER), str):
            return Path(found)
    return Path(model, TOKENIZER)


def _checked_url(text: str) -> str:
    try:
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and not url.username:
            return text.rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise usage_error("--attach needs a URL without credentials.", "Write it like http://127.0.0.1:8080.")
