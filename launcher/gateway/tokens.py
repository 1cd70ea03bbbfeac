"""Tokenizes with the model's tokenizer.json, or else on the engine's own routes."""

import asyncio
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from launcher.backend.api import Api, HttpError, Request, refusing_messages
from launcher.files import decode, file_stamp
from launcher.gateway.checks.features import unsupported
from launcher.gateway.engine_client import EngineClient, as_utf8
from launcher.gateway.upstream import Upstream

# The fields of a chat that a template may read.
IN_THE_PROMPT = frozenset(
    """messages tools tool_choice parallel_tool_calls response_format reasoning_effort chat_template_kwargs
    add_generation_prompt continue_final_message""".split()
)
# The library needs up to 500 bytes for each character of a text. So long texts take turns on one thread.
LONG_TEXT = 16_384
_long_texts = ThreadPoolExecutor(1, "long-texts")
MOST_TOKENS_FROM_A_CUT = 16  # that a cut through a word or a special token adds
TOKENIZERS_KEPT = 4
_reading = threading.Lock()  # so that two threads never parse the same file


class _Encoded(NamedTuple):
    text: str
    add_special_tokens: bool
    ids: tuple[int, ...]


class Tokenizer:
    def __init__(self, client: EngineClient, apis: Mapping[str, Api]) -> None:
        self._client = client
        self._upstream = client.upstream
        self.has_pooling_file = self._upstream.pooling_tokenizer is not None
        self._routes = None if self.has_pooling_file else copy(self._upstream.api.token_routes)
        self._text_routes = None if self._upstream.rules.tokenizer else self._routes
        renders_here = self._routes is None or self._upstream.api.gets_rendered_chats
        self._template = self._upstream.rules.template if renders_here else None
        self._able = [name for name, api in apis.items() if api.token_routes]
        self._continues: bool | None = None
        self._last_encoded: _Encoded | None = None
        self._file: Any = None
        self._loading = asyncio.Lock()

    @property
    def can_encode(self) -> bool:
        """False for an attached engine that has no routes for it, and whose model is not on this disk."""
        path = self._upstream.tokenizer
        return bool(self._routes or self.has_pooling_file or (path and path.is_file()))

    async def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The last text is remembered, because one stage counts a prompt and the next one sends it."""
        last = self._last_encoded
        if last and last.text == text and last.add_special_tokens == add_special_tokens:
            return list(last.ids)
        (ids,) = await self.encode_batch([text], add_special_tokens)
        self._last_encoded = _Encoded(text, add_special_tokens, tuple(ids))
        return ids

    async def encode_batch(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[list[int]]:
        if self._text_routes:
            return [await self._text_routes.encode(self.ask, text, add_special_tokens) for text in texts]
        thread = _long_texts if any(len(text) >= LONG_TEXT for text in texts) else None
        encode = partial(_encode_with, await self.file(), texts, add_special_tokens)
        return await asyncio.get_running_loop().run_in_executor(thread, encode)

    async def count_at_least(self, text: str) -> int:
        """A close lower bound for a long text's tokens. Counting in pieces needs little memory."""
        count = 0
        for start in range(0, len(text), LONG_TEXT):
            ids = await self.encode(text[start : start + LONG_TEXT], add_special_tokens=False)
            count += len(ids) - MOST_TOKENS_FROM_A_CUT
        return count

    async def cut(self, text: str, tokens: int) -> str:
        """The longest start of a text that has at most so many tokens of its own."""
        if self.has_pooling_file:
            encode = (await self.file()).encode_batch
            (encoded,) = await asyncio.to_thread(encode, [text], add_special_tokens=False)
            return text[: encoded.offsets[tokens][0]].rstrip() if tokens < len(encoded) else text
        fits = 0  # Found by bisection, since an engine gives no offsets.
        too_long = len(text) + 1
        while too_long - fits > 1:
            middle = (fits + too_long) // 2
            if len(await self.encode(text[:middle], add_special_tokens=False)) <= tokens:
                fits = middle
            else:
                too_long = middle
        return text[:fits]

    async def decode(self, tokens: list[int]) -> str:
        vocabulary = self._upstream.vocabulary
        if vocabulary and max(tokens, default=0) >= vocabulary:
            raise HttpError(400, f"tokens must be ids below {vocabulary}.", param="tokens")
        if self._text_routes:
            return await self._text_routes.decode(self.ask, tokens)
        return str(await asyncio.to_thread((await self.file()).decode, tokens, skip_special_tokens=False))

    async def encode_chat(self, request: Request) -> list[int]:
        if self._template and not request.media_parts:
            return await self.encode(await self.render(request), add_special_tokens=False)
        if not self._routes:
            raise unsupported("the token ids of these messages", self._upstream, self._able, "messages")
        return await self._routes.encode_chat(self.ask, self._prompt_fields(request))

    async def render(self, request: Request) -> str:
        """A chat's prompt as text, or "" if the engine does not show its prompts."""
        if self._template:
            render = self._template.render_resumed if request.is_resumed else self._template.render
            with refusing_messages():
                return await asyncio.to_thread(render, request.fields)
        return await self._routes.render_chat(self.ask, self._prompt_fields(request)) if self._routes else ""

    async def count_text(self, request: Request) -> int | None:
        """The tokens of a first prompt that is plain text, or a chat that we can render. Otherwise None."""
        if request.is_chat:
            can_render = self._upstream.rules.template and not request.media_parts
            return len(await self.encode_chat(request)) if can_render else None
        prompt = request.prompts[0]
        return len(await self.encode(prompt)) if isinstance(prompt, str) else None

    async def count(self, request: Request) -> int | None:
        """The tokens of a request's first prompt. None if only generating would show them."""
        if self._routes is None:
            return None
        if not request.is_chat:
            prompt = request.prompts[0]
            return len(await self.encode(prompt) if isinstance(prompt, str) else prompt)
        if self._template and not request.media_parts:
            return len(await self.encode_chat(request))
        return await self._routes.count_chat(self.ask, self._prompt_fields(request), request.media_parts > 0)

    async def can_continue(self, request: Request) -> bool:
        """Whether a reply to this chat can be prefilled. Some engines would begin a new turn instead."""
        if self._continues is None:
            sample = Request({"messages": [{"role": "user", "content": "Count."}]}).continuing("One, two")
            prompt = ""
            with suppress(HttpError):
                prompt = await self.render(sample)
            self._continues = self._routes is not None and prompt.endswith("One, two")
        return self._continues and request.fields["messages"][-1]["role"] != "assistant"

    def _prompt_fields(self, request: Request) -> dict[str, Any]:
        body = self._upstream.request_body(request)
        return {name: value for name, value in body.items() if name in IN_THE_PROMPT}

    async def ask(self, route: str, body: dict[str, Any], key: str) -> Any:
        """Post to a route of the engine, and return one field of its reply."""
        reply = await self._client.ask(route, body)
        if key not in reply:
            raise HttpError(502, f"The engine's reply to {route} has no {key}.", "engine_failed")
        return reply[key]

    async def file(self) -> Any:
        """The model's `tokenizers.Tokenizer`, read on first use, since a large vocabulary takes 100 MB."""
        async with self._loading:
            self._file = self._file or await asyncio.to_thread(self._read_file)
        return self._file

    def _read_file(self) -> Any:
        try:
            return read_tokenizer(self._upstream)
        except Exception:  # The library raises nothing narrower.
            what = "tokenizing without a readable tokenizer.json of the model"
            raise unsupported(what, self._upstream, self._able) from None


def read_tokenizer(upstream: Upstream) -> Any:
    """The model's `tokenizers.Tokenizer`. The latest few are kept, for models that are loaded again."""
    path = Path(str(upstream.pooling_tokenizer or upstream.tokenizer))
    markers = upstream.rules.markers
    with _reading:
        return _parse_tokenizer(path, file_stamp(path), tuple(sorted(markers, key=markers.__getitem__)))


@lru_cache(maxsize=TOKENIZERS_KEPT)
def _parse_tokenizer(path: Path, stamp: object, markers: tuple[str, ...]) -> Any:
    from tokenizers import Tokenizer as FileTokenizer

    tokenizer = FileTokenizer.from_str(decode(path.read_bytes()))
    # Some markers are declared only in tokenizer_config.json.
    tokenizer.add_special_tokens([text for text in markers if tokenizer.token_to_id(text) is None])
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _encode_with(tokenizer: Any, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
    for text in texts:
        as_utf8(text)  # The library would raise a TypeError for half of a surrogate pair.
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]
