"""Refuses a constraint that cannot be held, and judges a finished reply by it. All of this blocks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from launcher.backend.api import HttpError, Json, Request
from launcher.grammars.automata import Automata
from launcher.grammars.compiler import (
    answer_schema,
    answer_text,
    arguments_schema,
    compile_schema,
    compile_text,
)
from launcher.grammars.expressions import Expression
from launcher.grammars.limits import Budget, Unenforceable
from launcher.grammars.plain_schemas import STEPS_FOR_ALL_TOOLS
from launcher.grammars.schemas import Keywords


@dataclass(frozen=True)
class Constraints:
    """What a request's reply must keep."""

    schema: Keywords | None
    text: Expression | None  # of a choice or a regex
    tools: Mapping[str, Keywords]  # the schemas of the strict ones

    def fault_in_answer(self, answer: str) -> str | None:
        from launcher.gateway.checks.validator import fault

        if self.schema:
            return fault(self.schema, answer)
        if self.text is None:
            return None
        automata = Automata(Budget.for_matching(answer))
        try:  # White space at the start is dropped after a thought, and by some tokenizers.
            if any(automata.matches(self.text, space + answer) for space in ("", " ", "\n", "\t")):
                return None
        except (Unenforceable, RecursionError):
            return "it is too complex to be checked"
        return "it is not one of the choices, or does not match the regex"

    def fault_in_call(self, call: Json) -> str | None:
        from launcher.gateway.checks.validator import fault

        schema = self.tools.get(call["function"].get("name"))
        return fault(schema, call["function"]["arguments"] or "{}") if schema else None


def read_constraints(request: Request) -> Constraints:
    """The same request is accepted or refused here for every engine."""
    given = answer_schema(request.fields)
    with _refusing("The schema", "response_format"):
        schema = compile_schema(given).schema if given else None
    with _refusing("The choice or regex", "structured_outputs"):
        text = answer_text(request.fields)
        if text:
            compile_text(text)
    budget = Budget(STEPS_FOR_ALL_TOOLS)
    tools = {}
    for function in request.strict_functions:
        with _refusing(f"The schema of the strict tool {function['name'][:80]}", "tools"):
            tools[function["name"]] = compile_schema(arguments_schema(function), budget).schema
    return Constraints(schema, text, tools)


@contextmanager
def _refusing(subject: str, param: str) -> Iterator[None]:
    try:
        yield
    except (Unenforceable, RecursionError) as error:
        reason = error if isinstance(error, Unenforceable) else "it is nested too deeply"
        message = f"{subject} cannot be enforced: {reason}. Change that, or check it in the client."
        raise HttpError(400, message.encode(errors="replace").decode(), "invalid_schema", param) from None
