"""Asks the backends about a flag that `serve` does not know, since it may be an engine's."""

from collections.abc import Sequence

from launcher.errors import StokerError


def hint(unknown: str, words: Sequence[str]) -> StokerError | None:
    """`unknown` is the option that the parser stopped at, which for -tp is -t, and for -hf is -f."""
    from launcher.facts.gather import load_backends

    for word, following in zip(words, (*words[1:], ""), strict=True):
        flag, has_value, value = word.partition("=")
        if not unknown or unknown not in (flag, flag[:2], flag.replace("-h", "-")[:2]):
            continue
        value = value if has_value else following
        number = int(value) if value.isdecimal() and len(value) < 10 else None
        for backend in load_backends()[0]:
            if error := backend.explain_flag(flag, number):
                return error
    return None
