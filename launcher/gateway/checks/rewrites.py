"""Rewrites of a conversation, each for one thing that some chat templates refuse or drop.

None drops any text. Each treats a message alike when more turns follow, so that the prefix cache holds.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise, takewhile

from launcher.backend.api import Json
from launcher.chat_formats.call_text import write_calls
from launcher.chat_formats.parts import text_part
from launcher.gateway.limits import LONGEST_NAME

Messages = list[Json]
Rewrite = Callable[[Messages], Messages]

SHORT_ID = re.compile("[A-Za-z0-9]{9}")
NO_RESULT = "No result was given."
AFTER_RESULTS = "I have the result."
OPENING = "Begin."
GO_ON = "Go on."
REASONING_KEYS = ("reasoning", "reasoning_content")


def join_leading_system(messages: Messages) -> Messages:
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    return [_joined(leading), *messages[len(leading) :]] if leading else messages


def later_system_as_user(messages: Messages) -> Messages:
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    return leading + system_as_user(messages[len(leading) :])


def system_as_user(messages: Messages) -> Messages:
    return [{**message, "role": "user"} if message["role"] == "system" else message for message in messages]


def calls_as_text(messages: Messages, jinja: str = "") -> Messages:
    """A model imitates its history, so the calls have the format that this template's models write."""
    rewritten = []
    for message in messages:
        if message.get("tool_calls"):
            functions = [call["function"] for call in message["tool_calls"]]
            written = {"role": message["role"], "content": write_calls(functions, jinja)}
            message = _joined([_without(message, "tool_calls"), written])
        rewritten.append(message)
    return rewritten


def results_as_user(messages: Messages) -> Messages:
    return [_result_as_user(message) if message["role"] == "tool" else message for message in messages]


def text_beside_calls_as_reasoning(messages: Messages) -> Messages:
    rewritten = []
    for message in messages:
        if message.get("tool_calls") and message["content"]:
            texts = [part.get("text") for part in as_parts(message["content"])]
            thought = "\n\n".join(filter(None, [message.get("reasoning_content"), *texts]))
            message = {**message, "content": "", **dict.fromkeys(REASONING_KEYS, thought)}
        rewritten.append(message)
    return rewritten


def with_empty_reasoning(messages: Messages) -> Messages:
    return [{"reasoning_content": "", **each} if each["role"] == "assistant" else each for each in messages]


def results_after_their_calls(messages: Messages) -> Messages:
    """Each call is followed by one result. A result that comes later, or has no call, becomes the user's."""
    rewritten = []
    for message, results, others in _exchanges(messages):
        rewritten += [message] if message else []
        for call, result in zip(message.get("tool_calls", ()), results, strict=True):
            rewritten.append(result or {"role": "tool", "tool_call_id": call["id"], "content": NO_RESULT})
        rewritten += map(_result_as_user, others)
    return rewritten


def one_call_in_a_turn(messages: Messages) -> Messages:
    rewritten = []
    for message, results, others in _exchanges(messages):
        if message and not results:
            rewritten.append(message)
        opening = message
        for call, result in zip(message.get("tool_calls", ()), results, strict=True):
            rewritten.append({**opening, "tool_calls": [call]})
            rewritten += [result] if result else []
            opening = {"role": "assistant", "content": ""}
        rewritten += others
    return rewritten


def named_results(messages: Messages) -> Messages:
    names = {}
    rewritten = []
    for message in messages:
        for call in message.get("tool_calls", ()):
            names[call["id"]] = call["function"]["name"][:LONGEST_NAME]
        if message["role"] == "tool":
            message = {"name": names.get(message["tool_call_id"], "tool"), **message}
        rewritten.append(message)
    return rewritten


def short_call_ids(messages: Messages) -> Messages:
    """Nine letters and digits, as Mistral's templates demand."""
    rewritten = []
    for message in messages:
        if message["role"] == "tool":
            message = {**message, "tool_call_id": _short_id(message["tool_call_id"])}
        elif message.get("tool_calls"):
            calls = [{**call, "id": _short_id(call["id"])} for call in message["tool_calls"]]
            message = {**message, "tool_calls": calls}
        rewritten.append(message)
    return rewritten


