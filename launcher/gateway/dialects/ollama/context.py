"""The `context` of /api/generate: the conversation so far, as numbers that the client sends back.

Ollama's numbers are tokens. Ours are the messages as JSON, three bytes in each, so that the next turn goes
through the chat template, on any engine, and the server stores nothing.
"""

import json
from collections.abc import Sequence
from contextlib import suppress

from launcher.backend.api import HttpError, Json

WIDTH = 3  # bytes, so that each number fits a client's 32-bit integer
VERSION = int.from_bytes(b"St1", "big")  # the first number. No model has a token with this id.


def pack_context(messages: Sequence[Json]) -> list[int]:
    """Images are left out, as they are in Ollama."""
    turns = [[message["role"], _text_of(message["content"])] for message in messages]
    data = json.dumps(turns, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
    data += b" " * (-len(data) % WIDTH)
    return [VERSION, *(int.from_bytes(data[at : at + WIDTH], "big") for at in range(0, len(data), WIDTH))]


def unpack_context(numbers: list[int]) -> list[Json]:
    if not numbers:
        return []
    if numbers[0] == VERSION:
        with suppress(ValueError, TypeError, OverflowError, RecursionError):
            turns = json.loads(b"".join(number.to_bytes(WIDTH, "big") for number in numbers[1:]))
            if all(isinstance(role, str) and isinstance(text, str) for role, text in turns):
                return [{"role": role, "content": text} for role, text in turns]
    message = "context must be the whole list from an earlier reply of this server. Or use /api/chat."
    raise HttpError(400, message, "unsupported_parameter", "context")


def _text_of(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
