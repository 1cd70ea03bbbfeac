"""Makes lmdeploy lay out and constrain a chat as the other engines do.

The backend sends what that takes as one variable of the template, since a request can have no more fields.
"""

import importlib
from dataclasses import dataclass
from functools import cache
from typing import Any

from launcher.grammars.plain_schemas import plain_arguments

Json = dict[str, Any]

VARIABLE = "stoker"
AFTER_A_THOUGHT = {"type": "regex", "pattern": r"\n{0,2}"}
# lmdeploy finds Llama 3's calls by a special token, which it has removed from the text by then.
LLAMA_TAG = "<|python_tag|>"
LLAMA_CALL = '{"name": "'


@dataclass(frozen=True)
class Chat:
    tools: list[Json] | None  # as the client wrote them
    parallel_tool_calls: bool
    stop_token_ids: list[int]
    continue_final_message: bool
    add_generation_prompt: bool
    is_thinking: bool  # the prompt has opened a thought
    may_think: bool
    answer: Json | None  # the format that the answer must have, as a structural tag


class ChatText(str):
    """A prompt that the template has laid out, and so has all its special tokens."""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (self[:],)  # The engine's other processes cannot import this class.


def mend_template() -> None:
    """Patch lmdeploy to give the template whole tools, and to continue a last message only on request."""
    template = importlib.import_module("lmdeploy.model").HFChatTemplate
    render_as_published = template.messages2prompt

    def messages2prompt(self: Any, messages: Any, **variables: Any) -> Any:
        if VARIABLE not in variables:
            return render_as_published(self, messages, **variables)
        chat = Chat(**variables.pop(VARIABLE))
        given = {name: value for name, value in variables.items() if value is not None}
        given["tools"] = chat.tools
        given["continue_final_message"] = chat.continue_final_message
        given["add_generation_prompt"] = chat.add_generation_prompt
        return ChatText(self.tokenizer.apply_chat_template(messages, tokenize=False, **given))

    template.messages2prompt = messages2prompt


def mend_parser() -> None:
    """Patch the reply parser to know if reasoning is open, allow it before a grammar, and obey `strict`."""
    parser = importlib.import_module("lmdeploy.serve.parsers.response_parser").BaseResponseParser
    begin_as_published = parser.__init__
    read_as_published = parser.stream_chunk
    read_text_as_published = parser._consume_plain

    def begin(self: Any, request: Any) -> None:
        chat = Chat(**request.chat_template_kwargs[VARIABLE])
        choice = request.tool_choice
        if self.tokenizer is not None and not hasattr(self.tokenizer.get_vocab, "cache_info"):
            self.tokenizer.get_vocab = cache(self.tokenizer.get_vocab)  # It is asked for in every request.
        # With "required" it would write a grammar of its own.
        unforced = "none" if choice == "none" else "auto"
        begin_as_published(self, request.model_copy(update={"tool_choice": unforced}))
        answer = _calls(self.tool_parser, chat, choice) or chat.answer
        if self.reasoning_parser:
            _begin_reasoning(self, chat)
            answer = answer and _after_thought(answer, self.reasoning_parser, chat)
        if answer:
            response_format = {"type": "structural_tag", "format": answer}
            self.request = self.request.model_copy(update={"response_format": response_format})
        if chat.answer:  # The answer may quote a call's marker.
            self._tool_open_tag = None
        self.first_text = "" if chat.tools and self._tool_open_tag == LLAMA_TAG else None

    def stream_chunk(self: Any, text: str, token_ids: list[int], **options: Any) -> Any:
        if self.first_text is not None:  # It is held until it shows whether it is a call.
            text = self.first_text + text
            if LLAMA_CALL.startswith(text) and not options.get("final"):
                self.first_text = text
                return []
            self.first_text = None
            text = LLAMA_TAG + text if text.startswith(LLAMA_CALL) else text
        return read_as_published(self, text, token_ids, **options)

    def consume_plain(self: Any) -> Any:
        """Only a marker that comes first opens a thought. A later one is text, as in a JSON string."""
        opener = self._reasoning_open_tag or ""
        if not opener.startswith(self._pending.lstrip()[: len(opener)]):
            self._reasoning_open_tag = None
        return read_text_as_published(self)

    parser._consume_plain = consume_plain
    parser.__init__ = begin
    parser.stream_chunk = stream_chunk


def _begin_reasoning(parser: Any, chat: Chat) -> None:
    parser.enable_thinking = None if chat.may_think else False
    parser.reasoning_enabled = parser._counting_reasoning_tokens = chat.is_thinking
    parser._mode = parser.MODE_REASONING if chat.is_thinking else parser.MODE_PLAIN


def _after_thought(answer: Json, markers: Any, chat: Chat) -> Json:
    if not chat.may_think:
        return answer
    opener = "" if chat.is_thinking else markers.get_reasoning_open_tag()
    text = _tag(opener, {"type": "any_text"}, markers.get_reasoning_close_tag())
    thought = _sequence(text, AFTER_A_THOUGHT)
    return _sequence(thought if chat.is_thinking else {"type": "optional", "content": thought}, answer)


def _calls(tool_parser: Any, chat: Chat, choice: str) -> Json | None:
    """The format of a reply that must be a call, or whose calls must fit their schemas; or else None."""
    functions = [tool["function"] for tool in chat.tools or ()]
    is_strict = any(function.get("strict") for function in functions)
    if choice == "none" or (choice == "auto" and (chat.answer or not is_strict)):
        return None
    functions = [
        {"name": function["name"], "parameters": plain.schema, "strict": True}
        for function, plain in zip(functions, plain_arguments(functions), strict=True)
    ]
    if tool_parser.get_tool_open_tag() == LLAMA_TAG:
        return _llama_calls(functions, choice)
    if tool_parser.structural_tag_model is None:
        if choice == "auto":  # The gateway checks the call.
            return None
        raise ValueError("lmdeploy cannot force a call of this model.")
    tools = [{"type": "function", "function": function} for function in functions]
    xgrammar = importlib.import_module("xgrammar")
    tag = xgrammar.get_model_structural_tag(
        tool_parser.structural_tag_model,
        tools,
        choice,
        reasoning=False,
        parallel_tool_calls=chat.parallel_tool_calls,
    )
    return dict(tag.model_dump(mode="json")["format"])


def _llama_calls(functions: list[Json], choice: str) -> Json:
    calls = []
    for function in functions:
        arguments = {"type": "json_schema", "json_schema": function["parameters"]}
        calls.append(_tag(f'{LLAMA_CALL}{function["name"]}", "parameters": ', arguments, "}"))
    return {
        "type": "triggered_tags",
        "triggers": [LLAMA_CALL],
        "tags": calls,
        "at_least_one": choice == "required",
        "stop_after_first": True,
    }


def _tag(begin: str, content: Json, end: str) -> Json:
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def _sequence(*elements: Json) -> Json:
    return {"type": "sequence", "elements": list(elements)}
