"""The stage that holds the calls of strict tools to their schemas, where the engine's grammar may not.

Such calls wait until they are whole. If one breaks its schema, the model is shown the fault, and writes the
arguments again as a plain answer under that schema, which every engine can hold.
"""

import json
from contextlib import aclosing
from dataclasses import dataclass, replace

from launcher.backend.api import Delta, Events, Json, Request, Stage, Usage, parsed
from launcher.backend.api.constraints import on_schema_thread
from launcher.chat_formats.parts import tool_call
from launcher.chat_formats.tool_parser import join_calls, new_call_id
from launcher.gateway.checks.constraints import read_constraints
from launcher.gateway.checks.normalize import schema_format
from launcher.gateway.pipeline.check_reply import FINISHED
from launcher.gateway.upstream import Upstream
from launcher.grammars.compiler import arguments_schema
from launcher.grammars.plain_schemas import plain_arguments

CORRECTION = """The arguments were rejected: {fault}.
Arguments: {arguments}
Schema: {schema}
Reply with only the corrected arguments, as JSON."""
NOT_IN_A_CORRECTION = frozenset(
    """tools tool_choice parallel_tool_calls stream stream_options logprobs top_logprobs
    continue_final_message add_generation_prompt""".split()
)


@dataclass
class StrictCalls:
    inner: Stage
    upstream: Upstream

    def __call__(self, request: Request) -> Events:
        can_correct = "response_format" not in self.upstream.api.missing
        return self._held(request) if can_correct and request.strict_functions else self.inner(request)

    async def _held(self, request: Request) -> Events:
        doubtful = await on_schema_thread(self._doubtful_tools, request.strict_functions)
        waiting: dict[int, list[Json]] = {}  # by a call's index; later calls wait too, to keep their order
        passed: set[int] = set()
        corrections = Usage()
        async with aclosing(parsed(self.inner(request))) as events:
            async for event in events:
                if isinstance(event, Usage):
                    yield _with_generated(event, corrections.generated)
                    continue
                for piece in event.calls:
                    if piece["index"] not in passed and (
                        waiting or piece["function"].get("name") in doubtful
                    ):
                        waiting.setdefault(piece["index"], []).append(piece)
                    else:
                        passed.add(piece["index"])
                event.calls = [piece for piece in event.calls if piece["index"] in passed]
                if event.finish_reason and waiting:
                    for index, pieces in waiting.items():
                        call = {**join_calls(pieces)[0], "index": index}
                        event.calls.append(call)
                        if event.finish_reason in FINISHED:
                            await self._correct(request, call, event, corrections)
                    waiting.clear()
                yield event

    def _doubtful_tools(self, functions: list[Json]) -> set[str]:
        """The names of the tools whose calls the engine's grammar may let break their schemas."""
        held = self.upstream.api.strict_tools
        rules = self.upstream.rules
        is_json = rules.tool_format is not None and not rules.tool_format.is_xml
        if held == "all" and (is_json or rules.template is None):
            return set()
        doubtful = set()
        for function, plain in zip(functions, plain_arguments(functions), strict=True):
            if held == "none" or not (plain.is_exact if is_json else plain.is_exact_in_xml):
                doubtful.add(function["name"])
        return doubtful

    async def _correct(self, request: Request, call: Json, last: Delta, usage: Usage) -> None:
        """Replace the arguments of a call that breaks its schema, and add the tokens of that to `usage`."""
        fault = await on_schema_thread(lambda: read_constraints(request).fault_in_call(call))
        if not fault:
            return
        texts = []
        generated = 0
        async with aclosing(parsed(self.inner(_correction(request, call, fault)))) as events:
            async for event in events:
                if isinstance(event, Usage):
                    generated = event.generated
                    continue
                texts.append(event.text)
                if event.finish_reason == "length":
                    last.finish_reason = "length"
        call["function"]["arguments"] = "".join(texts).strip()
        usage.generated += generated


def _correction(request: Request, call: Json, fault: str) -> Request:
    name = call["function"]["name"]
    schema = next(arguments_schema(each) for each in request.strict_functions if each["name"] == name)
    shown = json.dumps(schema, ensure_ascii=False)
    result = CORRECTION.format(fault=fault, arguments=call["function"]["arguments"], schema=shown)
    # The arguments may not even be JSON, which a template needs.
    called = tool_call(new_call_id(), name, "{}")
    messages = request.fields["messages"]
    if request.fields.get("continue_final_message"):
        messages = messages[:-1]
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [called]},
        {"role": "tool", "tool_call_id": called["id"], "name": name, "content": result},
    ]
    free = request.without_constraint().fields
    fields = {name: value for name, value in free.items() if name not in NOT_IN_A_CORRECTION}
    fields |= {"messages": [*messages, *turns], "response_format": schema_format(dict(schema))}
    return replace(request, fields=fields)


def _with_generated(usage: Usage, more: int) -> Usage:
    if not more:
        return usage
    generated = usage.generated + more
    counts = {"completion_tokens": generated, "total_tokens": usage.prompt + generated}
    return Usage.read({**usage.reported, **counts}, usage.envelope)
