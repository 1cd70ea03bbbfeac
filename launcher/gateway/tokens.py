"""Tokenizes as the engine does: on its own routes, or else with the model's tokenizer.json."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.backend import Api
from launcher.gateway.adapt import for_engine, unsupported
from launcher.gateway.engine_client import EngineClient
from launcher.gateway.errors import HttpError
from launcher.gateway.request import PREFILL, Request

# The fields of a chat that a template may read.
IN_THE_PROMPT = frozenset(
    """messages tools tool_choice parallel_tool_calls response_format reasoning_effort chat_template_kwargs
    add_generation_prompt continue_final_message""".split()
)


class Tokenizer:
    def __init__(self, client: EngineClient, apis: Mapping[str, Api]) -> None:
        self._client, self._upstream = client, client.upstream
        self._path = self._upstream.pooling_tokenizer
        self._routes = None if self._path else self._upstream.api.token_routes
        self._able = [name for name, api in apis.items() if api.token_routes]
        self._count_route = self._routes.count_route if self._routes else None
        self._continues: bool | None = None

    async def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if routes := self._routes:
            body = {routes.text_field: text, routes.special_field: add_special_tokens}
            return list(await self._ask("/tokenize", body, "tokens"))
        return await asyncio.to_thread(
            lambda: list(self._file.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        )

    async def decode(self, tokens: list[int]) -> str:
        if (vocabulary := self._upstream.vocabulary) and max(tokens, default=0) >= vocabulary:
            raise HttpError(400, f"tokens must be ids below {vocabulary}.", param="tokens")
        if routes := self._routes:
            return str(await self._ask("/detokenize", {"tokens": tokens}, routes.text_field))
        return await asyncio.to_thread(lambda: str(self._file.decode(tokens, skip_special_tokens=False)))

    async def encode_chat(self, request: Request) -> list[int]:
        if not self._routes:
            raise unsupported("the token ids of messages", self._upstream, self._able, "messages")
        if self._routes.template_route:
            return await self.encode(await self.render(request))
        return list(await self._ask("/tokenize", self._prompt_fields(request), "tokens"))

    async def render(self, request: Request) -> str:
        """Empty if the engine does not show its prompts."""
        route = self._routes and self._routes.template_route
        return str(await self._ask(route, self._prompt_fields(request), "prompt")) if route else ""

    async def count(self, request: Request) -> int | None:
        """The tokens of a request's first prompt. None if only generating would show them."""
        if self._routes is None:
            return None
        if not request.is_chat:
            prompt = request.prompts[0]
            return len(await self.encode(prompt) if isinstance(prompt, str) else prompt)
        if self._count_route:
            try:
                return int(await self._ask(self._count_route, self._prompt_fields(request), "input_tokens"))
            except HttpError as error:
                if error.status != 404:
                    raise
                self._count_route = None
        if request.media_parts and self._routes.template_route:  # A rendered image is only a marker.
            return None
        return len(await self.encode_chat(request))

    async def can_continue(self, request: Request) -> bool:
        """Whether a reply to this chat can be begun for the model. Old builds would begin a new turn."""
        if self._continues is None:
            messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One, two"}]
            prompt = ""
            with suppress(HttpError):
                prompt = await self.render(Request({"messages": messages, **PREFILL}))
            self._continues = prompt.endswith("One, two")
        return self._continues and request.fields["messages"][-1]["role"] != "assistant"

    def _prompt_fields(self, request: Request) -> dict[str, Any]:
        body = for_engine(request, self._upstream)
        return {name: value for name, value in body.items() if name in IN_THE_PROMPT}

    async def _ask(self, route: str, body: dict[str, Any], key: str) -> Any:
        reply = await self._client.ask(route, body, "")
        if key not in reply:
            raise HttpError(502, f"The engine's reply to {route} has no {key}.", "engine_failed")
        return reply[key]

    @cached_property
    def _file(self) -> Any:
        """On first use, since a large vocabulary takes 100 MB."""
        if (tokenizer := read_tokenizer(self._path or self._upstream.tokenizer)) is None:
            what = "tokenizing without a readable tokenizer.json of the model"
            raise unsupported(what, self._upstream, self._able)
        return tokenizer


def read_tokenizer(path: Path | None) -> Any:
    """A `tokenizers.Tokenizer`; None if the file is missing or damaged."""
    from tokenizers import Tokenizer as FileTokenizer

    try:
        tokenizer = FileTokenizer.from_file(str(path))
    except Exception:  # The library raises nothing narrower.
        return None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
