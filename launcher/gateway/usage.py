"""An engine's count of one request's tokens."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Usage:
    prompt: int = 0
    generated: int = 0
    cached: int = 0
    reasoning: int = 0


def read_usage(usage: Any) -> Usage:
    """From OpenAI's `usage`. What is missing, or is not a count, is zero."""

    def count(*path: str) -> int:
        found = usage
        for key in path:
            found = found.get(key) if isinstance(found, dict) else None
        return max(0, found) if isinstance(found, int) else 0

    return Usage(
        count("prompt_tokens"),
        count("completion_tokens"),
        count("prompt_tokens_details", "cached_tokens"),
        count("completion_tokens_details", "reasoning_tokens"),
    )
