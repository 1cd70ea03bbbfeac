"""Stages that give an engine a constraint in a form that it follows exactly."""

import asyncio
from contextlib import aclosing

from launcher.backend.api.events import Events
from launcher.backend.api.request import Json, Request
from launcher.backend.api.stages import BackendStage
from launcher.chat_formats.reasoning_parser import Markers, markers_of
from launcher.grammars import expressions as ex
from launcher.grammars.compiler import compile_answer, compile_text
from launcher.grammars.notations import Gbnf
from launcher.grammars.plain_schemas import plain_arguments

GAP = ex.repeat(ex.one_of("\n"), 0, 2)  # between a thought and the answer
Lead = ex.Expression  # what a grammar allows before the answer
NO_LEAD = ex.EMPTY


class SendGbnf(BackendStage):
    """Turns a schema, a choice or a regex into `structured_outputs.grammar`."""

    def __call__(self, request: Request) -> Events:
        return self._constrained(request) if request.has_constraint else self.inner(request)

    async def _constrained(self, request: Request) -> Events:
        if request.forces_tool:
            request = request.without_constraint()
        else:
            request = await asyncio.to_thread(self.rewrite, request)
        async with aclosing(self.inner(request)) as events:
            async for event in events:
                yield event

    @property
    def markers(self) -> Markers | None:
        """Those around the model's thought, if its template is known and has some."""
        template = self.engine.rules.template
        return markers_of(template.jinja) if template else None

    def rewrite(self, request: Request) -> Request:
        """The request for the engine. This runs on a thread."""
        return with_gbnf(request)


class SendPlainTools(BackendStage):
    """Replaces each tool's schema by one that the engine's converter reads. The prompt must not show it."""

    def __call__(self, request: Request) -> Events:
        return self._plain(request) if request.offers_tools else self.inner(request)

    async def _plain(self, request: Request) -> Events:
        tools = await asyncio.to_thread(_plain_tools, request.fields["tools"])
        async with aclosing(self.inner(self.with_tools(request, tools))) as events:
            async for event in events:
                yield event

    def with_tools(self, request: Request, tools: list[Json]) -> Request:
        return request.changed(tools=tools)


def with_gbnf(request: Request, lead: Lead = NO_LEAD) -> Request:
    """A request with a grammar of the client's own is returned as it is."""
    answer = compile_answer(request.fields)
    if answer is None:
        return request
    grammar = Gbnf().write(ex.sequence(lead, answer))
    return request.without_constraint().changed(structured_outputs={"grammar": grammar})


def thought(markers: Markers, is_open: bool) -> Lead:
    """The rest of a thought that the prompt has opened, or else a whole one, which may be left out."""
    closer = ex.literal(markers.closer)
    has_closed_before = ex.sequence(ex.ANY_TEXT, closer, ex.ANY_CHARACTER, ex.ANY_TEXT)
    rest = compile_text(ex.both([ex.sequence(ex.ANY_TEXT, closer), ex.negated(has_closed_before)]))
    if is_open:
        return ex.sequence(rest, GAP)
    return ex.optional(ex.sequence(ex.literal(markers.opener), rest, GAP))


def _plain_tools(tools: list[Json]) -> list[Json]:
    plain = plain_arguments([tool["function"] for tool in tools])
    return [
        {**tool, "function": {**tool["function"], "parameters": each.schema}}
        for tool, each in zip(tools, plain, strict=True)
    ]
