"""The stages of the request pipeline. Each takes a request, calls the next stage, and yields events."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from launcher.backend.api.events import Delta, Events, edit_deltas
from launcher.backend.api.request import Request
from launcher.backend.api.token_routes import Ask
from launcher.chat_formats.markers import MarkerSearch
from launcher.models.answer_rules import AnswerRules

Stage = Callable[[Request], Events]


@dataclass(frozen=True)
class RunningEngine:
    """What a backend's stage may know of one start of its engine. None means unknown."""

    context: int | None
    cache_tokens: int | None
    concurrency: int | None
    count_tokens: Callable[[Request], Awaitable[int | None]]  # of a request's first prompt
    can_continue: Callable[[Request], Awaitable[bool]]  # whether a reply to this chat can be prefilled
    encode: Callable[[str, bool], Awaitable[list[int]]]  # a text's tokens, with or without special ones added
    rules: AnswerRules
    decode: Callable[[list[int]], Awaitable[str]]
    render: Callable[[Request], Awaitable[str]]  # a chat's prompt, or "" if it is not known
    ask: Ask  # for the engine's other routes


class BackendStage:
    """A backend's own stage, made once for each start of the engine. List it in `Api.stages`."""

    def __init__(self, inner: Stage, engine: RunningEngine) -> None:
        self.inner = inner
        self.engine = engine

    def __call__(self, request: Request) -> Events:
        """Answer by calling `self.inner`, the next stage. Close its events, with `aclosing`, when done."""
        return self.inner(request)


class TrimStopText(BackendStage):
    """For an engine whose replies end with the stop string, which OpenAI's do not."""

    def __call__(self, request: Request) -> Events:
        stops = request.fields.get("stop")
        if not stops or request.fields.get("include_stop_str_in_output"):
            return self.inner(request)
        searches: dict[int, MarkerSearch] = defaultdict(lambda: MarkerSearch(stops))

        def trim(delta: Delta) -> None:
            delta.text = searches[delta.index].add(delta.text, is_last=bool(delta.finish_reason))

        return edit_deltas(self.inner(request), trim)
