"""Turns a request to embed or to rerank into inputs for the engine, and their results into the reply."""

import argparse
import base64
import threading
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .batches import BatchQueue, Input, Submission
from .generation_service import TokenService
from .parameters import ApiError, Body, require_known
from .prompts import PromptBuilder

CHARACTERS_AT_ONCE = 2**17  # The tokenizer takes about 100 bytes for each, until its tokens are copied out.


@dataclass(frozen=True)
class PoolingJob:
    submission: Submission
    reply: Callable[[], dict[str, Any]]  # once the submission has ended without an error


class PoolingService(TokenService):
    def __init__(self, options: argparse.Namespace, prompt_builder: PromptBuilder, queue: BatchQueue) -> None:
        self.name, self.context, self.prompt_builder = options.name, options.context, prompt_builder
        self._task, self._includes_prompt = options.task, options.pooling["includes_prompt"]
        self._queue = queue
        self._tokenizer = prompt_builder.tokenizer
        self._tokenizer.truncation_side = "right"
        self._tokenizing = threading.Lock()  # Each call sets the truncation of the one tokenizer.

    def routes(self) -> dict[str, Callable[[Any], Any]]:
        own = {"/v1/embeddings": self.embed} if self._task == "embed" else {"/v1/rerank": self.rerank}
        return {**super().routes(), **own}

    def embed(self, fields: Mapping[str, Any]) -> PoolingJob:
        body = Body(fields)
        given, most = body.take("input"), body.take("truncate_prompt_tokens")
        as_base64, prompt = body.take("encoding_format") == "base64", body.take("prompt_text")
        body.refuse_unread_fields()
        given = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
        texts = self._encode([each for each in given if isinstance(each, str)], None, most)
        inputs = [
            self._checked(next(texts) if isinstance(each, str) else self._of_ids(each, most), "input", index)
            for index, each in enumerate(given)
        ]
        if prompt and not self._includes_prompt:
            unpooled = self._prompt_length(prompt)
            for input in inputs:
                input.unpooled = min(unpooled, input.length - 1)

        def reply() -> dict[str, Any]:
            vectors = (base64.b64encode(i.result).decode() if as_base64 else _values(i) for i in inputs)
            data = [{"object": "embedding", "index": n, "embedding": each} for n, each in enumerate(vectors)]
            return {"object": "list", "model": self.name, "data": data, "usage": _usage(inputs)}

        return self._submit(inputs, "input", reply)

    def rerank(self, fields: Mapping[str, Any]) -> PoolingJob:
        body = Body(fields)
        query, documents, most = map(body.take, ("query", "documents", "truncate_prompt_tokens"))
        body.refuse_unread_fields()
        pairs = self._encode(documents, query, most)
        inputs = [self._checked(pair, "documents", index) for index, pair in enumerate(pairs)]

        def reply() -> dict[str, Any]:
            results = [{"index": n, "relevance_score": _values(each)[0]} for n, each in enumerate(inputs)]
            return {"model": self.name, "results": results, "usage": _usage(inputs)}

        return self._submit(inputs, "documents", reply)

    def tokenize(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        if "messages" in fields:
            raise ApiError("This model does not chat. Give a prompt.", "messages")
        with self._tokenizing:
            return super().tokenize(fields)

    def detokenize(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        with self._tokenizing:
            return super().detokenize(fields)

    def _submit(self, inputs: list[Input], param: str, reply: Callable[[], dict[str, Any]]) -> PoolingJob:
        if not inputs:
            raise ApiError(f"{param} is empty.", param)
        self._queue.submit(submission := Submission(inputs))
        return PoolingJob(submission, reply)

    def _encode(self, texts: list[str], query: str | None, most: int | None) -> Iterator[Input]:
        """With a query, each text is the second of a pair."""
        if most is not None and most <= self._tokenizer.num_special_tokens_to_add(pair=query is not None):
            message = f"truncate_prompt_tokens is {most}, which leaves room only for the special tokens."
            raise ApiError(message, "truncate_prompt_tokens")
        options = {"truncation": most is not None, "max_length": most, "return_attention_mask": False}
        for group in _groups(texts, len(query or "")):
            columns = (group,) if query is None else ([query] * len(group), group)
            with self._tokenizing:
                encoded = self._tokenizer(*columns, verbose=False, **options)
            segments = encoded.get("token_type_ids")
            for row, tokens in enumerate(encoded["input_ids"]):
                yield Input(array("i", tokens), array("i", segments[row]) if segments else None)

    def _of_ids(self, tokens: list[int], most: int | None) -> Input:
        require_known(tokens, self.prompt_builder.vocabulary, "input")
        return Input(array("i", tokens[:most]))

    def _checked(self, input: Input, param: str, index: int) -> Input:
        if not input.length:
            raise ApiError(f"{param}[{index}] has no tokens.", param)
        if input.length > self.context:
            with_query = " with the query" if param == "documents" else ""
            message = (
                f"{param}[{index}] has {input.length} tokens{with_query}, and this model's maximum context "
                f"length is {self.context}. Shorten it, or set truncate_prompt_tokens."
            )
            raise ApiError(message, param, "context_length_exceeded")
        if max(input.tokens) >= self.prompt_builder.vocabulary:  # It would fail everyone's batch.
            raise ApiError(f"{param}[{index}] holds a token that the model has no embedding for.", param)
        return input

    def _prompt_length(self, prompt: str) -> int:
        """With the special tokens before it, and without the one that ends a text."""
        tokens = next(self._encode([prompt], None, None)).tokens
        return len(tokens) - bool(tokens and tokens[-1] in self._tokenizer.all_special_ids)


def _groups(texts: list[str], added: int) -> Iterator[list[str]]:
    group, characters = [], 0
    for text in texts:
        group.append(text)
        characters += len(text) + added
        if characters >= CHARACTERS_AT_ONCE:
            yield group
            group, characters = [], 0
    if group:
        yield group


def _values(input: Input) -> list[float]:
    return array("f", input.result).tolist()


def _usage(inputs: list[Input]) -> dict[str, int]:
    tokens = sum(input.length for input in inputs)
    return {"prompt_tokens": tokens, "total_tokens": tokens}
