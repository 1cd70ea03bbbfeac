"""OpenAI's JSON for replies, whole or in chunks."""

import time
import uuid
from collections.abc import Callable
from typing import Any

from launcher.chat_formats.tool_parser import join_calls

from .sequence import SampledToken, Sequence, SequenceDelta

Json = dict[str, Any]
LOWEST_LOGPROB = -9999.0  # JSON has no -inf


class Replies:
    def __init__(
        self, model: str, is_chat: bool, with_logprobs: bool, token_text: Callable[[int], str]
    ) -> None:
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._is_chat = is_chat
        self._with_logprobs = with_logprobs
        self._token_text = token_text
        self._offsets: dict[int, int] = {}
        self._begun: set[int] = set()

    def whole(self, deltas: list[SequenceDelta], usage: Json) -> Json:
        choices = [self._choice(delta, "message") for delta in sorted(deltas, key=lambda delta: delta.index)]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": usage}

    def chunk(self, delta: SequenceDelta) -> Json:
        return self._chunk([self._choice(delta, "delta")])

    def usage_chunk(self, usage: Json) -> Json:
        return {**self._chunk([]), "usage": usage}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices}

    def _choice(self, delta: SequenceDelta, key: str) -> Json:
        choice: Json = {"index": delta.index, "logprobs": None, "finish_reason": delta.finish_reason}
        if self._with_logprobs:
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
            text = self._token_text(token)
            whole = None if "\ufffd" in text else list(text.encode())
            return {"token": text, "logprob": max(logprob or 0.0, LOWEST_LOGPROB), "bytes": whole}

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


def usage(sequences: list[Sequence], choices: int) -> Json:
    prompt = sum(len(sequence.prompt.tokens) for sequence in sequences[::choices])
    completion = sum(sequence.generated for sequence in sequences)
    cached = sum(sequence.cached_tokens or 0 for sequence in sequences[::choices])
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
