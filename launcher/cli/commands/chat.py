"""serve chat"""

import json
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer

from launcher.causes import ExitCode
from launcher.cli.options import Session, with_settings
from launcher.cli.output import CONTROL_CODES, show
from launcher.errors import StokerError, during
from launcher.units import MIB

LONGEST_EVENT = 16 * MIB
FIXES = {400: "/clear starts a new conversation.", 401: "Set STOKER_API_KEY, or give --api-key-file."}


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
        url = found.url
        model = model or next((each for each in models if each.task == "generate"), models[0]).name
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    for line in _lines():
        if line == "/clear":
            messages = list(opening)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            reply = _print_reply(url, {"model": model, "max_tokens": max_tokens, "messages": asked}, session)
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


def _print_reply(url: str, body: dict[str, Any], session: Session) -> str:
    """Print the answer as it comes, and return it. Reasoning goes to stderr, and not into a pipe."""
    import asyncio

    pieces = []

    async def print_pieces() -> None:
        was_thinking = False
        async for delta in _stream(url, body, session):
            thought = delta.get("reasoning_content")
            if thought or was_thinking:
                print(CONTROL_CODES.sub("", thought or "\n"), end="", file=sys.stderr, flush=True)
            was_thinking = bool(thought)
            pieces.append(delta.get("content") or "")
            print(CONTROL_CODES.sub("", pieces[-1]), end="", flush=True)

    with suppress(KeyboardInterrupt):  # Ctrl-C cuts the reply short, and the chat goes on.
        asyncio.run(print_pieces())
    show()
    return "".join(pieces)


async def _stream(url: str, body: dict[str, Any], session: Session) -> AsyncIterator[dict[str, Any]]:
    """The deltas of a streamed chat completion."""
    import aiohttp

    key = session.settings.key()
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    seconds = session.settings.stall_timeout
    timeout = aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)
    try:
        async with aiohttp.request(
            "POST",
            f"{url}/v1/chat/completions",
            json={**body, "stream": True},
            headers=headers,
            timeout=timeout,
            read_bufsize=LONGEST_EVENT,
        ) as response:
            if response.status != 200:
                text = await response.text("utf-8", errors="replace")
                message = f"The server answered {response.status}: {text[:500]}"
                raise StokerError("request-refused", message, FIXES.get(response.status))
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line.removeprefix(b"data:"))
                if "error" in event:
                    message = event["error"]["message"]
                    raise StokerError("engine-failed", message, "Try again.", ExitCode.ENGINE_FAILED)
                for choice in event["choices"]:
                    yield choice["delta"]
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
        raise StokerError("server-not-found", f"Cannot talk to {url}: {error}.") from error
