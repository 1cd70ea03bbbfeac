"""Holds a reply to a schema, a pattern or a tool call, with llguidance."""

import importlib
import os
import sys
import threading
from collections.abc import Collection
from typing import Any

from launcher.grammars.compiler import compile_answer

from .grammar import Grammar
from .parameters import ApiError, Parameters
from .prompts import Prompt

FOLDER_VARIABLE = "STOKER_LLGUIDANCE"


class ConstraintCompiler:
    def __init__(self, tokenizer: Any, vocabulary: int, eos: Collection[int]) -> None:
        self._tokenizer, self._vocabulary, self._eos = tokenizer, vocabulary, sorted(eos)
        self._library = _import_llguidance()
        self._lock = threading.Lock()
        self._tokens: Any = None
        self._special: dict[str, int] = {}

    def matcher(self, parameters: Parameters, prompt: Prompt) -> Any:
        """An LLMatcher, or None if the reply is free."""
        is_constrained = prompt.tools and (prompt.tools.is_forced or prompt.tools.strict)
        if not is_constrained and not parameters.response_format and not parameters.structured_outputs:
            return None
        self._index_tokens()
        try:
            matcher = self._library.LLMatcher(self._tokens, self._lark(parameters, prompt), log_level=0)
            problem = matcher.get_error()
        except Exception as error:  # The schemas and grammars are the client's, and may be anything.
            problem = str(error)
        if problem:
            raise ApiError(f"The schema or grammar cannot be enforced: {problem[:500]}")
        return matcher

    def _lark(self, parameters: Parameters, prompt: Prompt) -> str:
        grammar, tools = Grammar(self._special), prompt.tools
        answers = [] if tools and tools.is_forced else self._answers(grammar, parameters)
        if tools:
            is_optional = not tools.is_forced and not answers
            answers.append(grammar.calls(tools, is_optional))
        start = grammar.either(answers)
        if prompt.reasoning:
            start = grammar.after_reasoning(prompt.reasoning, prompt.is_thinking, start)
        return grammar.lark(start)

    def _answers(self, grammar: Grammar, parameters: Parameters) -> list[str]:
        asked = {
            "response_format": parameters.response_format,
            "structured_outputs": parameters.structured_outputs,
        }
        if answer := compile_answer(asked):
            return [grammar.compiled(answer)]
        if parameters.response_format:
            raise ValueError(f"response_format has the type {parameters.response_format['type']}")
        if text := parameters.structured_outputs.get("grammar"):
            return [grammar.nested(importlib.import_module("llguidance.gbnf_to_lark").any_to_lark(text))]
        return []

    def _index_tokens(self) -> None:
        """Index the vocabulary for llguidance on first use: that takes a second and tens of megabytes."""
        if not self._tokenizer.is_fast:
            raise ApiError("Output cannot be constrained: this model's tokenizer is Python code.")
        with self._lock:
            if self._tokens is None:
                size = max(self._vocabulary, len(self._tokenizer))
                described = self._tokenizer.backend_tokenizer.to_str()
                try:
                    tokens = self._library.LLTokenizer(described, n_vocab=size, eos_token=self._eos or None)
                except ValueError as error:  # Such as T5's, whose tokens cannot spell every byte.
                    why = f"llguidance cannot use this model's tokenizer ({str(error)[:100]})"
                    raise ApiError(
                        f"Output cannot be constrained: {why}.", code="unsupported_parameter"
                    ) from error
                added = self._tokenizer.get_added_vocab().items()
                self._special = {text: token for text, token in added if tokens.is_special_token(token)}
                self._tokens = tokens


def _import_llguidance() -> Any:
    """Import the launcher's own copy. It runs on any Python, so no engine's environment needs one."""
    sys.path.insert(0, os.environ[FOLDER_VARIABLE])
    try:
        return importlib.import_module("llguidance")
    finally:
        del sys.path[0]
