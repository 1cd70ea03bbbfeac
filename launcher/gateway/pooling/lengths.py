"""How many tokens an input may have, and which of them stay when it is truncated."""

from dataclasses import dataclass

from launcher.backend.api import HttpError
from launcher.gateway.limits import CHARACTERS_FOR_EACH_TOKEN, UNKNOWN_CONTEXT, most_characters
from launcher.gateway.upstream import Upstream

HOW_TO_TRUNCATE = 'Send less, or add "truncate": true to keep its start.'
FEWEST_CHARACTERS_KEPT = 16384


@dataclass(frozen=True)
class Limit:
    tokens: int  # with the special ones
    truncates: bool = False

    @classmethod
    def of(cls, upstream: Upstream, truncate_to: int | None = None) -> "Limit":
        """-1 truncates to the context, as in vLLM."""
        context = upstream.context or UNKNOWN_CONTEXT
        if truncate_to is None:
            return cls(context)
        return cls(context if truncate_to < 0 else min(truncate_to, context), truncates=True)

    def clip(self, text: str, upstream: Upstream, place: str) -> str:
        """Cut off or refuse text that cannot fit, before it is tokenized."""
        if self.truncates:
            return text[: max(FEWEST_CHARACTERS_KEPT, CHARACTERS_FOR_EACH_TOKEN * self.tokens)]
        if len(text) > most_characters(upstream):
            raise self._too_long(place, f"{len(text)} characters")
        return text

    def keep(self, length: int, special: int, place: str) -> int:
        """How many of one text's own tokens are kept."""
        return self.keep_pair(length, 0, special, place)[0]

    def keep_pair(self, first: int, second: int, special: int, place: str) -> tuple[int, int]:
        """How many tokens of each text are kept. The longer loses them first, as in `tokenizers`."""
        room = self.tokens - special
        if first + second <= room:
            return first, second
        if not self.truncates:
            raise self._too_long(place, f"{first + second + special} tokens")
        if room < 1:
            message = f"truncate_prompt_tokens must be over {special}: the model adds so many special tokens."
            raise HttpError(400, message, param="truncate_prompt_tokens")
        shorter = min(first, second, room // 2)
        return (room - shorter, shorter) if first > second else (shorter, room - shorter)

    def _too_long(self, place: str, amount: str) -> HttpError:
        message = f"This model's maximum context length is {self.tokens} tokens, and {place} has {amount}."
        return HttpError(400, f"{message} {HOW_TO_TRUNCATE}", "context_length_exceeded")
