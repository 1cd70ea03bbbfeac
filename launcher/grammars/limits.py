"""Refusals, and the limit on the work that one schema may cause."""

MOST_STEPS = 400_000  # about a second
MOST_REPEATS = 10**6  # No reply is longer.


class Unenforceable(ValueError):
    """A schema or a regex is invalid, or no grammar can hold it. The message names the keyword."""


class Budget:
    def __init__(self, steps: int = MOST_STEPS) -> None:
        self.left = steps

    @classmethod
    def for_matching(cls, text: str) -> "Budget":
        return cls(MOST_STEPS + 50 * len(text))

    def spend(self, steps: int, keyword: str) -> None:
        self.left -= steps
        if self.left < 0:
            raise Unenforceable(f"{keyword} makes it too complex")
