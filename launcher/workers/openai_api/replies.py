"""OpenAI's JSON for replies, whole or in chunks."""

import time
import uuid
from collections.abc import Generator
from contextlib import closing

from launcher.chat_formats.tool_parser import join_calls

from .parameters import Json, Parameters
from .prompts import PromptBuilder
from .sequence import SampledToken, Sequence, SequenceDelta

Deltas = Generator[SequenceDelta, None, None]
Chunks = Generator[Json, None, None]
LOWEST_LOGPROB = -9999.0  # JSON has no -inf


class Replies:
    def __init__(
        self,
        model: str,
        is_chat: bool,
        parameters: Parameters,
        sequences: list[Sequence],
        builder: PromptBuilder,
    ) -> None:
        self._head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._head["object"] = "text_completion"
        if is_chat:
            self._head["id"] = f"chat{self._head['id']}"
            self._head["object"] = "chat.completion.chunk" if parameters.stream else "chat.completion"
        self._is_chat = is_chat
        self._parameters = parameters
        self._sequences = sequences
        self._builder = builder
        self._offsets: dict[int, int] = {}
        self._begun: set[int] = set()

    def whole(self, deltas: Deltas) -> Json:
        choices = [self._choice(delta, "message") for delta in sorted(deltas, key=lambda delta: delta.index)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def chunks(self, deltas: Deltas) -> Chunks:
        with closing(deltas):
            for delta in deltas:
                yield {**self._head, "choices": [self._choice(delta, "delta")]}
        if self._parameters.stream_options.get("include_usage"):
            yield {**self._head, "choices": [], "usage": self._usage()}

    def _choice(self, delta: SequenceDelta, key: str) -> Json:
        choice: Json = {"index": delta.index, "logprobs": None, "finish_reason": delta.finish_reason}
        if self._parameters.sampling.logprobs is not None:
            choice["logprobs"] = self._chat_logprobs(delta) if self._is_chat else self._text_logprobs(delta)
        if not self._is_chat:
            return {**choice, "text": delta.text}
        message: Json = {} if delta.index in self._begun else {"role": "assistant"}
        self._begun.add(delta.index)
        message["content"] = delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = delta.tool_calls if key == "delta" else join_calls(delta.tool_calls)
        return {**choice, key: message}

    def _chat_logprobs(self, delta: SequenceDelta) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            spelt = list(self._builder.token_bytes(token))
            return {
                "token": self._token_text(token),
                "logprob": max(logprob or 0.0, LOWEST_LOGPROB),
                "bytes": spelt,
            }

        def with_alternatives(sampled: SampledToken) -> Json:
            alternatives = [entry(*other) for other in sampled.alternatives]
            return {**entry(sampled.token, sampled.logprob), "top_logprobs": alternatives}

        return {"content": list(map(with_alternatives, delta.sampled_tokens))}

    def _text_logprobs(self, delta: SequenceDelta) -> Json:
        tokens, offsets = [self._token_text(sampled.token) for sampled in delta.sampled_tokens], []
        for text in tokens:
            offsets.append(self._offsets.get(delta.index, 0))
            self._offsets[delta.index] = offsets[-1] + len(text)
        return {
            "tokens": tokens,
            "token_ids": [sampled.token for sampled in delta.sampled_tokens],
            "token_logprobs": [sampled.logprob for sampled in delta.sampled_tokens],
            "top_logprobs": [
                None if sampled.logprob is None else self._alternatives(sampled)
                for sampled in delta.sampled_tokens
            ],
            "text_offset": offsets,
        }

    def _alternatives(self, sampled: SampledToken) -> Json:
        best: Json = {}
        for token, logprob in sampled.alternatives:  # Parts of characters all print alike.
            best.setdefault(self._token_text(token), max(logprob, LOWEST_LOGPROB))
        return best

    def _token_text(self, token: int) -> str:
        return self._builder.token_bytes(token).decode(errors="replace")

    def _usage(self) -> Json:
        one_for_each_prompt = self._sequences[:: self._parameters.n]
        prompt = sum(len(sequence.prompt.tokens) for sequence in one_for_each_prompt)
        completion = sum(sequence.generated for sequence in self._sequences)
        cached = sum(sequence.cached_tokens or 0 for sequence in one_for_each_prompt)
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }
        return {**counts, "prompt_tokens_details": {"cached_tokens": cached}}
