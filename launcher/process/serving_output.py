"""Redacts the output of an engine that has clients, since any line may quote a prompt or a reply.

No search could find those lines: an engine may print a reply that it never sends, in any escaping. So a line
is kept only if it is known to be the engine's own.
"""

import os
import re
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

WITHHELD = "[Output is withheld here, since it may quote a prompt or a reply. --log-prompts keeps it.]"
LINES_KEPT = 1000
NUMBER = re.compile(r"\s*-?\d+(?:\.\d+)?")
WORD = re.compile(r"[A-Za-z]{3}")
FRAME = re.compile(r'File "([^"\0]{1,1000}\.py)", line (\d{1,6})\b')
EXCEPTION = re.compile(r"(?<![\w.])(?:\w+\.)*([A-Z][A-Za-z]{0,40}(?:Error|Exception))(?:: |$)")


@dataclass(frozen=True)
class OutputLine:
    time: float
    text: str
    public: str  # what may be logged of it


class ServingOutput:
    """Keeps the latest lines in memory, where a failure's cause can still be read from them."""

    def __init__(self, earlier: Iterable[str], code: Iterable[Path], logs_prompts: bool) -> None:
        """`earlier` is what the engine wrote before it had clients. Its `code` is in these folders."""
        self.logs_prompts = logs_prompts
        self._own_forms = {NUMBER.sub("0", line) for line in earlier if WORD.search(line)}
        self._code = tuple(os.path.join(os.path.realpath(folder), "") for folder in code)
        self._lines: deque[OutputLine] = deque(maxlen=LINES_KEPT)
        self._is_in_traceback = False

    def redact(self, text: str) -> str | None:
        """The part of a line that may be logged. None if both it and the line before are withheld."""
        public = text if self.logs_prompts else self._public_part(text)
        is_repeat = bool(self._lines) and public == self._lines[-1].public == WITHHELD
        self._lines.append(OutputLine(time.monotonic(), text, public))
        return None if is_repeat else public

    def since(self, moment: float) -> list[OutputLine]:
        return [line for line in self._lines.copy() if line.time > moment]

    def _public_part(self, text: str) -> str:
        if NUMBER.sub("0", text) in self._own_forms:
            return text
        frame = FRAME.search(text)
        if frame and self._is_own_code(frame[1]):
            self._is_in_traceback = True
            return f"  {frame[0]}"
        exception = EXCEPTION.search(text)
        if exception and self._is_in_traceback:
            self._is_in_traceback = False
            return exception[1]
        return WITHHELD

    def _is_own_code(self, path: str) -> bool:
        return os.path.isfile(path) and os.path.realpath(path).startswith(self._code)
