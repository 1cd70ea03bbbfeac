"""Prints a reply as it comes: the answer on stdout, and the reasoning on stderr."""

import os
import sys
from typing import Any

from launcher.cli.output import CONTROL_CODES, show

DIM = "\x1b[2m"
NORMAL = "\x1b[22m"


class ReplyPrinter:
    def __init__(self) -> None:
        self.answer = ""
        self.finish_reason: str | None = None
        self._has_begun = False
        self._is_thinking = False
        self._is_on_a_terminal = sys.stderr.isatty()
        self._may_dim = self._is_on_a_terminal and os.environ.get("TERM") != "dumb"

    def add(self, choice: dict[str, Any]) -> None:
        self._has_begun = True
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        delta = choice.get("delta") or {}
        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
            if self._is_on_a_terminal and not self._is_thinking:
                self._print_thought("Thinking...\n")
            self._is_thinking = True
            self._print_thought(thought)
        if content := delta.get("content"):
            self._end_thought()
            self.answer += content
            print(CONTROL_CODES.sub("", content), end="", flush=True)

    def end(self) -> None:
        self._end_thought()
        if self._has_begun:
            show()

    def _end_thought(self) -> None:
        if self._is_thinking:
            self._is_thinking = False
            self._print_thought("\n...done thinking.\n\n" if self._is_on_a_terminal else "\n")

    def _print_thought(self, text: str) -> None:
        text = CONTROL_CODES.sub("", text)
        print(f"{DIM}{text}{NORMAL}" if self._may_dim else text, end="", file=sys.stderr, flush=True)
