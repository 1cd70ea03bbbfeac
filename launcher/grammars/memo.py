"""Remembers what was made of recent schemas, since a client sends the same ones again and again."""

import json
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from launcher.grammars.limits import MOST_STEPS, Budget, Unenforceable

T = TypeVar("T")

SURROGATE = re.compile("[\ud800-\udfff]")
LONGEST_SCHEMA = 2**20  # characters
KEPT_STEPS = 2 * MOST_STEPS  # A result's memory grows with the work that it took.


class SchemaMemo(Generic[T]):
    def __init__(self, make: Callable[[Any, Budget], T]) -> None:
        self._make = make
        self._kept: dict[str, tuple[T, int]] = {}  # the most recently used last
        self._kept_steps = 0
        self._lock = threading.Lock()

    def __call__(self, schema: Mapping[str, Any], shared: Budget | None = None) -> T:
        """The work is also charged to `shared`, a budget for several schemas, even if it is remembered."""
        if shared:
            shared.spend(0, "the number of tools")
        text = json.dumps(schema, ensure_ascii=False)
        if len(text) > LONGEST_SCHEMA:
            raise Unenforceable(f"it has over {LONGEST_SCHEMA} characters")
        if SURROGATE.search(text):
            raise Unenforceable("it has half of a surrogate pair")
        budget = Budget()
        try:
            entry = self._kept.get(text)
            if entry:
                budget.left -= entry[1]
            else:
                budget.spend(len(text) // 16, "its size")
                entry = (self._make(schema, budget), MOST_STEPS - budget.left)
        except RecursionError:
            raise Unenforceable("a $ref, a pattern or the nesting goes too deep") from None
        finally:
            if shared:
                shared.left -= MOST_STEPS - budget.left
        self._keep(text, entry)
        return entry[0]

    def _keep(self, text: str, entry: tuple[T, int]) -> None:
        with self._lock:
            if not self._kept.pop(text, None):
                self._kept_steps += entry[1]
            self._kept[text] = entry
            while self._kept_steps > KEPT_STEPS:
                self._kept_steps -= self._kept.pop(next(iter(self._kept)))[1]
