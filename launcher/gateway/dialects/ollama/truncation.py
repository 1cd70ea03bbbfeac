"""Shortens a prompt that is too long, for a request with `truncate: true`."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from launcher.backend.api import HttpError, Json, Request
from launcher.backend.api.http_error import CONTEXT_FULL
from launcher.gateway.dialects.ollama.options import Options
from launcher.gateway.limits import UNKNOWN_CONTEXT
from launcher.gateway.pipeline import Pipeline
from launcher.gateway.proxy import Exchange

Fits = Callable[[Json], Awaitable[bool]]
SHARE_FOR_THE_REPLY = 0.25  # of the context, at most. Ollama needs none, since it shifts a full context.


async def truncated(fields: Json, options: Options, exchange: Exchange) -> Json:
    """Drop the oldest turns. If that is not enough, drop the start of the newest text too."""
    context = exchange.pipeline.upstream.context or UNKNOWN_CONTEXT
    reply = int(context * SHARE_FOR_THE_REPLY)
    if options.num_predict and options.num_predict > 0:
        reply = min(reply, options.num_predict)
    leaves_room = partial(_fits, exchange, min(options.num_ctx or context, context - reply))
    if await leaves_room(fields):
        return fields
    if "messages" in fields:
        starts = [at for at, message in enumerate(fields["messages"]) if message["role"] != "tool"] or [0]
        without_turns = partial(_without_turns_before, fields, starts)
        fields = await _first_that_fits(without_turns, len(starts) - 1, leaves_room)
    if await _fits(exchange, min(options.num_ctx or context, context - 1), fields):
        return fields
    length = len(_newest_text(fields))
    shortened = await _first_that_fits(partial(_without_characters, fields), length - 1, leaves_room)
    # If the system prompt or the tools are too long by themselves, cutting the question gains nothing.
    return shortened if await leaves_room(shortened) else fields


async def _first_that_fits(shorten: Callable[[int], Json], most: int, fits: Fits) -> Json:
    """Bisect for the least amount by which to shorten. Gives the shortest form if none fits."""
    least = 0
    while least < most:
        middle = (least + most) // 2
        if await fits(shorten(middle)):
            most = middle
        else:
            least = middle + 1
    return shorten(least)


def _without_turns_before(fields: Json, starts: list[int], turn: int) -> Json:
    """System messages stay, and so does the latest question. A tool's result goes with its call."""
    messages = fields["messages"]
    question = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)
    kept = [
        message
        for at, message in enumerate(messages)
        if at >= starts[turn] or at == question or message["role"] == "system"
    ]
    return {**fields, "messages": kept}


def _newest_text(fields: Json) -> str:
    """Empty for a message with images, which is not cut."""
    text = fields["messages"][-1]["content"] if "messages" in fields else fields["prompt"]
    return text if isinstance(text, str) else ""


def _without_characters(fields: Json, count: int) -> Json:
    if not count:
        return fields
    text = _newest_text(fields)[count:]
    if "messages" not in fields:
        return {**fields, "prompt": text}
    *earlier, last = fields["messages"]
    return {**fields, "messages": [*earlier, {**last, "content": text}]}


async def _fits(exchange: Exchange, limit: int, fields: Json) -> bool:
    try:
        request = await exchange.parse_request(fields, "messages" if "messages" in fields else "prompt")
        return await _count(request, exchange.pipeline) <= limit
    except HttpError as error:
        if error.code != CONTEXT_FULL:
            raise
        return False


async def _count(request: Request, pipeline: Pipeline) -> int:
    """Count in the gateway where it can: some engines count only by reading the whole prompt."""
    with suppress(HttpError):  # The model may have no tokenizer that the gateway can read.
        counted = await pipeline.tokenizer.count_text(request)
        if counted is not None:
            return counted
    return await pipeline.count_prompt(request)
