"""Scores pairs for a reranker that is a language model, from the last hidden state of each pair's prompt."""

import asyncio
from collections.abc import Sequence
from operator import mul

from launcher.backend.api import HttpError
from launcher.gateway.pooling.lengths import Limit
from launcher.gateway.pooling.vectors import Vector
from launcher.gateway.tokens import Tokenizer
from launcher.gateway.upstream import Upstream
from launcher.models.formats.output_layer import read_row
from launcher.models.pooling import TokenScoring
from launcher.models.templates.rendering import compile_template


class TokenScorer:
    def __init__(self, scoring: TokenScoring, upstream: Upstream, tokenizer: Tokenizer) -> None:
        self._scoring = scoring
        self.has_own_head = scoring.has_own_head
        self._files = upstream.weights.paths
        self._tokenizer = tokenizer
        self._weights: list[float] | None = None

    async def prompts(
        self, query: str, documents: Sequence[str], instruction: str | None, limit: Limit
    ) -> list[list[int]]:
        """The ids of each pair's prompt. Truncating shortens the texts, and never what surrounds them."""
        instruction = self._scoring.instruction if instruction is None else instruction
        known: dict[str, list[int]] = {}  # Most pieces are the same for every document.

        async def encode(query: str, document: str) -> list[int]:
            pieces = self._render(query, document, instruction)
            new = [piece for piece in pieces if piece not in known]
            known.update(zip(new, await self._tokenizer.encode_batch(new), strict=True))
            return [id for piece in pieces for id in known[piece]]

        prompts = []
        for at, document in enumerate(documents):
            texts = [query, document]
            while len(ids := await encode(*texts)) > limit.tokens:
                first, second = map(len, await self._tokenizer.encode_batch(texts))
                place = f"the query with document {at}"
                kept = limit.keep_pair(first, second, len(ids) - first - second, place)
                texts = [await self._tokenizer.cut(*pair) for pair in zip(texts, kept, strict=True)]
            prompts.append(ids)
        return prompts

    async def scores(self, states: Sequence[Vector]) -> list[float]:
        """The logit of yes, less that of no."""
        weights = self._weights = self._weights or await self._read_weights(len(states[0]))
        return await asyncio.to_thread(lambda: [sum(map(mul, state, weights)) for state in states])

    def _render(self, query: str, document: str, instruction: str) -> list[str]:
        messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        if instruction:
            messages.insert(0, {"role": "system", "content": instruction})
        variables = {"query": query, "document": document, "instruction": instruction, "messages": messages}
        variables |= self._scoring.variables
        try:  # Jinja drops a final newline, so a piece without code is taken as it is.
            return [
                compile_template(piece).render(variables) if "{" in piece else piece
                for piece in self._scoring.pieces
            ]
        except Exception as error:  # A template is a program, and can raise anything.
            raise HttpError(400, f"The model's template refuses this pair: {error!s:.300}") from error

    async def _read_weights(self, width: int) -> list[float]:
        yes = await self._row(self._scoring.yes, width)
        if self._scoring.no is None:
            return yes
        no = await self._row(self._scoring.no, width)
        return [first - second for first, second in zip(yes, no, strict=True)]

    async def _row(self, token: str | int, width: int) -> list[float]:
        ids = [token] if isinstance(token, int) else await self._tokenizer.encode(token, False)
        try:
            if len(ids) != 1:
                raise ValueError(f"{token!r} is not one token")
            return await asyncio.to_thread(read_row, self._files, ids[0], width)
        except (ValueError, OSError) as error:
            raise HttpError(500, f"This model cannot rerank: {error}.", "engine_failed") from error
