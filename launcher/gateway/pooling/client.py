"""Asks one start of an engine for vectors and scores.

Our own worker takes texts. Other engines differ in how they tokenize and truncate, so they get token ids
wherever they take them, and otherwise texts that are known to fit.
"""

import math
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from launcher.backend.api import BATCH_INPUTS, Batcher, HttpError, Json, TokenLayout
from launcher.gateway.cache_separation import salted
from launcher.gateway.engine_client import EngineClient, encode
from launcher.gateway.limits import most_characters
from launcher.gateway.pooling import vectors
from launcher.gateway.pooling.lengths import Limit
from launcher.gateway.pooling.token_scores import TokenScorer
from launcher.gateway.pooling.vectors import Vector
from launcher.gateway.tokens import Tokenizer
from launcher.gateway.upstream import EMBEDDINGS, RERANK
from launcher.models.pooling import Pooling

T = TypeVar("T")
Ids = list[int]
SAMPLE = "a"
NOT_FINITE = "not_finite"


@dataclass
class Outputs(Generic[T]):
    values: list[T] = field(default_factory=list)  # one for each input, in their order
    tokens: int = 0

    @property
    def usage(self) -> dict[str, int]:
        return {"prompt_tokens": self.tokens, "total_tokens": self.tokens}


class PoolingClient:
    def __init__(self, client: EngineClient, tokenizer: Tokenizer) -> None:
        self._client = client
        self._upstream = client.upstream
        self.pooling = self._upstream.pooling or Pooling()
        # An attached engine is left to its own settings.
        self._api = self._upstream.api.pooling if self._upstream.pooling else None
        self._tokenizer = tokenizer
        self._batcher = self._api.batcher() if self._api else Batcher()
        self._layout: TokenLayout | None = None
        self._special_in_pair: int | None = None
        scoring = self.pooling.scoring
        self._scorer = TokenScorer(scoring, self._upstream, tokenizer) if scoring else None

    async def embed(self, texts: Sequence[str], prompt: str, limit: Limit) -> Outputs[Vector]:
        texts = [await self._clean(prompt + text, limit, f"input {at}") for at, text in enumerate(texts)]
        if self._api is None:
            fields = _truncation(limit) | ({"prompt_text": self._cased(prompt)} if prompt else {})
            return await self._vectors(texts, fields)
        inputs = []
        layout = self._layout = self._layout or await self._find_layout()
        async for at, ids in self._each_encoded(texts):
            inputs.append(layout.join(ids[: limit.keep(len(ids), layout.special, f"input {at}")]))
        return await self.embed_ids(inputs, limit)

    async def embed_ids(self, inputs: Sequence[Ids], limit: Limit) -> Outputs[Vector]:
        inputs = [ids[: limit.keep(len(ids), 0, f"input {at}")] for at, ids in enumerate(inputs)]
        if self._api is None:
            return await self._vectors(inputs, {})
        fields = self._api.normalized if self.pooling.normalize else self._api.raw
        found = await self._vectors_in_batches(inputs, fields)
        if self.pooling.is_truncated:
            found.values = [vector[: self.pooling.dimensions] for vector in found.values]
        return found

    async def rerank(
        self, query: str, documents: Sequence[str], limit: Limit, instruction: str | None = None
    ) -> Outputs[float]:
        query = await self._clean(query, limit, "the query")
        documents = [await self._clean(text, limit, f"document {at}") for at, text in enumerate(documents)]
        if self._scorer:
            instruction = instruction and await self._clean(instruction, limit, "the instruction")
            prompts = await self._scorer.prompts(query, documents, instruction, limit)
            return self._activated(await self._score_prompts(self._scorer, prompts, limit))
        if instruction is not None:
            message = "This model takes no instruction."
            raise HttpError(400, message, "unsupported_parameter", "instruction")
        if self._api is None:
            return await self._scores(query, documents, _truncation(limit))
        layout = None
        if self._tokenizer.has_pooling_file:
            layout = self._api.pair_layout(await self._tokenizer.file())
        if layout:
            pairs = await self._join_pairs(layout, query, documents, limit)
            found = await self._vectors_in_batches(pairs, self._api.raw)
            return self._activated(Outputs([vector[0] for vector in found.values], found.tokens))
        return self._activated(await self._score_texts(query, documents, limit, self._api.raw))

    async def _score_prompts(
        self, scorer: TokenScorer, prompts: Sequence[Ids], limit: Limit
    ) -> Outputs[float]:
        if self._api and scorer.has_own_head and (route := self._api.classify_route()):
            found = await self._vectors_in_batches(prompts, self._api.raw, route)
            return Outputs([vector[0] for vector in found.values], found.tokens)
        states = await self.embed_ids(prompts, limit)
        return Outputs(await scorer.scores(states.values), states.tokens)

    def _activated(self, scores: Outputs[float]) -> Outputs[float]:
        if self.pooling.activation == "Sigmoid":
            scores.values = list(map(_sigmoid, scores.values))
        return scores

    async def cut(self, text: str, tokens: int) -> str:
        if len(text.encode(errors="replace")) < tokens:  # Each token has a byte, but for a first space.
            return text
        return await self._tokenizer.cut(await self._clean(text, Limit(tokens, True), ""), tokens)

    async def _clean(self, text: str, limit: Limit, place: str) -> str:
        if not text.isascii():
            encode({"text": text})  # Refuses half of a surrogate pair, as the tokenizer would with a crash.
        return self._cased(await limit.clip(text, most_characters(self._upstream), self._tokenizer, place))

    def _cased(self, text: str) -> str:
        return text.lower() if self.pooling.lower_case else text

    async def _find_layout(self) -> TokenLayout:
        """The special tokens around one text, as a sample shows them."""
        whole = await self._tokenizer.encode(SAMPLE)
        own = await self._tokenizer.encode(SAMPLE, add_special_tokens=False)
        start = whole.index(own[0])
        return TokenLayout((whole[:start], whole[start + len(own) :]))

    async def _each_encoded(self, texts: Sequence[str]) -> AsyncIterator[tuple[int, Ids]]:
        """Tokenize a batch at a time, so that the first text that is too long ends the work."""
        for start in range(0, len(texts), BATCH_INPUTS):
            batch = await self._tokenizer.encode_batch(texts[start : start + BATCH_INPUTS])
            for at, ids in enumerate(batch, start):
                yield at, ids

    async def _join_pairs(
        self, layout: TokenLayout, query: str, documents: Sequence[str], limit: Limit
    ) -> list[Ids]:
        first = await self._tokenizer.encode(query, add_special_tokens=False)
        pairs = []
        async for at, second in self._each_encoded(documents):
            kept = limit.keep_pair(len(first), len(second), layout.special, _pair(at))
            pairs.append(layout.join(first[: kept[0]], second[: kept[1]]))
        return pairs

    async def _score_texts(
        self, query: str, documents: Sequence[str], limit: Limit, fields: Json
    ) -> Outputs[float]:
        tokenizer = self._tokenizer
        if self._special_in_pair is None:  # The engine may lay a pair out with a template.
            own = await tokenizer.encode(SAMPLE, add_special_tokens=False)
            sample = await self._scores(SAMPLE, [SAMPLE], fields)
            self._special_in_pair = max(0, sample.tokens - 2 * len(own))
        # A long query keeps more of its tokens beside a short document.
        by_query = defaultdict[int, list[int]](list)
        lengths = []
        texts = []
        length = len(await tokenizer.encode(query, add_special_tokens=False))
        async for at, ids in self._each_encoded(documents):
            kept, room = limit.keep_pair(length, len(ids), self._special_in_pair, _pair(at))
            texts.append(await tokenizer.cut(documents[at], room) if room < len(ids) else documents[at])
            lengths.append(kept + room + self._special_in_pair)
            by_query[kept].append(at)
        scores = Outputs([0.0] * len(documents))
        for kept, group in by_query.items():
            start = await tokenizer.cut(query, kept) if kept < length else query
            async with aclosing(self._batcher.batches([lengths[at] for at in group])) as batches:
                async for batch in batches:
                    found = await self._scores(start, [texts[at] for at in group[batch]], fields)
                    scores.tokens += found.tokens
                    for at, score in zip(group[batch], found.values, strict=True):
                        scores.values[at] = score
        return scores

    async def _vectors_in_batches(
        self, inputs: Sequence[Ids], fields: Json, route: str = EMBEDDINGS
    ) -> Outputs[Vector]:
        whole = Outputs[Vector]()
        async with aclosing(self._batcher.batches(list(map(len, inputs)))) as batches:
            async for batch in batches:
                found = await self._vectors(inputs[batch], fields, route)
                whole.values += found.values
                whole.tokens += found.tokens
        return whole

    async def _vectors(
        self, inputs: Sequence[str] | Sequence[Ids], fields: Json, route: str = EMBEDDINGS
    ) -> Outputs[Vector]:
        key = "probs"
        if route == EMBEDDINGS:
            key = "embedding"
            fields = {**fields, "encoding_format": "base64"}
        fields = salted(fields, self._upstream.api)
        reply = await self._client.ask(route, {**fields, "input": inputs})
        found = _read(reply, "data", lambda entry: vectors.decode(entry[key]), len(inputs))
        _require_finite(sum(map(sum, found.values)))
        return found

    async def _scores(self, query: str, documents: Sequence[str], fields: Json) -> Outputs[float]:
        fields = salted(fields, self._upstream.api)
        reply = await self._client.ask(RERANK, {**fields, "query": query, "documents": documents})
        found = _read(reply, "results", _score, len(documents))
        _require_finite(sum(found.values))
        return found


def _pair(at: int) -> str:
    return f"the query with document {at}"


def _truncation(limit: Limit) -> Json:
    return {"truncate_prompt_tokens": limit.tokens} if limit.truncates else {}


def _sigmoid(score: float) -> float:
    return 1 / (1 + math.exp(-score)) if score >= 0 else math.exp(score) / (1 + math.exp(score))


def _read(reply: Json, key: str, read_entry: Callable[[Json], T], count: int) -> Outputs[T]:
    """The entries under `key`, in the order of the inputs, and the reply's count of tokens."""
    try:
        by_index = {entry["index"]: entry for entry in reply[key]}
        usage = reply.get("usage") or {}
        tokens = int(usage.get("prompt_tokens") or usage.get("total_tokens") or 0)
        return Outputs([read_entry(by_index[at]) for at in range(count)], tokens)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise HttpError(502, f"The engine's reply is incomplete: {error!r}", "engine_failed") from error


def _score(entry: Json) -> float:
    return math.nan if entry["relevance_score"] is None else float(entry["relevance_score"])


def _require_finite(total: float) -> None:
    if not math.isfinite(total):
        message = "The model's output is NaN or infinite. Serve it with --dtype float32."
        raise HttpError(500, message, NOT_FINITE)