def without_empty_messages(messages: Messages) -> Messages:
    """The last message stays, since the model answers or continues it."""
    *earlier, last = messages
    kept = [each for each in earlier if each["content"] or each["role"] == "tool" or each.get("tool_calls")]
    return [*kept, last]


def join_users(messages: Messages) -> Messages:
    return _join_neighbours(messages, lambda message: message["role"] == "user")


def join_answers(messages: Messages) -> Messages:
    return _join_neighbours(messages, lambda each: each["role"] == "assistant" and not each.get("tool_calls"))


def user_between_assistants(messages: Messages) -> Messages:
    """For an answer next to a call. Joined to the call, its text might be dropped."""
    return _separate(messages, ("assistant", "assistant"), {"role": "user", "content": GO_ON})


def assistant_after_results(messages: Messages) -> Messages:
    """The user may speak after a tool only once the assistant has."""
    return _separate(messages, ("tool", "user"), {"role": "assistant", "content": AFTER_RESULTS})


def user_first(messages: Messages) -> Messages:
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(leading) :]
    if rest and rest[0]["role"] == "user":
        return messages
    return [*leading, {"role": "user", "content": OPENING}, *rest]


def as_transcript(messages: Messages) -> Messages:
    """The whole conversation as one message of the user's."""
    turns = []
    for message in calls_as_text(messages):
        turns += [{"role": "user", "content": f"{message['role'].title()}:"}, message]
    return [{"role": "user", "content": _joined(turns)["content"]}]


def _exchanges(messages: Messages) -> Iterator[tuple[Json, list[Json | None], Messages]]:
    """Each message that is no result; the result of each of its calls; the other results right after it."""
    runs: list[tuple[Json, Messages]] = [({}, [])]
    for message in messages:
        if message["role"] == "tool":
            runs[-1][1].append(message)
        else:
            runs.append((message, []))
    for message, following in runs:
        places: dict[str, list[int]] = {}  # Some clients give every call the same id.
        calls = message.get("tool_calls", ())
        for place in reversed(range(len(calls))):
            places.setdefault(calls[place]["id"], []).append(place)
        results: list[Json | None] = [None] * len(calls)
        others = []
        for result in following:
            if places.get(result["tool_call_id"]):
                results[places[result["tool_call_id"]].pop()] = result
            else:
                others.append(result)
        yield message, results, others


def _separate(messages: Messages, roles: tuple[str, str], filler: Json) -> Messages:
    rewritten = messages[:1]
    for before, message in pairwise(messages):
        if (before["role"], message["role"]) == roles:
            rewritten.append(filler)
        rewritten.append(message)
    return rewritten


def _join_neighbours(messages: Messages, is_joined: Callable[[Json], bool]) -> Messages:
    rewritten = []
    for joins, group in groupby(messages, is_joined):
        run = list(group)
        rewritten += [_joined(run)] if joins else run
    return rewritten


def _joined(messages: Messages) -> Json:
    if len(messages) == 1:
        return messages[0]
    contents = [message["content"] for message in messages if message["content"]]
    joined = dict(messages[0])
    if all(isinstance(content, str) for content in contents):
        joined["content"] = "\n\n".join(contents)
    else:
        joined["content"] = [part for content in contents for part in as_parts(content)]
    for key in REASONING_KEYS:
        if thoughts := [message[key] for message in messages if message.get(key)]:
            joined[key] = "\n\n".join(thoughts)
    return joined


def as_parts(content: str | list[Json]) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else content


def _without(message: Json, key: str) -> Json:
    return {name: value for name, value in message.items() if name != key}


def _result_as_user(result: Json) -> Json:
    return _joined([{"role": "user", "content": "Tool result:"}, result])


def _short_id(call_id: str) -> str:
    if SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


def complete_tools(tools: list[Json]) -> list[Json]:
    """With the optional keys that some templates take for granted. None of them changes what is valid."""
    completed = []
    for tool in tools:
        function = tool["function"]
        parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
        function = {
            **function,
            "description": function.get("description") or "",
            "parameters": _described(parameters),
        }
        completed.append({"type": "function", "function": function})
    return completed


def _described(schema: Json) -> Json:
    properties = schema.get("properties")
    if not isinstance(properties, dict):
        return schema
    described = {}
    for name, value in properties.items():
        described[name] = {"description": "", **_described(value)} if isinstance(value, dict) else value
    return {**schema, "properties": described}
