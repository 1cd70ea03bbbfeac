"""How llama-server is told of a schema, a choice, a regex or a grammar.

Its own converter drops many of a schema's keywords, so it is sent our grammar. That holds from the first
token, and so must also allow what the model writes before its answer.
"""

import asyncio
from functools import cached_property

from launcher.backend.api import Delta, Events, Json, Request, edit_deltas
from launcher.backend.api.constraints import Lead, SendGbnf, lead_of, plain_answer, thought, with_gbnf
from launcher.chat_formats.reasoning_parser import Markers

HARMONY_THOUGHT = Markers("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
HARMONY_ANSWER = "<|channel|>final<|message|>"


def with_constraint(body: Json) -> Json:
    if grammar := body.pop("structured_outputs", {}).get("grammar"):
        body["grammar"] = grammar
        if "tools" in body:  # It takes no grammar beside tools that may be called.
            body["tool_choice"] = "none"
    return body


class SendConstraint(SendGbnf):
    async def constrained(self, request: Request) -> Events:
        if not request.is_chat:
            return await super().constrained(request)
        if rewritten := await asyncio.to_thread(self._with_room_to_think, request):
            return self.inner(rewritten)
        variables = {**request.fields.get("chat_template_kwargs", {}), "enable_thinking": False}
        events = await super().constrained(request.changed(chat_template_kwargs=variables))
        return edit_deltas(events, _take_thought_as_answer)

    def _with_room_to_think(self, request: Request) -> Request | None:
        """None if only the engine knows the form of a reply, and its converter cannot hold the constraint."""
        if "grammar" in request.fields.get("structured_outputs", ()):
            return None
        template = self.engine.rules.template
        if template and self._knows_replies:
            return with_gbnf(request, self._lead(request, template.render(request.fields)))
        if schema := plain_answer(request):
            asked = {"type": "json_schema", "json_schema": {"schema": schema}}
            return request.without_constraint().changed(response_format=asked)
        return None

    @cached_property
    def _knows_replies(self) -> bool:
        return True

    def _lead(self, request: Request, prompt: str) -> Lead:
        if request.fields.get("continue_final_message"):
            return lead_of()
        if prompt.endswith("<|start|>assistant"):
            return lead_of(thought(HARMONY_THOUGHT, is_open=False, has_gap=False), HARMONY_ANSWER)
        markers = self.markers
        if markers is None or markers.is_closed(prompt):
            return lead_of()
        return thought(markers, markers.is_open(prompt))


def _take_thought_as_answer(delta: Delta) -> None:
    """If the prompt has opened a thought, the engine returns the answer in `reasoning_content`."""
    delta.text = delta.reasoning + delta.text
    delta.reasoning = ""
