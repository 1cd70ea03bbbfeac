"""Stages that give an engine a constraint in a form that it follows exactly."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from launcher.backend.api.events import Events
from launcher.backend.api.request import Json, Request
from launcher.backend.api.stages import BackendStage
from launcher.chat_formats.reasoning_parser import Markers
from launcher.grammars import expressions as ex
from launcher.grammars.compiler import answer_schema, compile_answer, compile_text
from launcher.grammars.limits import Unenforceable
from launcher.grammars.notations import Gbnf
from launcher.grammars.plain_schemas import plain_arguments, plain_schema

__all__ = [
    "GAP",
    "Lead",
    "SendGbnf",
    "SendPlainTools",
    "lead_of",
    "on_schema_thread",
    "plain_answer",
    "thought",
    "with_gbnf",
]

GAP = ex.repeat(ex.one_of("\n"), 0, 2)  # between a thought and the answer
Lead = ex.Expression  # what a grammar allows before the answer
T = TypeVar("T")
# A client can make each job take a second, so they have threads of their own, and delay no other request.
_threads = ThreadPoolExecutor(2, "schemas")


async def on_schema_thread(job: Callable[..., T], *arguments: Any) -> T:
    """Run a job that compiles a schema, so that it does not stop the event loop."""
    return await asyncio.get_running_loop().run_in_executor(_threads, job, *arguments)


class SendGbnf(BackendStage):
    """Turns a schema, a choice or a regex into `structured_outputs.grammar`."""

    def __call__(self, request: Request) -> Events:
        if request.has_constraint and not request.forces_tool:
            return _once_ready(self.constrained, request)
        return self.inner(request.without_constraint() if request.has_constraint else request)

    async def constrained(self, request: Request) -> Events:
        """Send a request whose answer is constrained."""
        return self.inner(await on_schema_thread(with_gbnf, request))


class SendPlainTools(BackendStage):
    """Replaces each tool's schema by one that the engine's converter reads. The prompt must not show it."""

    def __call__(self, request: Request) -> Events:
        return _once_ready(self._plain, request) if request.offers_tools else self.inner(request)

    async def _plain(self, request: Request) -> Events:
        tools = await on_schema_thread(_plain_tools, request.fields["tools"])
        return self.inner(self.with_tools(request, tools))

    def with_tools(self, request: Request, tools: list[Json]) -> Request:
        """The request that the engine gets, given the tools with their new schemas."""
        return request.changed(tools=tools)


def with_gbnf(request: Request, lead: Lead = ex.EMPTY) -> Request:
    """The request with a grammar for the lead and the answer. Without either, it is returned as it is."""
    own = request.fields.get("structured_outputs", {}).get("grammar")
    if answer := compile_answer(request.fields):
        grammar = Gbnf().write(ex.sequence(lead, answer))
    elif own and lead is not ex.EMPTY:
        grammar = Gbnf().write_before(lead, own)
    else:
        return request
    return request.without_constraint().changed(structured_outputs={"grammar": grammar})


def plain_answer(request: Request) -> Json | None:
    """The answer's schema in a form that an engine's own converter holds exactly, if there is one."""
    schema = answer_schema(request.fields)
    with suppress(Unenforceable):
        if schema and (plain := plain_schema(schema)).is_exact:
            return plain.schema
    return None


def lead_of(*parts: Lead | str) -> Lead:
    """What may come before the answer: these parts, in order. Text stands for itself."""
    return ex.sequence(*(ex.literal(part) if isinstance(part, str) else part for part in parts))


def thought(markers: Markers, is_open: bool, has_gap: bool = True) -> Lead:
    """The rest of a thought that the prompt has opened, or else a whole one, which may be left out."""
    closer = ex.literal(markers.closer)
    has_closed_before = ex.sequence(ex.ANY_TEXT, closer, ex.ANY_CHARACTER, ex.ANY_TEXT)
    rest = compile_text(ex.both([ex.sequence(ex.ANY_TEXT, closer), ex.negated(has_closed_before)]))
    rest = lead_of(rest, GAP) if has_gap else rest
    return rest if is_open else ex.optional(lead_of(markers.opener, rest))


async def _once_ready(begin: Callable[[Request], Awaitable[Events]], request: Request) -> Events:
    async with aclosing(await begin(request)) as events:
        async for event in events:
            yield event


def _plain_tools(tools: list[Json]) -> list[Json]:
    plain = plain_arguments([tool["function"] for tool in tools])
    return [
        {**tool, "function": {**tool["function"], "parameters": each.schema}}
        for tool, each in zip(tools, plain, strict=True)
    ]
