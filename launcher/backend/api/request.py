"""The one request that every dialect becomes."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
CHARACTERS_PER_TOKEN = 4  # in prose; for estimates
# The fields that make the model continue the last message, instead of answering it.
PREFILL = {"continue_final_message": True, "add_generation_prompt": False}
# The fields that constrain an answer, in all their spellings.
CONSTRAINTS = frozenset(
    """response_format structured_outputs json_schema grammar guided_json guided_choice guided_regex
    guided_grammar""".split()
)


@dataclass(eq=False)
class RequestProgress:
    """How far one request to the engine has come. The load metrics are computed from this."""

    sequences: int = 1
    characters: int = 0  # of its prompt
    most_written: float = math.inf
    written: int | None = None  # None: the reply is not streamed, so this is estimated from the time
    prompt_tokens: int | None = None  # None: estimated from the characters
    arrived: float = field(default_factory=time.monotonic)
    started: float | None = None


@dataclass(frozen=True)
class Request:
    """A chat or a completion."""

    fields: Mapping[str, Any]  # OpenAI's, validated, each in one spelling; unknown ones are kept
    id: str = ""
    media_parts: int = 0  # images and other media in the prompt
    needs_stop_text: bool = False  # the reply must say which stop string ended it
    is_resumed: bool = False  # its last message is what the model has written of this reply
    expects_call: bool = False  # the client demands a call, although this pass leaves the model free
    progress: RequestProgress = field(default_factory=RequestProgress)  # a stage may set its `prompt_tokens`
    key_name: str = ""  # of the client's API key, for a backend's stages

    @property
    def is_chat(self) -> bool:
        return "messages" in self.fields

    @property
    def route(self) -> str:
        return CHAT if self.is_chat else COMPLETIONS

    @property
    def streams(self) -> bool:
        return bool(self.fields.get("stream"))

    @property
    def wants_usage(self) -> bool:
        return bool(self.fields.get("stream_options", {}).get("include_usage"))

    @property
    def wants_logprobs(self) -> bool:
        """In a completion, `logprobs: 0` asks for them without alternatives."""
        return self.fields.get("logprobs", False) is not False

    @property
    def prompts(self) -> list[Any]:
        """The prompts of a completion. Each is text or token ids."""
        given = self.fields["prompt"]
        return [given] if isinstance(given, str) or isinstance(given[0], int) else given

    @property
    def choices(self) -> int:
        """The number of replies that it asks for."""
        prompts = 1 if self.is_chat else len(self.prompts)
        return prompts * int(self.fields.get("n", 1))

    @property
    def characters(self) -> int:
        """The length of the prompt's text, without images. Token ids count as text of the usual length."""
        if not self.is_chat:
            return sum(
                len(prompt) * (1 if isinstance(prompt, str) else CHARACTERS_PER_TOKEN)
                for prompt in self.prompts
            )
        length = len(str(self.fields.get("tools", "")))
        for message in self.fields["messages"]:
            content = message.get("content") or ""
            if isinstance(content, str):
                length += len(content)
            else:
                length += sum(len(part.get("text") or "") for part in content)
        return length

    @property
    def offers_tools(self) -> bool:
        return bool(self.fields.get("tools")) and self.fields.get("tool_choice") != "none"

    @property
    def forces_tool(self) -> bool:
        return self.fields.get("tool_choice", "auto") not in ("auto", "none")

    @property
    def named_tool(self) -> str | None:
        choice = self.fields.get("tool_choice")
        return choice["function"]["name"] if isinstance(choice, dict) else None

    @property
    def has_constraint(self) -> bool:
        """Whether the answer must keep a schema, a choice, a regex or a grammar."""
        return "response_format" in self.fields or "structured_outputs" in self.fields

    @property
    def is_constrained(self) -> bool:
        return self.forces_tool or self.has_constraint

    @property
    def strict_functions(self) -> list[Json]:
        """Those that the model may call, and whose calls must keep their schemas."""
        if not self.offers_tools:
            return []
        tools = self.only_named_tool.get("tools", self.fields["tools"])
        return [tool["function"] for tool in tools if tool["function"].get("strict")]

    @property
    def only_named_tool(self) -> Json:
        """The fields that offer the named tool alone; none if no tool is named."""
        if not self.named_tool:
            return {}
        tools = [tool for tool in self.fields["tools"] if tool["function"]["name"] == self.named_tool]
        return {"tools": tools, "parallel_tool_calls": False}

    def changed(self, **fields: Any) -> "Request":
        return replace(self, fields={**self.fields, **fields})

    def without_stream(self) -> "Request":
        fields = {name: value for name, value in self.fields.items() if not name.startswith("stream")}
        return replace(self, fields=fields)

    def without_constraint(self) -> "Request":
        return replace(
            self, fields={name: self.fields[name] for name in self.fields if name not in CONSTRAINTS}
        )

    def continuing(self, text: str, reasoning: str = "") -> "Request":
        """The request for the rest of a chat's reply that begins with this text and reasoning."""
        begun = {"role": "assistant", "content": text}
        if reasoning:
            begun["reasoning_content"] = reasoning
        return replace(self.changed(messages=[*self.fields["messages"], begun], **PREFILL), is_resumed=True)
