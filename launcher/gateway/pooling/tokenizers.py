"""Tokenizes the texts to embed or rank: with the model's own file, or else on the engine."""

import asyncio
from collections.abc import Sequence
from typing import Any

from launcher.backend.api import TokenLayout
from launcher.gateway.engine_client import EngineClient
from launcher.gateway.tokens import Tokenizer

Ids = list[int]
SAMPLE = "a"


class FileTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    async def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Without special tokens."""
        encode = self.tokenizer.encode_batch_fast
        return await asyncio.to_thread(lambda: [each.ids for each in encode(texts, add_special_tokens=False)])

    async def cut(self, text: str, tokens: int) -> str:
        (encoded,) = await asyncio.to_thread(self.tokenizer.encode_batch, [text], add_special_tokens=False)
        return text[: encoded.offsets[tokens][0]].rstrip() if tokens < len(encoded) else text

    async def layout(self) -> TokenLayout:
        sample = self.tokenizer.encode(SAMPLE)
        own = [at for at, is_special in enumerate(sample.special_tokens_mask) if not is_special]
        return TokenLayout((sample.ids[: own[0]], sample.ids[own[-1] + 1 :]))


class EngineTokenizer:
    def __init__(self, client: EngineClient) -> None:
        self._tokenizer = Tokenizer(client, {})

    async def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [await self._tokenizer.encode(text, add_special_tokens=False) for text in texts]

    async def cut(self, text: str, tokens: int) -> str:
        """Find the longest start that fits by bisection, since the engine gives no offsets."""
        fits = 0
        too_long = len(text) + 1
        while too_long - fits > 1:
            middle = (fits + too_long) // 2
            (ids,) = await self.encode([text[:middle]])
            if len(ids) <= tokens:
                fits = middle
            else:
                too_long = middle
        return text[:fits]

    async def layout(self) -> TokenLayout:
        whole = await self._tokenizer.encode(SAMPLE)
        (own,) = await self.encode([SAMPLE])
        start = whole.index(own[0])
        return TokenLayout((whole[:start], whole[start + len(own) :]))
