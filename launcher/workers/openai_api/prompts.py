"""From a request's messages or prompt to tokens, with a transformers tokenizer or processor."""

import json
from dataclasses import dataclass, field
from typing import Any

from .images import load_image
from .parameters import ApiError, Body
from .tools import CallReader, Dialect, dialect_of

ROLES = ("system", "developer", "user", "assistant", "tool")
TEMPLATE_ARGUMENTS = {"tokenize", "chat_template", "conversation", "tools", "add_generation_prompt", "self"}


@dataclass(frozen=True)
class Tools:
    dialect: Dialect
    schemas: dict[str, Any]
    written: str  # the start of a call that the client demands, which ends the prompt
    parallel: bool

    def reader(self) -> CallReader:
        return CallReader(self.dialect, self.schemas, self.written, self.parallel)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    echo: str = ""
    tools: Tools | None = None
    image_inputs: dict[str, Any] = field(default_factory=dict)


class PromptBuilder:
    def __init__(
        self, tokenizer: Any, vocabulary: int, processor: Any = None, may_fetch: bool = False
    ) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self._processor = processor
        self._may_fetch = may_fetch
        self._templated = processor if getattr(processor, "chat_template", None) else tokenizer
        self._dialect = dialect_of(str(self._templated.chat_template))

    def decode(self, tokens: list[int], keep_special: bool = False) -> str:
        options = {"skip_special_tokens": not keep_special, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(tokens, **options))

    def completion(self, body: Body) -> list[Prompt]:
        given = body.take("prompt", (str, list), "a string, a list of token ids, or a list of either")
        if given is None or given == []:
            raise ApiError("prompt is required.", "prompt")
        echo = body.flag("echo")
        prompts = []
        for prompt in given if isinstance(given, list) and not isinstance(given[0], int) else [given]:
            if isinstance(prompt, str):
                markers = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
                start = [token for token in markers if token is not None]
                tokens = self._encode(prompt, add_special_tokens=True) or start[:1]
            elif isinstance(prompt, list) and all(
                type(id) is int and 0 <= id < self.vocabulary for id in prompt
            ):
                tokens, prompt = prompt, self.decode(prompt)
            else:
                raise ApiError(f"prompt must be text, or token ids below {self.vocabulary}.", "prompt")
            prompts.append(Prompt(tokens, prompt if echo else ""))
        return prompts

    def chat(self, body: Body) -> list[Prompt]:
        given = body.take("messages", list, "a list of messages")
        if not given:
            raise ApiError("messages must hold at least one message.", "messages")
        images: list[Any] = []
        messages = [self._message(message, images) for message in given]
        offered, tools = self._tools(body)
        variables = body.take("chat_template_kwargs", dict, "an object", {})
        if reserved := TEMPLATE_ARGUMENTS & variables.keys():
            raise ApiError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        try:
            text = self._templated.apply_chat_template(
                messages, tools=offered, add_generation_prompt=True, tokenize=False, **variables
            )
            text += tools.written if tools else ""
            if not images:
                return [Prompt(self._encode(text, add_special_tokens=False), tools=tools)]
            inputs = dict(
                self._processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
            )
        except ApiError:
            raise
        except Exception as error:  # A template is a program, and raises what it likes.
            raise ApiError(f"The model's chat template refused the messages: {error}", "messages") from error
        return [Prompt(inputs.pop("input_ids")[0].tolist(), tools=tools, image_inputs=inputs)]

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ApiError("The text holds half of a surrogate pair, so it is not Unicode.") from error
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def _message(self, message: Any, images: list[Any]) -> dict[str, Any]:
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            raise ApiError(f"Each message needs a role, one of: {', '.join(ROLES)}.", "messages")
        content = message.get("content")
        if content is None and not message.get("tool_calls"):
            raise ApiError("Each message needs content.", "messages")
        as_text = [{"type": "text", "text": "" if content is None else content}]
        parts = [self._part(part, images) for part in (content if isinstance(content, list) else as_text)]
        shaped = {key: value for key, value in message.items() if value is not None}
        shaped["role"] = "system" if message["role"] == "developer" else message["role"]
        shaped["content"] = (
            parts if self._templated is self._processor or images else "\n".join(p["text"] for p in parts)
        )
        if calls := shaped.pop("tool_calls", None):
            shaped["tool_calls"] = _with_parsed_arguments(calls)
        return shaped

    def _part(self, part: Any, images: list[Any]) -> dict[str, Any]:
        match part:
            case {"type": "text", "text": str(text)}:
                return {"type": "text", "text": text}
            case {"type": "image_url", "image_url": {"url": url} | url}:
                if self._processor is None:
                    raise ApiError("This model takes no images on this engine.", "messages")
                images.append(load_image(url, self._may_fetch))
                return {"type": "image"}
        raise ApiError("content must be text, or a list of text and image_url parts.", "messages")

    def _tools(self, body: Body) -> tuple[list[Any] | None, Tools | None]:
        offered = body.take("tools", list, "a list of tools", [])
        choice = body.take("tool_choice", (str, dict), "a string or an object", "auto")
        parallel = body.flag("parallel_tool_calls", True)
        if choice == "none" or (choice == "auto" and not offered):
            return None, None
        if self._dialect is None:
            raise ApiError("This model's chat template has no tool calls that this engine can read.", "tools")
        try:
            schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in offered}
        except (KeyError, TypeError) as error:
            raise ApiError("Each tool needs a function with a name.", "tools") from error
        match choice:
            case "auto":
                written = ""
            case "required" if schemas:
                written = self._dialect.before_name
            case {"function": {"name": str(name)}} if name in schemas:
                written = self._dialect.before_name + name + self._dialect.after_name
            case _:
                raise ApiError(
                    "tool_choice must be none, auto, required, or name one of the tools.", "tool_choice"
                )
        return offered, Tools(self._dialect, schemas, written, parallel)


def _with_parsed_arguments(calls: Any) -> list[dict[str, Any]]:
    """OpenAI sends arguments as JSON text, and templates want the object."""
    try:
        functions = [(call, call["function"], call["function"].get("arguments") or "{}") for call in calls]
        return [
            {
                **call,
                "function": {**function, "arguments": json.loads(given) if isinstance(given, str) else given},
            }
            for call, function, given in functions
        ]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ApiError("Each tool call needs a function whose arguments are JSON.", "messages") from error
