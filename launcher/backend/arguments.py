"""The user's own arguments for an engine: the words after `--`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from launcher.config import Dtype
from launcher.errors import usage_error
from launcher.flags import flag_of, options

# A small letter is decimal, and a capital one binary.
MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
NUMBER = re.compile(r"(-?\d{1,15}(?:\.\d{1,15})?)([kmgKMG]?)")


@dataclass(frozen=True)
class Overrides:
    """What an engine's own arguments have decided. The plan takes these in place of its choices."""

    context: int | None = None
    concurrency: int | None = None
    cache_tokens: int | None = None
    cache_bytes: int | None = None  # on each device
    memory_share: float | None = None  # of each device, which the engine then fills
    cache_bits: int | None = None
    dtype: Dtype | None = None
    quantize: str | None = None
    tensor_parallel: int | None = None
    pipeline_parallel: int | None = None
    data_parallel: int | None = None
    cpu_layers: int | None = None
    cpu_expert_layers: int | None = None
    has_own_template: bool = False  # the engine does not use the model's chat template as it is


@dataclass(frozen=True)
class EngineArguments:
    """The user's arguments after `--`. Each method takes all spellings of a flag; its last use wins."""

    words: tuple[str, ...]

    def has(self, *flags: str) -> bool:
        return any(_flag_in(word) in flags for word in self.words)

    def text(self, *flags: str) -> str | None:
        for word, following in reversed(list(zip(self.words, (*self.words[1:], ""), strict=False))):
            if _flag_in(word) in flags:
                return word.partition("=")[2] if "=" in word else following
        return None

    def number(self, *flags: str) -> int | None:
        """The flag's value. None if it is absent, or leaves the choice to the engine: "auto", 0 or less."""
        text = self.checked(flags, rf"auto|{NUMBER.pattern}", "a number", example="2")
        found = NUMBER.fullmatch(text or "")
        if not found:
            return None
        return max(0, int(float(found[1]) * MULTIPLES[found[2]])) or None

    def share(self, *flags: str) -> float | None:
        """The flag's value, which must be above 0 and at most 1."""
        text = self.checked(flags, r"0?\.\d*[1-9]\d*|1(\.0*)?", "a share between 0 and 1", example="0.9")
        return float(text) if text else None

    def checked(self, flags: Sequence[str], pattern: str, expected: str, example: str) -> str | None:
        """The flag's value. If it does not match `pattern`, a usage error says what is `expected`."""
        text = self.text(*flags)
        if text is not None and not re.fullmatch(pattern, text):
            message = f"{flags[0]} is {text!r}, where {expected} belongs."
            raise usage_error(message, f"Write, say, {flags[0]} {example}.")
        return text

    def without(self, *flags: str) -> tuple[str, ...]:
        """The words, less these flags and their values."""
        kept = []
        words = iter(self.words)
        for word in words:
            if _flag_in(word) not in flags:
                kept.append(word)
            elif "=" not in word:
                next(words, None)
        return tuple(kept)

    def other_options(self, aliases: Mapping[str, tuple[str, ...]], /, **values: object) -> tuple[str, ...]:
        """Like `options`, without the flags that the user gave, under their own name or an alias."""
        ours = [name for name in values if not self.has(flag_of(name), *aliases.get(flag_of(name), ()))]
        return options(**{name: values[name] for name in ours})


def _flag_in(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")
