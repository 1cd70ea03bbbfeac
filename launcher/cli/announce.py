"""Tells the user, `serve ps` and systemd how a server's models are doing."""

import json
import os
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.cli.options import Session
from launcher.config.api_keys import ApiKey
from launcher.errors import some_of
from launcher.files import BYTE_ORDER_MARKS
from launcher.gateway.proxy import ROUTES
from launcher.server.manager import ModelManager
from launcher.server.notify import Notifier
from launcher.server.registry import Registration, ServedModel
from launcher.server.runner import ModelRunner

SAMPLE_REQUESTS: dict[str, dict[str, Any]] = {
    "generate": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 40},
    "embed": {"input": "Hello"},
    "rerank": {"query": "a pet", "documents": ["a car", "a cat"]},
}


@dataclass
class Announcer:
    session: Session
    url: str
    entry: Registration
    notifier: Notifier
    manager: ModelManager

    def on_change(self) -> None:
        with suppress(OSError):  # A full disk is no reason to stop a server.
            self.entry.update(list(map(_as_served, self.manager.runners)))
        runners = self.manager.runners
        loaded = [runner for runner in runners if runner.last_start or not runner.has_started]
        states = ", ".join(f"{runner.proxy.name}: {runner.proxy.state.value}" for runner in loaded)
        self.notifier.summary = f"{self.url} ({states or 'no model is loaded'})"
        if not self.session.invocation.has_answered and all(runner.has_started for runner in runners):
            self._say_ready()
            self.notifier.ready()

    def _say_ready(self) -> None:
        reporter = self.session.reporter
        runners = self.manager.runners
        models = [runner.to_json() for runner in runners]
        caveat = " (sanity: doubtful)" if any(model["sanity"] == "doubtful" for model in models) else ""
        if self.session.settings.on_demand:
            names = some_of([runner.proxy.name for runner in runners])
            reporter.fact("Models", names or "none yet; `serve load MODEL` downloads and adds one")
            runners = tuple(runner for runner in runners if runner.proxy.task)[:1]
        reporter.fact("Ready", f"{self.url}/v1{caveat}")
        reporter.fact("Try", "\n".join(map(self._curl_line, runners)) or self._curl("/v1/models"))
        first = models[0] if models else dict.fromkeys(("name", "engine_pid", "sanity", "plan"))
        document = {"url": self.url, "pid": os.getpid(), **first}
        self.session.answer({**document, "models": models}, lambda: None, one_line=True)

    def _curl(self, path: str) -> str:
        authorization = ""
        if keys := self.manager.gateway.keyring.keys:
            key = _in_a_shell(keys[0], self.session.settings.api_key_file)
            authorization = f' -H "Authorization: Bearer {key}"'
        return f"curl {shlex.quote(self.url + path)}{authorization}"

    def _curl_line(self, runner: ModelRunner) -> str:
        task = runner.proxy.task or "generate"
        name = {"model": runner.proxy.name} if self.manager.gateway.router.routes_by_name else {}
        body = json.dumps(name | SAMPLE_REQUESTS[task], ensure_ascii=False)
        return f"{self._curl(ROUTES[task])} -d {shlex.quote(body)}"


def _as_served(runner: ModelRunner) -> ServedModel:
    proxy = runner.proxy
    ready = runner.last_start
    served = ServedModel(
        proxy.name,
        proxy.state.value,
        ready.plan.backend_name if ready and ready.plan else runner.workspace.settings.backend,
        engine_pid=ready.engine_pid if ready and proxy.is_loaded else None,
        engine_log=runner.logs[-1] if runner.logs else None,
        task=proxy.task,
        earlier_logs=runner.logs[:-1],
    )
    if (card := proxy.card) and card.model:  # An attached engine does not say what its model can do.
        served = replace(served, context=card.context, digest=card.digest)
        served = replace(served, calls_tools=card.calls_tools, takes_images=card.takes_images)
    return served


def _in_a_shell(key: ApiKey, file: Path | None) -> str:
    """What a shell expands to the key, so that the key itself is not printed."""
    if key.line is None:
        return f"$({_file_reader(file)})" if file else "$STOKER_API_KEY"
    reader = _file_reader(file) if file else "printenv STOKER_API_KEY | tr -d '\\r'"
    if key.is_quoted:
        return f"""$({reader} | awk -F'"' 'NR=={key.line} {{print $2}}')"""
    return f"$({reader} | awk 'NR=={key.line} {{print $1}}')"


def _file_reader(file: Path) -> str:
    """A command that prints a file, without the byte order mark and carriage returns of a Windows editor."""
    path = shlex.quote(str(file))
    with suppress(OSError):
        data = file.read_bytes() if file.is_file() else b""
        if not data.startswith(BYTE_ORDER_MARKS) and b"\r" not in data:
            return f"cat {path}"
    return f"LC_ALL=C tr -cd '[:print:]\\t\\n' < {path}"
