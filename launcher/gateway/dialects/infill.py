"""llama.cpp's /infill, which editors use to complete code at the cursor."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

from aiohttp import web
from pydantic import ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import Required, TypedDict

from launcher.backend.api import Events, Json, Usage, parsed
from launcher.gateway.checks.media import check_content
from launcher.gateway.checks.schema import Count, Listed, validate
from launcher.gateway.checks.suffix import filling_the_gap
from launcher.gateway.dialects.openai import format_error
from launcher.gateway.dialects.parsing import other_fields
from launcher.gateway.http.dialect import Dialect
from launcher.gateway.limits import UNKNOWN_CONTEXT
from launcher.gateway.routing import exchange_for


class Chunk(TypedDict, total=False):
    filename: str
    text: Required[str]


@with_config(ConfigDict(strict=True))
class InfillFields(TypedDict, total=False):
    input_prefix: Required[str]
    input_suffix: Required[str]
    input_extra: Listed[Chunk]
    prompt: str  # the start of the cursor's line
    n_predict: Annotated[int, Field(ge=-1, lt=2**31)]
    max_tokens: Count
    n_indent: Count
    t_max_predict_ms: float
    # Editors always send these. They are accepted, and have no effect.
    t_max_prompt_ms: float
    n_cmpl: Count
    samplers: Listed[str]
    response_fields: Listed[str]


FIELDS = TypeAdapter(InfillFields)
REFUSED = ("suffix", "logprobs")

routes = web.RouteTableDef()
DIALECT = Dialect(routes, format_error)


@routes.post("/infill")
async def infill(request: web.Request) -> web.StreamResponse:
    async with exchange_for(request, streams_in=DIALECT) as exchange:
        body = {name: value for name, value in exchange.body.items() if value is not None}
        upstream = exchange.pipeline.upstream
        validate(body, FIELDS)
        check_content(body, upstream, may_fetch=False)
        fields = other_fields(body, InfillFields.__annotations__, REFUSED)
        most = body.get("n_predict", -1)
        if most < 0:
            default = upstream.rules.presets.defaults.get("max_tokens")
            most = body.get("max_tokens", default or upstream.context or UNKNOWN_CONTEXT)
        # With a limit of 0, an editor fills the cache.
        fields |= {"prompt": body["input_prefix"] + body.get("prompt", ""), "max_tokens": most or 1}
        asked = await exchange.parse_request(fields, "prompt")
        asked = filling_the_gap(asked.changed(suffix=body["input_suffix"]), upstream, _other_files(body))
        events = exchange.generate_with_usage(asked.changed(stream=True))
        documents = _documents(events, body, exchange.proxy.name, keeps_text=most > 0)
        if asked.streams:
            return await DIALECT.stream(request, documents)
        pieces = [document async for document in documents]
    return web.json_response({**pieces[-1], "content": "".join(piece["content"] for piece in pieces)})


def _other_files(body: Json) -> dict[str, str]:
    files: dict[str, str] = {}
    for chunk in body.get("input_extra", ()):
        name = chunk.get("filename", "other")
        files[name] = files.get(name, "") + chunk["text"]
    return files


async def _documents(events: Events, body: Json, model: str, keeps_text: bool) -> AsyncGenerator[Json, None]:
    """A document for each piece of text, and a last one with the counts."""
    lines = _LineLimits(body.get("n_indent", 0), body.get("t_max_predict_ms", 0))
    usage = Usage()
    reason = "length"
    async with aclosing(parsed(events)) as source:
        async for event in source:
            if isinstance(event, Usage):
                usage = event
                continue
            usage.generated += bool(event.text)
            reason = event.finish_reason or reason
            text = lines.add(event.text)
            if text and keeps_text:
                yield {"content": text, "stop": False}
            if lines.has_ended:
                break
    yield {
        "content": lines.held if keeps_text and not lines.has_ended else "",
        "stop": True,
        "stop_type": "eos" if reason == "stop" else "limit",
        "model": model,
        "tokens_predicted": usage.generated,
        "tokens_evaluated": usage.prompt,
        "tokens_cached": usage.cached,
        "truncated": False,
    }


class _LineLimits:
    """Ends a reply at a new line that is indented too little, or that begins too late."""

    def __init__(self, least_indent: int, milliseconds: float) -> None:
        self._least_indent = least_indent
        self._seconds = milliseconds / 1000
        self._started: float | None = None
        self._is_in_indent = False
        self.held = ""  # the indent of a line that has no other text yet
        self.has_ended = False

    def add(self, text: str) -> str:
        """The text that can be passed on now."""
        self._started = self._started or time.monotonic()
        is_late = 0 < self._seconds < time.monotonic() - self._started
        passed = ""
        for character in text:
            if self._is_in_indent and character in " \t":
                self.held += character
                continue
            is_outdented = (
                self._is_in_indent and character not in "\r\n" and len(self.held) < self._least_indent
            )
            if is_outdented or (is_late and character == "\n"):
                self.has_ended = True
                break
            passed += self.held + character
            self.held = ""
            self._is_in_indent = character == "\n"
        return passed
