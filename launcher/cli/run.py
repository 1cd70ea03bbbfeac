"""serve MODEL"""

import json
import os
import shlex
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.command import ModelArgument, Session, with_settings
from launcher.errors import usage_error
from launcher.files import decode
from launcher.settings import DEADLINES, PLANNING, SERVING

if TYPE_CHECKING:
    from launcher.gateway.server import Gateway
    from launcher.server.registry import Registration
    from launcher.server.supervisor import Ready


@with_settings(*PLANNING, *SERVING, *DEADLINES)
def run(
    session: Session,
    model: ModelArgument,
    detach: Annotated[
        bool, typer.Option("--detach", help="Return once it is ready, and keep serving.")
    ] = False,
) -> None:
    """Serve MODEL. The word `run` may be left out; arguments after `--` go to the engine."""
    if detach:
        from launcher.cli.detach import run_detached

        return run_detached(session)
    try:
        return _serve(session, model)
    except KeyboardInterrupt:
        return session.reporter.fact("Stopped", "on request")


def _serve(session: Session, model: str) -> None:
    from launcher.planning.gather import gather_facts, load_backends
    from launcher.process.probe import in_background

    settings = session.settings
    if settings.nodes > 1 and (settings.node_rank is None or not settings.leader):
        raise usage_error(
            "--nodes needs this node's rank and the first node's address.", "Give --node-rank and --leader."
        )
    if settings.attach and settings.draft:
        message = "--draft is for an engine that Stoker starts, and --attach names one that runs."
        raise usage_error(message, "Give that engine its draft yourself, and leave out --draft.")
    # The Hub's round trips take as long as the imports below.
    gathering = (
        None if settings.attach else in_background(partial(gather_facts, model, settings, to_run=True))
    )

    from launcher.gateway.server import Gateway
    from launcher.server.attach import attach
    from launcher.server.registry import registered
    from launcher.server.supervisor import supervise

    apis = {backend.name: backend.api for backend in load_backends()[0]}
    with (
        Gateway(settings.name or model, apis, session) as gateway,
        registered(gateway.name, gateway.url, session) as entry,
    ):
        on_ready = partial(_announce, session, gateway, entry)
        if gathering is None:
            attach(model, gateway, session, on_ready)
        facts = gathering.result()
        gateway.rename(settings.name or facts.replaces or facts.models[0].origin.name)
        entry.update(name=gateway.name)
        supervise(facts, gateway, session, on_ready)


def _announce(session: Session, gateway: "Gateway", entry: "Registration", ready: "Ready") -> None:
    backend = ready.plan.backend if ready.plan else session.settings.backend
    entry.update(state="ready", backend=backend, engine_pid=ready.engine_pid, engine_log=ready.log)
    if ready.doubt:
        from launcher.server.starts import with_evidence

        advice = (
            "Check that its config, tokenizer and weights belong together. --strict refuses such a model."
        )
        session.reporter.warn(f"DOUBTFUL: {with_evidence(ready.doubt)}\n{advice}")
    caveat = " (sanity: doubtful)" if ready.doubt else ""
    if session.invocation.has_answered:
        return session.reporter.fact("Ready", f"again{caveat}")
    session.reporter.fact("Ready", f"{gateway.url}/v1{caveat}")
    session.reporter.fact("Try", _curl_line(gateway, session))
    document = {"url": gateway.url, "name": gateway.name, "pid": os.getpid(), "engine_pid": ready.engine_pid}
    return session.answer(
        {**document, "sanity": ready.sanity, "plan": ready.plan and ready.plan.to_json()},
        lambda: None,
        one_line=True,
    )


def _key_reader(file: Path) -> str:
    """A command that prints the key, without the byte order mark and carriage return of a Windows editor."""
    is_plain = (
        file.is_file() and file.read_bytes().removesuffix(b"\n") == decode(file.read_bytes()).strip().encode()
    )
    path = shlex.quote(str(file))
    return f"cat {path}" if is_plain else f"LC_ALL=C tr -cd '[:print:]' < {path}"


def _curl_line(gateway: "Gateway", session: Session) -> str:
    settings = session.settings
    key = f"$({_key_reader(settings.api_key_file)})" if settings.api_key_file else "$STOKER_API_KEY"
    authorization = f' -H "Authorization: Bearer {key}"' if settings.key() else ""
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 40})
    return f"curl {shlex.quote(f'{gateway.url}/v1/chat/completions')}{authorization} -d {shlex.quote(body)}"
