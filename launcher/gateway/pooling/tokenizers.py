"""Tokenizes the texts to embed or rank: with the model's own file, or else on the engine."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from launcher.gateway.engine_client import EngineClient
from launcher.gateway.tokens import Tokenizer

Ids = list[int]
SAMPLE = "a"


@dataclass(frozen=True)
class Layout:
    """The special tokens around one text or a pair."""

    gaps: Sequence[Ids]  # before, between and after the texts
    shifts: Sequence[int] = (0,)  # added to each text's ids

    @property
    def special(self) -> int:
        return sum(map(len, self.gaps))

    def join(self, *texts: Ids) -> Ids:
        joined = list(self.gaps[0])
        for ids, shift, gap in zip(texts, self.shifts, self.gaps[1:], strict=True):
            joined += [token + shift for token in ids] if shift else ids
            joined += gap
        return joined


class FileTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    async def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Without special tokens."""
        encode = self._tokenizer.encode_batch_fast
        return await asyncio.to_thread(lambda: [each.ids for each in encode(texts, add_special_tokens=False)])

    async def cut(self, text: str, tokens: int) -> str:
        (encoded,) = await asyncio.to_thread(self._tokenizer.encode_batch, [text], add_special_tokens=False)
        return text[: encoded.offsets[tokens][0]].rstrip() if tokens < len(encoded) else text

    async def layout(self, texts: int = 1) -> Layout:
        """Each id is raised by its token's type times the vocabulary, which only a pair's ever are."""
        sample, size = self._tokenizer.encode(*[SAMPLE] * texts), self._tokenizer.get_vocab_size()
        gaps, shifts, was_special = [Ids()], [], True
        for token, kind, is_special in zip(
            sample.ids, sample.type_ids, sample.special_tokens_mask, strict=True
        ):
            shift = kind * size if texts > 1 else 0
            if is_special:
                gaps[-1].append(token + shift)
            elif was_special:
                gaps.append([])
                shifts.append(shift)
            was_special = is_special
        return Layout(gaps, shifts)


class EngineTokenizer:
    def __init__(self, client: EngineClient) -> None:
        self._tokenizer = Tokenizer(client, {})

    async def encode(self, texts: Sequence[str]) -> list[Ids]:
        return [await self._tokenizer.encode(text, add_special_tokens=False) for text in texts]

    async def cut(self, text: str, tokens: int) -> str:
        """By bisection, since the engine gives no offsets, and decoding loses what it does not know."""
        fits, too_long = 0, len(text) + 1
        while too_long - fits > 1:
            middle = (fits + too_long) // 2
            (ids,) = await self.encode([text[:middle]])
            fits, too_long = (middle, too_long) if len(ids) <= tokens else (fits, middle)
        return text[:fits]

    async def layout(self) -> Layout:
        whole, (own,) = await self._tokenizer.encode(SAMPLE), await self.encode([SAMPLE])
        start = whole.index(own[0])
        return Layout((whole[:start], whole[start + len(own) :]))
