"""How llama-server is told of a schema, a choice or a grammar."""

import json

from launcher.backend import api
from launcher.backend.api import Delta, Events, Json, Request


def with_constraint(body: Json) -> Json:
    asked = body.pop("structured_outputs", {})
    if choices := asked.get("choice"):
        body["grammar"] = "root ::= " + " | ".join(json.dumps(text, ensure_ascii=False) for text in choices)
    elif "grammar" in asked:
        body["grammar"] = asked["grammar"]
    if asked and "messages" in body and body.get("tool_choice") != "required":
        # A grammar holds from the first token, and leaves no room for a call.
        body["chat_template_kwargs"] = {**body.get("chat_template_kwargs", {}), "enable_thinking": False}
        body["tool_choice"] = "none"
    if body.get("tool_choice") == "required":  # A schema would win over the call.
        body.pop("response_format", None)
        body.pop("grammar", None)
    if response_format := body.get("response_format"):
        # An empty schema would allow any text, and completions read only their own field.
        schema = response_format.get("json_schema", {}).get("schema") or {"type": "object"}
        if "prompt" in body:
            body["json_schema"] = schema
        elif response_format["type"] in ("json_object", "json_schema"):
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    return body


class AnswerUnderGrammar(api.BackendStage):
    """With a grammar, the engine returns the answer in `reasoning_content`. This moves it to the text."""

    def __call__(self, request: Request) -> Events:
        events = self.inner(request)
        return api.edit_deltas(events, self._move) if "structured_outputs" in request.fields else events

    def _move(self, delta: Delta) -> None:
        delta.text = delta.reasoning + delta.text
        delta.reasoning = ""
