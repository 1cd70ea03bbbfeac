"""Separates what a model thinks from what it answers."""

from dataclasses import dataclass

from launcher.chat_formats.markers import MarkerSearch


@dataclass(frozen=True)
class Markers:
    opener: str
    closer: str

    def is_open(self, prompt: str) -> bool:
        """The prompt has opened the reasoning, so the reply will not."""
        return prompt.rstrip().endswith(self.opener)

    def is_closed(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closer)


THINK = Markers("<think>", "</think>")
KNOWN_MARKERS = (
    THINK,
    Markers("[THINK]", "[/THINK]"),
    Markers("<seed:think>", "</seed:think>"),
    Markers("<|channel>thought", "<channel|>"),
)


def markers_of(template: str | None) -> Markers | None:
    return next((markers for markers in KNOWN_MARKERS if markers.closer in (template or "")), None)


class ReasoningParser:
    """Splits a reply that arrives in pieces into reasoning and answer. Reasoning can only come first."""

    def __init__(self, markers: Markers, is_open: bool) -> None:
        self._opener = markers.opener
        self._search = MarkerSearch([markers.closer])
        self._start: str | None = ""  # the text so far, while it may still become the opener
        self._is_thinking = is_open

    @property
    def is_answering(self) -> bool:
        """All further text is the answer."""
        return self._start is None and not self._is_thinking

    @property
    def has_thought(self) -> bool:
        return bool(self._search.found)

    def add(self, text: str, is_last: bool = False) -> tuple[str, str]:
        if self._start is not None:
            text = self._start + text
            first_words = text.lstrip()
            if first_words.startswith(self._opener):
                text, self._is_thinking = first_words.removeprefix(self._opener), True
            elif self._opener.startswith(first_words) and not is_last:
                self._start = text
                return "", ""
            self._start = None
        if not self._is_thinking:
            return "", text
        reasoning = self._search.add(text, is_last)
        self._is_thinking = not self._search.found
        return reasoning, "" if self._is_thinking else self._search.after
