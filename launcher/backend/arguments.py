"""The user's own arguments for an engine: the words after `--`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from launcher.config import Dtype
from launcher.errors import usage_error
from launcher.flags import options

# As vLLM reads them: a small letter is decimal, and a capital one binary.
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


@dataclass(frozen=True)
class EngineArguments:
    """Each method takes all the spellings of one flag. As in the engines, the last use wins."""

    words: tuple[str, ...]

    def has(self, *flags: str) -> bool:
        return any(_flag_of(word) in flags for word in self.words)

    def text(self, *flags: str) -> str | None:
        for word, following in reversed(list(zip(self.words, (*self.words[1:], ""), strict=False))):
            if _flag_of(word) in flags:
                return word.partition("=")[2] if "=" in word else following
        return None

    def number(self, *flags: str) -> int | None:
        """None also for zero, a negative number or "auto", with which engines mean that they decide."""
        if (text := self.text(*flags)) in (None, "auto"):
            return None
        if not (found := NUMBER.fullmatch(str(text))):
            raise usage_error(
                f"{flags[0]} is {text!r}, where a number belongs.", f"Write, say, {flags[0]} 2."
            )
        return max(0, int(float(found[1]) * MULTIPLES[found[2]])) or None

    def share(self, *flags: str) -> float | None:
        if (text := self.text(*flags)) is None:
            return None
        if not re.fullmatch(r"0?\.\d*[1-9]\d*|1(\.0*)?", text):
            message = f"{flags[0]} is {text!r}, where a share between 0 and 1 belongs."
            raise usage_error(message, f"Write, say, {flags[0]} 0.9.")
        return float(text)

    def other_options(self, aliases: Mapping[str, tuple[str, ...]], /, **values: object) -> tuple[str, ...]:
        """Like `options`, without the flags that the user gave, under their own name or an alias."""
        flags = {name: f"--{name.replace('_', '-')}" for name in values}
        ours = [name for name, flag in flags.items() if not self.has(flag, *aliases.get(flag, ()))]
        return options(**{name: values[name] for name in ours})


def _flag_of(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")
