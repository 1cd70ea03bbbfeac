"""From a request's messages or prompt to tokens, with a transformers tokenizer or processor."""

import json
import re
import threading
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.chat_formats.byte_level import BYTE_OF_LETTER
from launcher.chat_formats.reasoning_parser import Markers, markers_of
from launcher.chat_formats.tool_formats import ToolFormat, tool_format_of
from launcher.grammars.compiler import arguments_schema
from launcher.grammars.plain_schemas import plain_arguments

from .detokenizer import INCOMPLETE
from .images import ProcessedImage, load_image, separate
from .parameters import ApiError, Body, require_known

TEMPLATE_ARGUMENTS = frozenset(
    "tokenize chat_template conversation tools add_generation_prompt continue_final_message self".split()
)
PIECE_CHARACTERS = 2**16
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")  # SentencePiece's


@dataclass(frozen=True)
class Tools:
    tool_format: ToolFormat
    schemas: dict[str, Any]  # the plain ones of the tools that may be called
    parallel: bool
    is_forced: bool
    strict: dict[str, Any]  # the whole schemas of those with `strict`

    @classmethod
    def of(cls, tool_format: ToolFormat, functions: list[Any], parallel: bool, is_forced: bool) -> "Tools":
        plain = zip(functions, plain_arguments(functions), strict=True)
        schemas = {function["name"]: each.schema for function, each in plain}
        strict = {each["name"]: arguments_schema(each) for each in functions if each.get("strict")}
        return cls(tool_format, schemas, parallel, is_forced, strict)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    echo: str | None = None
    tools: Tools | None = None
    image_inputs: dict[str, Any] = field(default_factory=dict)  # all that the processor made, but the tokens
    images: tuple[ProcessedImage, ...] = ()  # the same, image by image
    reasoning: Markers | None = None  # if the reply may think
    is_thinking: bool = False  # the prompt has opened the reasoning


