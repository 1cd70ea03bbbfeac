"""How to ask an engine for embeddings and rerank scores."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any

from launcher.backend.api.request import Json

BATCH_INPUTS = 256


@dataclass(frozen=True)
class TokenLayout:
    """The special tokens around one text or a pair."""

    gaps: Sequence[list[int]]  # before, between and after the texts
    shifts: Sequence[int] = (0,)  # added to each text's ids

    @property
    def special(self) -> int:
        return sum(map(len, self.gaps))

    def join(self, *texts: list[int]) -> list[int]:
        joined = list(self.gaps[0])
        for ids, shift, gap in zip(texts, self.shifts, self.gaps[1:], strict=True):
            joined += [token + shift for token in ids] if shift else ids
            joined += gap
        return joined


class Batcher:
    """Divides a request's inputs into batches, so that other requests get their turn between two."""

    async def batches(self, lengths: Sequence[int]) -> AsyncGenerator[slice, None]:
        """`lengths` are in tokens. Each batch is answered before the next is asked for."""
        for start in range(0, len(lengths), BATCH_INPUTS):
            yield slice(start, start + BATCH_INPUTS)


@dataclass(frozen=True)
class PoolingApi:
    """For an engine that embeds or reranks, and leaves lengths and activations to the gateway."""

    raw: Json  # request fields that ask for vectors and scores as the model gives them
    normalized: Json  # request fields that ask for vectors of length 1

    def tokenizer_file(self) -> str:
        """The name of the tokenizer beside the weights. If it is missing, `token_routes` count the tokens."""
        return "tokenizer.json"

    def classify_route(self) -> str | None:
        """The route that gives a decoder's classifier's `probs` for token ids. None: it embeds instead."""
        return None

    def batcher(self) -> Batcher:
        """Called once for each start of the engine."""
        return Batcher()

    def pair_layout(self, tokenizer: Any) -> TokenLayout | None:
        """How to join a query's and a document's ids into an input whose embedding is their score.

        `tokenizer` is a `tokenizers.Tokenizer`. None: the engine scores texts, at /v1/rerank.
        """
        return None
