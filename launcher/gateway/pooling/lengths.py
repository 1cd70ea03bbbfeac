"""How many tokens an input may have, and which of them stay when it is truncated."""

from dataclasses import dataclass

from launcher.backend.api import HttpError
from launcher.backend.api.http_error import CONTEXT_FULL
from launcher.gateway.limits import CHARACTERS_FOR_EACH_TOKEN, UNKNOWN_CONTEXT
from launcher.gateway.tokens import Tokenizer
from launcher.gateway.upstream import Upstream

HOW_TO_TRUNCATE = 'Send less, or add "truncate": true to keep its start.'
FEWEST_CHARACTERS_KEPT = 16384
TOKENS_LOST_AT_A_CUT = 32  # at most: a word that is cut in two has other tokens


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

    async def clip(self, text: str, most_characters: int, tokenizer: Tokenizer, place: str) -> str:
        """Cut off or refuse text that cannot fit, before all of it is tokenized."""
        step = max(FEWEST_CHARACTERS_KEPT, CHARACTERS_FOR_EACH_TOKEN * self.tokens)
        if self.truncates and len(text) > step and tokenizer.can_encode:
            text = await self._start_with_enough_tokens(text, step, most_characters, tokenizer)
        if len(text) > most_characters + step * self.truncates:
            raise self._too_long(place, f"{len(text)} characters")
        return text

    async def _start_with_enough_tokens(
        self, text: str, step: int, most_characters: int, tokenizer: Tokenizer
    ) -> str:
        """Count piece by piece, since a long run of spaces may be one token or none."""
        kept = ""
        counted = 0
        for start in range(0, len(text), step):
            piece = text[start : start + step]
            tokens = len(await tokenizer.encode(piece, add_special_tokens=False))
            kept += piece[0] if piece.isspace() and tokens <= 1 else piece
            counted += max(0, tokens - TOKENS_LOST_AT_A_CUT)
            if counted >= self.tokens:
                return kept
            if len(kept) > most_characters:
                return text
        return kept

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
        fix = "Send less." if self.truncates else HOW_TO_TRUNCATE
        return HttpError(400, f"{message} {fix}", CONTEXT_FULL)
