"""Looks for a chat's stop strings in the gateway, where an engine's own search would not do.

Engines search the model's reasoning too, so a stop at a new line would leave no answer at all. And they do
not say which string they found.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from launcher.gateway.request import Json, Request
from launcher.gateway.upstream import Upstream
from launcher.workers.openai_api.text import MarkerSearch


def answer_stops(request: Request, upstream: Upstream) -> list[str]:
    """The stop strings that the gateway looks for. Those that end the template's turn stay the engine's."""
    may_think = upstream.reasoning is not None and upstream.reasoning.markers is not None
    if not request.is_chat or not (may_think or request.names_stop):
        return []
    return [stop for stop in request.fields.get("stop", ()) if stop not in upstream.chat_stops]


async def until_stop(
    request: Request,
    upstream: Upstream,
    run: Callable[[Request], AsyncGenerator[Json, None]],
    count_usage: Callable[[str, int], Awaitable[Json]],
) -> AsyncGenerator[Json, None]:
    """The chunks of one reply. If a stop string ends it, the last choice has that as its `stop_reason`.

    The stream is then left before the engine's counts, so `count_usage` gets the text and the chunks so far.
    """
    stops = answer_stops(request, upstream)
    others = [stop for stop in request.fields["stop"] if stop not in stops]
    streamed = request.changed(stream=True, stream_options={"include_usage": True}, stop=others)
    search, thoughts, texts = MarkerSearch(stops), list[str](), list[str]()
    async with aclosing(run(streamed)) as chunks:
        async for chunk in chunks:
            for choice in chunk["choices"]:
                delta = choice["delta"]
                if delta.get("reasoning_content"):
                    thoughts.append(delta["reasoning_content"])
                if delta.get("content"):
                    texts.append(delta["content"])
                _cut(choice, search, keeps_stop=bool(request.fields.get("include_stop_str_in_output")))
            if search.found:
                break
            yield chunk
    if not search.found:
        return
    chunk.pop("usage", None)
    yield chunk
    written = "".join(texts)
    if thoughts and upstream.reasoning and (markers := upstream.reasoning.markers):
        written = f"{markers.opener}\n{''.join(thoughts)}\n{markers.closer}\n\n{written}"
    yield {**chunk, "choices": [], "usage": await count_usage(written, len(thoughts) + len(texts))}


def _cut(choice: Json, search: MarkerSearch, keeps_stop: bool) -> None:
    """Hold back text that may begin a stop string, and end the choice at a whole one."""
    delta = choice["delta"]
    text = search.add(delta.get("content") or "")
    if search.found:
        choice |= {"finish_reason": "stop", "stop_reason": search.found}
        delta.pop("tool_calls", None)
        if keeps_stop:
            text += search.found
    elif choice.get("finish_reason") or delta.get("tool_calls"):
        text += search.held
        search.held = ""
    if text or delta.get("content"):
        delta["content"] = text
