"""serve chat"""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer

from launcher.causes import ExitCode
from launcher.cli.options import Session, with_settings
from launcher.cli.output import CONTROL_CODES, show
from launcher.errors import StokerError, during


@with_settings("api_key_file", "stall_timeout")
@during("serve")
def chat(
    session: Session,
    server: Annotated[
        str | None, typer.Argument(help="A name, port, pid or URL, if several are running.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    max_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The longest reply.")] = 1024,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of a server's several models.")
    ] = None,
) -> None:
    """Chat with a running server. /clear forgets the conversation, and Ctrl-D ends it."""
    from launcher.server.registry import find_server

    if server and "://" in server:
        url = server.rstrip("/").removesuffix("/v1")
    else:
        found = find_server(session.settings.home, server)
        models = found.models_called(server)
        url, model = found.url, model or next((m for m in models if m.task == "generate"), models[0]).name
    opening = [{"role": "system", "content": system}] if system else []
    messages, fields = list(opening), {"model": model, "max_tokens": max_tokens}
    for line in _lines():
        if line == "/clear":
            messages = list(opening)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            reply = _print_reply(_stream(url, {**fields, "messages": asked}, session))
        except StokerError as error:
            if not sys.stdin.isatty():
                raise
            session.reporter.error(error)
        else:
            messages = [*asked, {"role": "assistant", "content": reply}]


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
    with suppress(EOFError):
        while (line := input("> " if sys.stdin.isatty() else "").strip()) != "/exit":
            if line:
                yield line


def _print_reply(pieces: Iterator[str]) -> str:
    reply = ""
    with suppress(KeyboardInterrupt):  # Ctrl-C cuts the reply short, and the chat goes on.
        for piece in pieces:
            reply += piece
            print(CONTROL_CODES.sub("", piece), end="", flush=True)
    show()
    return reply


def _print_thought(text: str) -> None:
    """On stderr, so that a pipe gets only the answer."""
    print(CONTROL_CODES.sub("", text), end="", file=sys.stderr, flush=True)


def _stream(url: str, body: dict[str, Any], session: Session) -> Iterator[str]:
    import http.client
    import urllib.error
    import urllib.request

    key = session.settings.key()
    headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
    was_thinking = False
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        request = urllib.request.Request(
            f"{url}/v1/chat/completions", json.dumps({**body, "stream": True}).encode(), headers
        )
        with direct.open(request, timeout=session.settings.stall_timeout) as response:
            for event in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
                if "error" in event:
                    raise StokerError(
                        "engine-failed", event["error"]["message"], "Try again.", ExitCode.ENGINE_FAILED
                    )
                for delta in (choice["delta"] for choice in event["choices"]):
                    if thought := delta.get("reasoning_content"):
                        _print_thought(thought)
                    elif was_thinking:
                        _print_thought("\n")
                    was_thinking = bool(thought)
                    yield delta.get("content") or ""
    except urllib.error.HTTPError as error:
        fixes = {400: "/clear starts a new conversation.", 401: "Set STOKER_API_KEY, or give --api-key-file."}
        message = f"The server answered {error.code}: {error.read().decode(errors='replace')[:500]}"
        raise StokerError("request-refused", message, fixes.get(error.code)) from error
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise StokerError("server-not-found", f"Cannot talk to {url}: {error}.") from error
