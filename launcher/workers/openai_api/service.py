"""Turns a request into sequences for the engine, within the context."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from .constraints import Constraints
from .parameters import ApiError, Body, Parameters, Sampling, read_parameters, require_known
from .prompts import Prompt, PromptBuilder, too_long
from .replies import Replies
from .sequence import Events, Sequence, WaitingQueue

FEWEST_COUNTED_TOKENS = 2**16  # Clients count a text in order to cut it to the context.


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
    constraints: Constraints
    eos: Collection[int]
    defaults: Sampling = field(default_factory=Sampling)
    queue: WaitingQueue = field(default_factory=WaitingQueue)

    def start(self, fields: Mapping[str, Any]) -> Job:
        body, builder, is_chat = Body(fields), self.prompt_builder, "messages" in fields
        parameters = read_parameters(body, self.defaults, builder.vocabulary, is_chat)
        prompts = [builder.chat(body, self.context)] if is_chat else builder.completion(body, self.context)
        body.refuse_unread_fields()
        matcher, events = self.constraints.matcher(parameters, prompts[0]), Events()
        sequences = [
            Sequence(
                index,
                prompt,
                parameters,
                max_tokens=self._reply_limit(prompt, parameters.max_tokens),
                eos=self.eos,
                prompt_builder=builder,
                continues_text=not is_chat or bool(fields.get("continue_final_message")),
                matcher=matcher and matcher.deep_copy(),
                events=events,
            )
            for index, (prompt, _) in enumerate(product(prompts, range(parameters.choices)))
        ]
        self.queue.submit(sequences)
        replies = Replies(self.name, is_chat, parameters.sampling.logprobs is not None, self._token_text)
        return Job(parameters, sequences, events, replies)

    def tokenize(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        builder, most = self.prompt_builder, max(FEWEST_COUNTED_TOKENS, 2 * self.context)
        if "messages" in fields:
            return {"tokens": builder.chat(Body(fields), most).tokens}
        return {"tokens": builder.encode(fields["prompt"], fields.get("add_special_tokens", True), most)}

    def detokenize(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        require_known(fields["tokens"], self.prompt_builder.vocabulary, "tokens")
        return {"prompt": self.prompt_builder.decode(fields["tokens"], keep_special=True)}

    def _reply_limit(self, prompt: Prompt, wanted: int | None) -> int:
        """How many tokens the reply may have. One that reaches the context ends there, with "length"."""
        length = len(prompt.tokens)
        if not length:
            raise ApiError("The prompt is empty.", "prompt")
        if length >= self.context:
            raise too_long(length, self.context)
        return min(self.context if wanted is None else wanted, self.context - length)

    def _token_text(self, token: int) -> str:
        return self.prompt_builder.decode([token], keep_special=True)
