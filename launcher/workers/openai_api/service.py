"""Turns a request into sequences for the engine, within the context."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from .parameters import ApiError, Body, Parameters, Sampling, read_parameters
from .prompts import Prompt, PromptBuilder
from .replies import Replies
from .sequence import QUEUE_LIMIT, Events, Sequence, WaitingQueue


@dataclass(frozen=True)
class Job:
    parameters: Parameters
    sequences: list[Sequence]
    events: Events
    replies: Replies


@dataclass(frozen=True)
class Service:
    name: str
    context: int
    prompt_builder: PromptBuilder
    eos: Collection[int]
    defaults: Sampling = field(default_factory=Sampling)
    queue: WaitingQueue = field(default_factory=WaitingQueue)

    def start(self, fields: Any, is_chat: bool) -> Job:
        body = Body(fields)
        parameters = read_parameters(body, self.defaults, self.prompt_builder.vocabulary, is_chat)
        prompts = self.prompt_builder.chat(body) if is_chat else self.prompt_builder.completion(body)
        body.refuse_unread_fields()
        self._check(parameters, prompts)
        events = Events()
        sequences = [
            Sequence(
                index,
                prompt,
                parameters,
                max_tokens=self._reply_limit(prompt, parameters.max_tokens),
                eos=self.eos,
                prompt_builder=self.prompt_builder,
                continues_text=not is_chat,
                events=events,
            )
            for index, (prompt, _) in enumerate(product(prompts, range(parameters.choices)))
        ]
        self.queue.submit(sequences)
        replies = Replies(self.name, is_chat, parameters.sampling.logprobs is not None, self._token_text)
        return Job(parameters, sequences, events, replies)

    def _check(self, parameters: Parameters, prompts: list[Prompt]) -> None:
        if parameters.sampling.logprobs is not None and any(prompt.echo for prompt in prompts):
            raise ApiError(
                "This engine does not support echo with logprobs.", "echo", "unsupported_parameter"
            )
        if len(prompts) * parameters.choices > QUEUE_LIMIT:
            raise ApiError(f"One request may ask for at most {QUEUE_LIMIT} replies.", "prompt")

    def _reply_limit(self, prompt: Prompt, wanted: int | None) -> int:
        """How many tokens the reply may have. One that reaches the context ends there, with "length"."""
        length = len(prompt.tokens)
        if not length:
            raise ApiError("The prompt is empty.", "prompt")
        if length >= self.context:
            message = f"The prompt has {length} tokens, and the context holds {self.context} with the reply."
            raise ApiError(message, code="context_length_exceeded")
        return min(wanted or self.context, self.context - length)

    def _token_text(self, token: int) -> str:
        return self.prompt_builder.decode([token], keep_special=True)
