"""Turns a request into sequences for the engine, within the context."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import product
from queue import Empty

from .constraints import ConstraintCompiler
from .parameters import (
    DISCONNECT_POLL,
    ApiError,
    Body,
    Json,
    Parameters,
    read_sampling,
    require_known,
)
from .prompts import Prompt, PromptBuilder, too_long
from .replies import Chunks, Deltas, Replies
from .sequence import Events, Sequence, WaitingQueue

FEWEST_COUNTED_TOKENS = 2**16  # Clients count a text in order to cut it to the context.
DECODER_START_TOKENS = 2  # at most: one that starts every reply, and one that names its language

Route = Callable[[Body], Json | Chunks]


class TokenService:
    """The routes that a model of any task has."""

    context: int
    prompt_builder: PromptBuilder

    def routes(self) -> dict[str, Route]:
        return {"/tokenize": self.tokenize, "/detokenize": self.detokenize}

    def tokenize(self, body: Body) -> Json:
        builder = self.prompt_builder
        most = max(FEWEST_COUNTED_TOKENS, 2 * self.context)
        if "messages" in body.unread:
            return {"tokens": builder.chat(body, most).tokens}
        return {"tokens": builder.encode(body.take("prompt"), body.take("add_special_tokens", True), most)}

    def detokenize(self, body: Body) -> Json:
        tokens = body.take("tokens")
        require_known(tokens, self.prompt_builder.vocabulary, "tokens")
        return {"prompt": self.prompt_builder.decode(tokens, keep_special=True)}


@dataclass(frozen=True)
class GenerationService(TokenService):
    name: str
    context: int
    prompt_builder: PromptBuilder
    constraints: ConstraintCompiler
    eos: Collection[int]
    queue: WaitingQueue = field(default_factory=WaitingQueue)

    def routes(self) -> dict[str, Route]:
        return {**super().routes(), "/v1/chat/completions": self.generate, "/v1/completions": self.generate}

    def generate(self, body: Body) -> Json | Chunks:
        builder = self.prompt_builder
        is_chat = "messages" in body.unread
        continues_message = bool(body.unread.get("continue_final_message"))
        sampling = read_sampling(body, builder.vocabulary, is_chat)
        parameters = Parameters(sampling, **body.take_fields_of(Parameters))
        prompts = [builder.chat(body, self.context)] if is_chat else builder.completion(body, self.context)
        body.refuse_unread_fields()
        if builder.has_encoder:
            _refuse_continuing(
                prompts[0].echo is not None and sampling.logprobs is not None, continues_message
            )
        matcher = self.constraints.matcher(parameters, prompts[0])
        events = Events()
        sequences = [
            Sequence(
                index,
                prompt,
                parameters,
                max_tokens=self._reply_limit(prompt, parameters.max_tokens),
                eos=self.eos,
                prompt_builder=builder,
                continues_text=not builder.has_encoder and (not is_chat or continues_message),
                matcher=matcher and matcher.deep_copy(),
                events=events,
            )
            for index, (prompt, _) in enumerate(product(prompts, range(parameters.n)))
        ]
        replies = Replies(self.name, is_chat, parameters, sequences, builder)
        deltas = self._run(sequences, events, body)
        return replies.chunks(deltas) if parameters.stream else replies.whole(deltas)

    def _run(self, sequences: list[Sequence], events: Events, body: Body) -> Deltas:
        """Queue the sequences, and yield what the engine adds to them. Closing this abandons them."""
        self.queue.submit(sequences)
        unfinished = len(sequences)
        try:
            while unfinished:
                try:
                    event = events.get(timeout=DISCONNECT_POLL)
                except Empty:
                    body.require_client()
                    continue
                if isinstance(event, ApiError):
                    raise event
                unfinished -= event.finish_reason is not None
                yield event
        finally:
            for sequence in sequences:
                sequence.ended = True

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


def _refuse_continuing(scores_prompt: bool, continues_message: bool) -> None:
    why = "An encoder-decoder model replies to its prompt, and does not continue it, so it cannot"
    if scores_prompt:
        raise ApiError(f"{why} give the prompt's logprobs.", "echo", "unsupported_parameter")
    if continues_message:
        raise ApiError(f"{why} go on with a message.", "continue_final_message", "unsupported_parameter")
