"""Asks an engine twice for what it cannot enforce at once.

Under a schema, most engines cannot call a tool. Told that a call is required, llama.cpp lets prose go on
without end before it. So a first pass leaves the model free to call. If it does not, the second gives the
constrained answer, or the call that the client demands.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

from launcher.backend import Api
from launcher.gateway.chat_choice import REASONING_FIELDS
from launcher.gateway.errors import HttpError, parse_reply
from launcher.gateway.request import PREFILL, Json, Request
from launcher.gateway.streams import event, payloads
from launcher.gateway.tokens import Tokenizer
from launcher.workers.openai_api.tools import dialect_of

LONGEST_PREAMBLE = 64  # chunks of a stream's text that may still lead to a call
CONSTRAINTS = ("response_format", "structured_outputs", "json_schema", "grammar")


def needs_two_passes(request: Request, api: Api) -> bool:
    if not request.offers_tools or not request.is_constrained or "continue_final_message" in request.fields:
        return False
    return not (api.forces_calls if request.forces_tool else api.joins_tools_and_schema)


async def call_opener(request: Request, tokenizer: Tokenizer) -> str | None:
    """The text with which this model begins a call, as a rendered conversation shows it."""
    tool = request.fields["tools"][0]
    call = {
        "id": "call00001",
        "type": "function",
        "function": {"name": tool["function"]["name"], "arguments": "{}"},
    }
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Done."},
    ]
    with suppress(HttpError):
        if dialect := dialect_of(await tokenizer.render(Request({"messages": messages, "tools": [tool]}))):
            return dialect.openers[0]
    return None


@dataclass(frozen=True)
class TwoPasses:
    request: Request
    opener: str | None  # of the call that is demanded, if the engine can be handed one

    async def whole(self, ask: Callable[[Request], Awaitable[Json]]) -> Json:
        first = await ask(self._first())
        (choice,) = first["choices"]
        message = choice["message"]
        if message.get("tool_calls") or (choice["finish_reason"] == "length" and not message["content"]):
            return first
        return await ask(self._second(message.get("reasoning_content") or ""))

    async def stream(
        self, run: Callable[[Request], AsyncGenerator[bytes, None]]
    ) -> AsyncGenerator[bytes, None]:
        thought, has_called = "", False
        head: Json = {}
        held: list[Json] = []  # from the first text on, until a call shows that this pass will do
        async with aclosing(_chunks(run(self._first()))) as chunks:
            async for chunk, choice in chunks:
                head = head or {key: chunk[key] for key in chunk.keys() & {"id", "created"}}
                delta = choice["delta"]
                thought += delta.get("reasoning_content") or ""
                has_called |= bool(delta.get("tool_calls"))
                is_answering = bool(held or delta.get("content")) or choice["finish_reason"] == "stop"
                held.append(chunk)
                if has_called or not is_answering:
                    yield b"".join(map(event, held))
                    held = []
                elif len(held) > LONGEST_PREAMBLE:
                    break
        if not held:
            return
        async with aclosing(_chunks(run(self._second(thought)))) as chunks:
            async for chunk, choice in chunks:
                for name in ("role", *REASONING_FIELDS):  # The client has had these.
                    choice["delta"].pop(name, None)
                yield event(chunk | head)

    def _first(self) -> Request:
        fields = self.request.fields
        free = {
            name: value for name, value in fields.items() if name not in CONSTRAINTS and "guided_" not in name
        }
        return replace(self.request, fields={**free, **self.request.only_named_tool, "tool_choice": "auto"})

    def _second(self, thought: str) -> Request:
        if self.opener is None:
            return self.request
        begun = {
            "role": "assistant",
            "content": self.opener,
            **({"reasoning_content": thought} if thought else {}),
        }
        messages = [*self.request.fields["messages"], begun]
        return self._first().changed(messages=messages, tool_choice="required", **PREFILL)


async def _chunks(source: AsyncGenerator[bytes, None]) -> AsyncGenerator[tuple[Json, Json], None]:
    """Each with its choice, which is empty for the chunk of the usage."""
    async with aclosing(source):
        async for events in source:
            for chunk in map(parse_reply, payloads(events)):
                (choice,) = chunk.get("choices") or [{}]
                yield chunk, {"delta": {}, "finish_reason": None, **choice}
