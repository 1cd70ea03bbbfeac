"""How llama-server is told of a schema, a choice, a regex or a grammar, and of the schemas of tools.

Its own converter drops many of a schema's keywords, so it is sent our grammar. That holds from the first
token, and so must also allow what the model writes before its answer.
"""

from launcher.backend import Markers, api
from launcher.backend.api import Delta, Events, Json, Request, edit_deltas
from launcher.backend.api.constraints import (
    Lead,
    SendGbnf,
    SendPlainTools,
    lead_of,
    on_schema_thread,
    plain_answer,
    thought,
    with_gbnf,
)

HARMONY_TURN = "<|start|>assistant"
HARMONY_CHANNELS = "# Valid channels: analysis"
HARMONY_THOUGHT = Markers("<|channel|>analysis<|message|>", f"<|end|>{HARMONY_TURN}")
HARMONY_ANSWER = "<|channel|>final<|message|>"
ANY_ARGUMENTS = {"type": "object"}


def with_constraint(body: Json) -> Json:
    if grammar := body.pop("structured_outputs", {}).get("grammar"):
        body["grammar"] = grammar
        if "tools" in body:  # It takes no grammar beside tools that may be called.
            body["tool_choice"] = "none"
    return body


class SendConstraint(SendGbnf):
    def __init__(self, inner: api.Stage, engine: api.RunningEngine, has_plain_replies: bool = False) -> None:
        super().__init__(inner, engine)
        self._has_plain_replies = has_plain_replies

    async def constrained(self, request: Request) -> Events:
        if not request.is_chat:
            return await super().constrained(request)
        lead = self._lead(request, await self.engine.render(request.without_constraint()))
        if lead is not None:
            return self.inner(await on_schema_thread(with_gbnf, request, lead))
        if schema := await on_schema_thread(plain_answer, request):
            asked = {"type": "json_schema", "json_schema": {"schema": schema}}
            return self.inner(request.without_constraint().changed(response_format=asked))
        if self.engine.rules.template and not request.media_parts:  # It begins the answer, with no thought.
            return await super().constrained(request.continuing(""))
        variables = {**request.fields.get("chat_template_kwargs", {}), "enable_thinking": False}
        events = await super().constrained(request.changed(chat_template_kwargs=variables))
        return edit_deltas(events, _take_thought_as_answer)

    def _lead(self, request: Request, prompt: str) -> Lead | None:
        """None if only the engine knows what may come before the answer."""
        if request.fields.get("continue_final_message"):
            return lead_of()
        if prompt.endswith(HARMONY_TURN) and HARMONY_CHANNELS in prompt:
            return lead_of(thought(HARMONY_THOUGHT, is_open=False, has_gap=False), HARMONY_ANSWER)
        if not self._has_plain_replies:
            return None
        markers = self.engine.rules.thought_markers
        if markers is None or markers.is_closed(prompt):
            return lead_of()
        return thought(markers, markers.is_open(prompt))


def _take_thought_as_answer(delta: Delta) -> None:
    """If the prompt has opened a thought, the engine returns the answer in `reasoning_content`."""
    delta.text = delta.reasoning + delta.text
    delta.reasoning = ""


class SendTools(SendPlainTools):
    """It holds every call to its tool's schema. Other engines hold only a strict or a demanded one."""

    def with_tools(self, request: Request, tools: list[Json]) -> Request:
        tool_format = self.engine.rules.tool_format
        is_held = request.forces_tool or request.expects_call or request.strict_functions
        if tool_format and not tool_format.is_xml and not is_held:  # Its parser of XML needs the properties.
            tools = [
                {**tool, "function": {**tool["function"], "parameters": ANY_ARGUMENTS}} for tool in tools
            ]
        return request.changed(tools=tools)
