"""Validates a reply with the jsonschema library, in a time that a client's schema cannot make endless.

The keywords that would run Python's backtracking regexes are replaced, and references are remembered.
"""

import json
from collections.abc import Iterator
from typing import Any, NoReturn

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match

from launcher.grammars.automata import Automata
from launcher.grammars.cases import exact
from launcher.grammars.formats import FORMATS
from launcher.grammars.limits import Budget, Unenforceable
from launcher.grammars.patterns import parse_pattern
from launcher.grammars.schemas import Keywords, is_number, target_of

Errors = Iterator[ValidationError]


def fault(schema: Keywords, text: str) -> str | None:
    """Why a text breaks a schema that `read_schema` gave, or None."""
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
        error = best_match(_Keywords(schema, text).validator().iter_errors(value))
    except (Unenforceable, RecursionError):
        return "it is too complex to be checked"
    except ValueError as not_json:
        return f"it is not JSON ({not_json})"
    if error is None:
        return None
    reason = f"{error.validator or 'false'} fails at {error.json_path[:200]}: {error.message[:300]}"
    return reason.encode(errors="replace").decode()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it has {name}")


class _Keywords:
    """Each method takes the validator, the keyword's value, the value to check, and the schema."""

    def __init__(self, root: Keywords, text: str) -> None:
        self._root = root
        self._automata = Automata(Budget.for_matching(text))
        self._referred: dict[tuple[str, int], ValidationError | None] = {}

    def validator(self) -> Any:
        keywords = {
            "$ref": self._reference,
            "pattern": self._pattern,
            "format": self._format,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "multipleOf": self._multiple_of,
        }
        return validators.extend(Draft202012Validator, keywords)(self._root)  # type: ignore[no-untyped-call]

    def _reference(self, validator: Any, reference: str, value: Any, schema: Keywords) -> Errors:
        key = (reference, id(value))
        if key not in self._referred:
            self._referred[key] = next(validator.descend(value, target_of(schema, self._root)), None)
        if error := self._referred[key]:
            yield ValidationError(error.message, validator=error.validator, path=error.path)

    def _pattern(self, validator: Any, pattern: str, value: Any, schema: Keywords) -> Errors:
        if isinstance(value, str) and not self._is_found(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern}")

    def _format(self, validator: Any, name: str, value: Any, schema: Keywords) -> Errors:
        if isinstance(value, str) and not self._automata.matches(parse_pattern(FORMATS[name], True), value):
            yield ValidationError(f"{value!r} is not a {name}")

    def _pattern_properties(self, validator: Any, patterns: Keywords, value: Any, schema: Keywords) -> Errors:
        for key in value if isinstance(value, dict) else ():
            for pattern, inner in patterns.items():
                if self._is_found(pattern, key):
                    yield from validator.descend(value[key], inner, path=key)

    def _additional_properties(self, validator: Any, inner: Any, value: Any, schema: Keywords) -> Errors:
        patterns = schema.get("patternProperties", ())
        for key in value if isinstance(value, dict) else ():
            if key in schema.get("properties", ()) or any(self._is_found(each, key) for each in patterns):
                continue
            if inner is False:
                yield ValidationError(f"the key {key!r} is not allowed")
            else:
                yield from validator.descend(value[key], inner, path=key)

    def _multiple_of(self, validator: Any, step: float, value: Any, schema: Keywords) -> Errors:
        """In decimal: as binary fractions, 0.07 is no multiple of 0.01."""
        if is_number(value) and exact(value) % exact(step):
            yield ValidationError(f"{value} is not a multiple of {step}")

    def _is_found(self, pattern: str, text: str) -> bool:
        return self._automata.matches(parse_pattern(pattern), text)