class PromptBuilder:
    def __init__(
        self,
        tokenizer: Any,
        vocabulary: int,
        processor: Any = None,
        may_fetch: bool = False,
        has_encoder: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.has_encoder = has_encoder  # the prompt goes to an encoder, and the decoder starts anew
        self._processor = processor
        self._may_fetch = may_fetch
        self._templated = processor if getattr(processor, "chat_template", None) else tokenizer
        self._tool_format = tool_format_of(str(self._templated.chat_template))
        self._markers = markers_of(str(self._templated.chat_template))
        self._large_input = threading.Lock()  # Each may take hundreds of megabytes for a moment.

    def decode(self, tokens: list[int], keep_special: bool = False) -> str:
        options = {"skip_special_tokens": not keep_special, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(tokens, **options))

    def token_bytes(self, token: int) -> bytes:
        """What one token adds to a text, even if that is a first space or only part of a character."""
        text = self.decode([token], keep_special=True)
        piece = self.tokenizer.convert_ids_to_tokens(token)
        if not isinstance(piece, str):
            return piece or b""
        if INCOMPLETE in text and BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(piece[3:5])
        if INCOMPLETE in text and set(piece) <= BYTE_OF_LETTER.keys():
            return bytes(BYTE_OF_LETTER[letter] for letter in piece)
        if piece.startswith("▁") and len(text) < len(piece):
            return b" " + text.encode()
        return text.encode()

    def completion(self, body: Body, most_tokens: int) -> list[Prompt]:
        given, echo = body.take("prompt"), body.take("echo")
        adds_special = body.take("add_special_tokens", True)
        markers = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
        start = [token for token in markers if token is not None][:1]
        prompts = []
        for prompt in [given] if isinstance(given, str) or isinstance(given[0], int) else given:
            if isinstance(prompt, str):
                tokens = self.encode(prompt, adds_special, most_tokens) or start
            else:
                require_known(prompt, self.vocabulary, "prompt")
                tokens, prompt = prompt, self.decode(prompt) if echo else ""
            prompts.append(Prompt(tokens, prompt if echo else None))
        return prompts

    def chat(self, body: Body, most_tokens: int) -> Prompt:
        urls: list[str] = []
        messages = [self._message(message, urls) for message in body.take("messages")]
        offered, tools = self._tools(body)
        variables = body.take("chat_template_kwargs", {})
        if reserved := TEMPLATE_ARGUMENTS & variables.keys():
            raise ApiError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        continues = body.take("continue_final_message", False)
        ending = {
            "continue_final_message": continues,
            "add_generation_prompt": body.take("add_generation_prompt", not continues),
        }
        try:
            text = self._templated.apply_chat_template(
                messages, tools=offered, tokenize=False, **ending, **variables
            )
        except Exception as error:  # A template is a program, and raises what it likes.
            raise ApiError(f"The model's chat template refused the messages: {error}", "messages") from error
        prompt = Prompt(self.encode(text, self._lacks_special_tokens(text), most_tokens), tools=tools)
        if self._markers and not self._markers.is_closed(text) and not continues:
            prompt = replace(prompt, reasoning=self._markers, is_thinking=self._markers.is_open(text))
        return self._with_images(prompt, text, urls, most_tokens) if urls else prompt

    def encode(self, text: str, add_special_tokens: bool, most_tokens: int) -> list[int]:
        if len(text) <= PIECE_CHARACTERS:
            return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens))
        with self._large_input:
            counted = 0
            for start in range(0, len(text), PIECE_CHARACTERS):
                counted += len(self.tokenizer.encode(text[start : start + PIECE_CHARACTERS]))
                if counted > 2 * most_tokens:  # Pieces count a little differently from the whole.
                    raise too_long(f"over {counted}", most_tokens, self.has_encoder)
            return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def _lacks_special_tokens(self, chat: str) -> bool:
        """Whether the tokenizer must add special tokens: only for an encoder, if the template wrote none."""
        first, last = self.tokenizer.bos_token, self.tokenizer.eos_token
        return self.has_encoder and not ((first and chat.startswith(first)) or (last and chat.endswith(last)))

    def _with_images(self, prompt: Prompt, text: str, urls: list[str], most_tokens: int) -> Prompt:
        def process(text: str, images: list[Any]) -> dict[str, Any]:
            options = {"add_special_tokens": False, "return_tensors": "pt"}
            try:
                return dict(self._processor(text=[text], images=[images], **options))
            except Exception as error:
                raise ApiError(f"The model could not take the images: {error}", "messages") from error

        with self._large_input:
            images, each_alone, counted = [], [], 0
            for url in urls:
                images.append(load_image(url, self._may_fetch))
                if len(urls) > 1:  # One at a time first: a small file can become a thousand tokens.
                    alone = [{"role": "user", "content": [{"type": "image"}]}]
                    shown = self._templated.apply_chat_template(alone, tokenize=False)
                    each_alone.append(ProcessedImage.of(process(shown, images[-1:])).without_values())
                    counted += len(each_alone[-1].tokens) - len(self.tokenizer.encode(shown))
                    if counted > most_tokens:
                        raise too_long(f"over {counted}", most_tokens)
            inputs = process(text, images)
            separated = tuple(separate(inputs, each_alone))
        tokens = inputs.pop("input_ids")[0].tolist()
        return replace(prompt, tokens=tokens, image_inputs=inputs, images=separated)

    def _message(self, message: dict[str, Any], urls: list[str]) -> dict[str, Any]:
        content = message.get("content") or ""
        given = content if isinstance(content, list) else [{"type": "text", "text": content}]
        parts = [self._part(part, urls) for part in given]
        takes_parts = self._templated is self._processor or urls
        shaped = {**message, "content": parts if takes_parts else "\n".join(part["text"] for part in parts)}
        if calls := shaped.pop("tool_calls", None):
            shaped["tool_calls"] = list(map(_with_parsed_arguments, calls))
        return shaped

    def _part(self, part: Any, urls: list[str]) -> dict[str, Any]:
        match part:
            case {"type": "text", "text": str(text)}:
                return {"type": "text", "text": text}
            case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
                if self._processor is None:
                    raise ApiError("This model takes no images on this engine.", "messages")
                urls.append(url)
                return {"type": "image"}
        raise ApiError("content must be text, or a list of text and image_url parts.", "messages")

    def _tools(self, body: Body) -> tuple[list[Any] | None, Tools | None]:
        offered, choice = body.take("tools"), body.take("tool_choice", "auto")
        parallel = body.take("parallel_tool_calls", True)
        if choice == "none" or not offered:
            return None, None
        if self._tool_format is None:
            raise ApiError("This model's chat template has no tool calls that this engine can read.", "tools")
        functions = [tool["function"] for tool in offered]
        if isinstance(choice, dict):
            functions = [each for each in functions if each["name"] == choice["function"]["name"]]
        several = parallel and not isinstance(choice, dict)
        return offered, Tools.of(self._tool_format, functions, several, choice != "auto")


def too_long(tokens: int | str, context: int, has_encoder: bool = False) -> ApiError:
    shared = "" if has_encoder else " with the reply"
    message = f"The prompt has {tokens} tokens, and the context holds {context}{shared}."
    return ApiError(message, code="context_length_exceeded")


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI sends arguments as JSON text, and templates want the object."""
    given = call["function"].get("arguments") or "{}"
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise ApiError("The arguments of each tool call must be JSON.", "messages") from error
    return {**call, "function": {**call["function"], "arguments": arguments}}
