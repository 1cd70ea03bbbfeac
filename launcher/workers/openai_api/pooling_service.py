"""Turns a request to embed or to rerank into inputs for the engine, and their results into the reply."""

import argparse
import base64
import threading
from array import array
from collections.abc import Iterator

from .batches import BatchQueue, Input, Submission
from .generation_service import Route, TokenService
from .parameters import DISCONNECT_POLL, ApiError, Body, Json
from .prompts import PromptBuilder

CHARACTERS_AT_ONCE = 2**17  # The tokenizer takes about 100 bytes for each, until its tokens are copied out.


class PoolingService(TokenService):
    def __init__(self, options: argparse.Namespace, prompt_builder: PromptBuilder, queue: BatchQueue) -> None:
        self.context = options.context
        self.prompt_builder = prompt_builder
        self._includes_prompt = options.pooling["includes_prompt"]
        self._queue = queue
        self._tokenizer = prompt_builder.tokenizer
        self._tokenizer.truncation_side = "right"
        self._tokenizing = threading.Lock()  # Each call sets the truncation of the one tokenizer.

    def routes(self) -> dict[str, Route]:
        """The gateway asks only for the model's own task."""
        return {**super().routes(), "/v1/embeddings": self.embed, "/v1/rerank": self.rerank}

    def embed(self, body: Body) -> Json:
        """The gateway sends a list of texts or a list of token lists, and reads the vectors in base64."""
        given = body.take("input")
        if isinstance(given[0], str):
            encoded = self._encode(given, None, body.take("truncate_prompt_tokens"))
        else:
            encoded = (Input(array("i", tokens)) for tokens in given)
        inputs = [self._checked(each, "input", index) for index, each in enumerate(encoded)]
        prompt = body.take("prompt_text")
        if prompt and not self._includes_prompt:
            unpooled = self._prompt_length(prompt)
            for input in inputs:
                input.unpooled = min(unpooled, input.length - 1)
        usage = self._compute(inputs, body)
        vectors = (base64.b64encode(each.result).decode() for each in inputs)
        return {"data": [{"index": n, "embedding": each} for n, each in enumerate(vectors)], "usage": usage}

    def rerank(self, body: Body) -> Json:
        pairs = self._encode(body.take("documents"), body.take("query"), body.take("truncate_prompt_tokens"))
        inputs = [self._checked(pair, "documents", index) for index, pair in enumerate(pairs)]
        usage = self._compute(inputs, body)
        scores = (array("f", each.result)[0] for each in inputs)
        results = [{"index": n, "relevance_score": score} for n, score in enumerate(scores)]
        return {"results": results, "usage": usage}

    def tokenize(self, body: Body) -> Json:
        with self._tokenizing:
            return super().tokenize(body)

    def detokenize(self, body: Body) -> Json:
        with self._tokenizing:
            return super().detokenize(body)

    def _compute(self, inputs: list[Input], body: Body) -> Json:
        """Wait until the engine has filled in each input's result. Returns OpenAI's `usage`."""
        submission = Submission(inputs)
        self._queue.submit(submission)
        try:
            while not submission.ended.wait(DISCONNECT_POLL):
                body.require_client()
        finally:
            submission.ended.set()
        if submission.error:
            raise submission.error
        return {"prompt_tokens": sum(input.length for input in inputs)}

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
        """Count a prompt's tokens, with the special ones before it, and without the one that ends a text."""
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
