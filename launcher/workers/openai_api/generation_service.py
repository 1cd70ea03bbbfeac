"""Turns a request into sequences for the engine, within the context."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from .constraints import ConstraintCompiler
from .parameters import ApiError, Body, Parameters, Sampling, read_parameters, require_known
from .prompts import Prompt, PromptBuilder, too_long
from .replies import Replies
from .sequence import Events, Sequence, WaitingQueue

FEWEST_COUNTED_TOKENS = 2**16  # Clients count a text in order to cut it to the context.
DECODER_START_TOKENS = 2  # at most: one that starts every reply, and one that names its language


@dataclass(frozen=True)
class GenerationJob:
    parameters: Parameters
    sequences: list[Sequence]
    events: Events
    replies: Replies


class TokenService:
    """The routes that a model of any task has."""

    context: int
    prompt_builder: PromptBuilder

    def routes(self) -> dict[str, Callable[[Any], Any]]:
        return {"/tokenize": self.tokenize, "/detokenize": self.detokenize}

    def tokenize(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        builder, most = self.prompt_builder, max(FEWEST_COUNTED_TOKENS, 2 * self.context)
        if "messages" in fields:
            return {"tokens": builder.chat(Body(fields), most).tokens}
        return {"tokens": builder.encode(fields["prompt"], fields.get("add_special_tokens", True), most)}

    def detokenize(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        require_known(fields["tokens"], self.prompt_builder.vocabulary, "tokens")
        return {"prompt": self.prompt_builder.decode(fields["tokens"], keep_special=True)}


@dataclass(frozen=True)
class GenerationService(TokenService):
    name: str
    context: int
    prompt_builder: PromptBuilder
    constraints: ConstraintCompiler
    eos: Collection[int]
    defaults: Sampling = field(default_factory=Sampling)
    queue: WaitingQueue = field(default_factory=WaitingQueue)

    def routes(self) -> dict[str, Callable[[Any], Any]]:
        return {**super().routes(), "/v1/chat/completions": self.start, "/v1/completions": self.start}

    def start(self, fields: Mapping[str, Any]) -> GenerationJob:
        body, builder, is_chat = Body(fields), self.prompt_builder, "messages" in fields
        parameters = read_parameters(body, self.defaults, builder.vocabulary, is_chat)
        prompts = [builder.chat(body, self.context)] if is_chat else builder.completion(body, self.context)
        body.refuse_unread_fields()
        if builder.has_encoder:
            _refuse_continuing(fields, parameters)
        matcher, events = self.constraints.matcher(parameters, prompts[0]), Events()
        continues_text = not builder.has_encoder and (
            not is_chat or bool(fields.get("continue_final_message"))
        )
        sequences = [
            Sequence(
                index,
                prompt,
                parameters,
                max_tokens=self._reply_limit(prompt, parameters.max_tokens),
                eos=self.eos,
                prompt_builder=builder,
                continues_text=continues_text,
                matcher=matcher and matcher.deep_copy(),
                events=events,
            )
            for index, (prompt, _) in enumerate(product(prompts, range(parameters.choices)))
        ]
        self.queue.submit(sequences)
        replies = Replies(self.name, is_chat, parameters.sampling.logprobs is not None, self._token_text)
        return GenerationJob(parameters, sequences, events, replies)

    def _reply_limit(self, prompt: Prompt, wanted: int | None) -> int:
        """How many tokens the reply may have. One that reaches the context ends there, with "length"."""
        length = len(prompt.tokens)
        if not length:
            raise ApiError("The prompt is empty.", "prompt")
        if self.prompt_builder.has_encoder:  # The prompt and the reply each have positions of their own.
            if length > self.context:
                raise too_long(length, self.context, has_encoder=True)
            length = DECODER_START_TOKENS
        if length >= self.context:
            raise too_long(length, self.context)
        return min(self.context if wanted is None else wanted, self.context - length)

    def _token_text(self, token: int) -> str:
        return self.prompt_builder.decode([token], keep_special=True)


def _refuse_continuing(fields: Mapping[str, Any], parameters: Parameters) -> None:
    why = "An encoder-decoder model replies to its prompt, and does not continue it, so it cannot"
    if fields.get("echo") and parameters.sampling.logprobs is not None:
        raise ApiError(f"{why} give the prompt's logprobs.", "echo", "unsupported_parameter")
    if fields.get("continue_final_message"):
        raise ApiError(f"{why} go on with a message.", "continue_final_message", "unsupported_parameter")
