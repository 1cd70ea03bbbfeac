"""Makes a whole chat completion of a stream's chunks."""

from collections.abc import Sequence

from launcher.gateway.chat_choice import REASONING_FIELDS
from launcher.gateway.errors import cut_short
from launcher.gateway.request import Json


def collect(chunks: Sequence[Json]) -> Json:
    """The chunks are normalised, and of one reply."""
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    if not choices:
        raise cut_short()
    deltas = [choice["delta"] for choice in choices]
    message: Json = {"role": "assistant", "content": _joined(deltas, "content")}
    if thought := _joined(deltas, "reasoning_content"):
        message |= dict.fromkeys(REASONING_FIELDS, thought)
    if calls := _calls(deltas):
        message |= {"content": message["content"] or None, "tool_calls": calls}
    entries = [entry for choice in choices for entry in (choice.get("logprobs") or {}).get("content") or ()]
    last = next((choice for choice in choices if choice.get("finish_reason")), choices[-1])
    whole = {key: value for key, value in last.items() if key != "delta"}
    whole |= {"message": message, "logprobs": {"content": entries} if entries else None}
    return {**chunks[0], "object": "chat.completion", "choices": [whole], "usage": chunks[-1].get("usage")}


def _joined(parts: Sequence[Json], key: str) -> str:
    return "".join(part.get(key) or "" for part in parts)


def _calls(deltas: Sequence[Json]) -> list[Json]:
    pieces: dict[int, list[Json]] = {}
    for delta in deltas:
        for position, piece in enumerate(delta.get("tool_calls") or ()):
            pieces.setdefault(piece.get("index", position), []).append(piece)
    calls = []
    for of_one_call in pieces.values():
        functions = [piece.get("function") or {} for piece in of_one_call]
        function = {"name": functions[0].get("name"), "arguments": _joined(functions, "arguments")}
        calls.append({"id": of_one_call[0]["id"], "type": "function", "function": function})
    return calls
