"""How vLLM is told of a schema, a choice or a regex, and of the schemas of tools."""

from launcher.backend.api import Events, Json, Request
from launcher.backend.api.constraints import (
    GAP,
    SendGbnf,
    SendPlainTools,
    lead_of,
    on_schema_thread,
    with_gbnf,
)

HARMONY = "<|channel|>"  # vLLM lays out such a model's prompt without its template.


class SendConstraint(SendGbnf):
    async def constrained(self, request: Request) -> Events:
        return self.inner(await on_schema_thread(self._rewrite, request))

    def _rewrite(self, request: Request) -> Request:
        if request.fields.get("structured_outputs", {}).keys() - {"choice", "regex"}:
            return request  # Those are settings of its own converter, or the client's own grammar.
        is_attached = self.engine.rules.template is None
        # Its grammar begins right after the marker that ends a thought.
        may_think = request.is_chat and (is_attached or self.engine.rules.thought_markers is not None)
        changed = with_gbnf(request, GAP if may_think and "response_format" in request.fields else lead_of())
        if is_attached and changed is not request:  # Releases before 0.11 read only this field.
            return changed.changed(guided_grammar=changed.fields["structured_outputs"]["grammar"])
        return changed


class SendTools(SendPlainTools):
    """The template gets the client's own tools as a variable, which wins over those of the request."""

    def __call__(self, request: Request) -> Events:
        template = self.engine.rules.template
        has_grammar = request.forces_tool or request.strict_functions
        if not has_grammar or template is None or HARMONY in template.jinja:
            return self.inner(request)
        return super().__call__(request)

    def with_tools(self, request: Request, tools: list[Json]) -> Request:
        variables = {**request.fields.get("chat_template_kwargs", {}), "tools": request.fields["tools"]}
        # The arguments of a tool that is not strict could be any JSON, even a string.
        held = [{**tool, "function": {**tool["function"], "strict": True}} for tool in tools]
        return request.changed(tools=held, chat_template_kwargs=variables)
