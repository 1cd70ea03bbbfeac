"""How to tokenize on an engine's own routes."""

from collections.abc import Awaitable, Callable
from typing import Any

from launcher.backend.api.request import Json

# Posts JSON to a route of the engine, and returns one field of the reply: `ask(route, body, field)`.
Ask = Callable[[str, Json, str], Awaitable[Any]]


class TokenRoutes:
    """An engine's /tokenize and /detokenize, in vLLM's form. Each start of the engine uses its own copy."""

    async def encode(self, ask: Ask, text: str, add_special_tokens: bool) -> list[int]:
        """The token ids of a text."""
        return list(
            await ask("/tokenize", {"prompt": text, "add_special_tokens": add_special_tokens}, "tokens")
        )

    async def decode(self, ask: Ask, tokens: list[int]) -> str:
        """The text of token ids."""
        return str(await ask("/detokenize", {"tokens": tokens}, "prompt"))

    async def encode_chat(self, ask: Ask, chat: Json) -> list[int]:
        """The token ids of a chat's prompt. `chat` has the request fields that a template may read."""
        return list(await ask("/tokenize", chat, "tokens"))

    async def count_chat(self, ask: Ask, chat: Json, has_media: bool) -> int | None:
        """The number of tokens in a chat's prompt, or None if the engine cannot tell."""
        return len(await self.encode_chat(ask, chat))

    async def render_chat(self, ask: Ask, chat: Json) -> str:
        """A chat's prompt as text, or "" if the engine cannot show it."""
        return ""
