"""Tells the user, `serve ps` and systemd how a server's models are doing."""

import json
import os
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.cli.options import Session
from launcher.files import decode
from launcher.gateway.model_state import ModelState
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
        states = ", ".join(
            f"{runner.proxy.name}: {runner.proxy.state.value}" for runner in self.manager.runners
        )
        self.notifier.summary = f"{self.url} ({states})"
        if not self.session.invocation.has_answered and all(
            runner.last_start for runner in self.manager.runners
        ):
            self._say_ready()
            self.notifier.ready()

    def _say_ready(self) -> None:
        models = list(map(_to_json, self.manager.runners))
        caveat = " (sanity: doubtful)" if any(model["sanity"] != "ok" for model in models) else ""
        self.session.reporter.fact("Ready", f"{self.url}/v1{caveat}")
        self.session.reporter.fact("Try", "\n".join(map(self._curl_line, self.manager.runners)))
        document = {"url": self.url, "pid": os.getpid(), **models[0]}
        self.session.answer({**document, "models": models}, lambda: None, one_line=True)

    def _curl_line(self, runner: ModelRunner) -> str:
        settings = self.session.settings
        task = runner.proxy.task or "generate"
        authorization = ""
        if settings.api_key_file:
            authorization = f' -H "Authorization: Bearer $({_key_reader(settings.api_key_file)})"'
        elif settings.key():
            authorization = ' -H "Authorization: Bearer $STOKER_API_KEY"'
        name = {"model": runner.proxy.name} if len(self.manager.runners) > 1 else {}
        body = json.dumps(name | SAMPLE_REQUESTS[task], ensure_ascii=False)
        return f"curl {shlex.quote(self.url + ROUTES[task])}{authorization} -d {shlex.quote(body)}"


def _as_served(runner: ModelRunner) -> ServedModel:
    ready = runner.last_start
    backend = ready.plan.backend_name if ready and ready.plan else runner.workspace.settings.backend
    pid = ready.engine_pid if ready and runner.proxy.state is ModelState.READY else None
    log = runner.logs[-1] if runner.logs else None
    return ServedModel(
        runner.proxy.name, runner.proxy.state.value, backend, pid, log, runner.proxy.task, runner.logs[:-1]
    )


def _to_json(runner: ModelRunner) -> dict[str, Any]:
    ready = runner.last_start
    assert ready is not None
    plan = ready.plan and ready.plan.to_json()
    return {"name": runner.proxy.name, "engine_pid": ready.engine_pid, "sanity": ready.sanity, "plan": plan}


def _key_reader(file: Path) -> str:
    """A command that prints the key, without the byte order mark and carriage return of a Windows editor."""
    is_plain = (
        file.is_file() and file.read_bytes().removesuffix(b"\n") == decode(file.read_bytes()).strip().encode()
    )
    path = shlex.quote(str(file))
    return f"cat {path}" if is_plain else f"LC_ALL=C tr -cd '[:print:]' < {path}"
