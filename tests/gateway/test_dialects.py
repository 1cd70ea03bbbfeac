"""What agents really send, and what they need back, in each dialect."""

import json
import re
import typing

import anthropic.types.beta as claude
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseInputItemParam, ResponseStreamEvent
from pydantic import TypeAdapter
from support.commands import QUESTION, request
from support.images import plain_png
from support.playback import CHAT, texts

from launcher.backend import AnswerRules, PromptTemplate
from launcher.backend.api import Api, TokenRoutes
from launcher.gateway.dialects import anthropic_request, responses_request

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"type": "function", "name": "read", "parameters": SCHEMA}
FILES = {"type": "namespace", "name": "mcp__files", "description": "Files.", "tools": [READ]}
PATCH = {"name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
PDF = {
    "type": "document",
    "title": "a.pdf",
    "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="},
}
PICTURE = {"type": "image_url", "image_url": {"url": plain_png(0, 0, 0)}}
ANSWER = {"role": "assistant", "content": "Yes."}
EVENTS = TypeAdapter(ResponseStreamEvent)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def post(rig, route, **body):
    return request(rig.gateway.url + route, body)


def sent(rig, route, **body):
    """The chat that the engine gets."""
    rig.engine.replies.append(texts("Yes."))
    reply = post(rig, route, **body)
    assert reply.status == 200, reply.text
    return rig.engine.received[-1]


def names(chat):
    return [tool["function"]["name"] for tool in chat.get("tools", ())]


def calling(name, arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return [{"tool_calls": [{"index": 0, "id": "c1", "type": "function", "function": function}]}]


@streamed_or_not
@pytest.mark.parametrize(
    ("tool", "function", "arguments", "item"),
    [
        (
            FILES,
            "mcp__files__read",
            {"path": "a"},
            {"type": "function_call", "namespace": "mcp__files", "name": "read"},
        ),
        (
            {"type": "custom", **PATCH},
            "patch",
            {"input": '+"é"\n'},
            {"type": "custom_tool_call", "input": '+"é"\n'},
        ),
        (SEARCH, "tool_search", {"path": "a"}, {"type": "tool_search_call", "arguments": {"path": "a"}}),
        (
            {"type": "shell"},
            "shell",
            {"commands": ["ls"]},
            {"type": "shell_call", "action": {"commands": ["ls"]}},
        ),
        ({"type": "shell"}, "shell", {"line": "ls"}, {"type": "function_call", "name": "shell"}),
        ({"type": "local_shell"}, "local_shell", {"command": ["ls"]}, {"type": "local_shell_call"}),
        (
            {"type": "apply_patch"},
            "apply_patch",
            {"type": "delete_file", "path": "a"},
            {"type": "apply_patch_call"},
        ),
    ],
)
def test_each_kind_of_tool_is_offered_called_and_remembered(rig, stream, tool, function, arguments, item):
    rig.add(Api(), calling(function, arguments))
    reply = post(rig, RESPONSES, input=QUESTION, tools=[tool, {"type": "web_search"}], stream=stream)
    assert names(rig.engine.received[0]) == [function]
    response = reply.events[-1]["response"] if stream else reply.json
    (call,) = response["output"]
    assert call.items() >= {**item, "call_id": "c1", "status": "completed"}.items()
    Response.model_validate(response)
    if stream:
        kinds = [EVENTS.validate_python(event).type.removeprefix("response.") for event in reply.events]
        assert (kinds[2], kinds[-2], reply.events[-2]["item"]) == (
            "output_item.added",
            "output_item.done",
            call,
        )
        assert ("custom_tool_call_input.delta" in kinds) == (tool["type"] == "custom")

    result = {"type": call["type"] + "_output", "call_id": "c1", "output": "Done."}
    _, called, answered = sent(rig, RESPONSES, input=[*QUESTION, call, result], tools=[tool])["messages"]
    remembered = called["tool_calls"][0]["function"]
    assert remembered["name"] == function
    assert json.loads(remembered["arguments"]).items() >= arguments.items()
    assert answered == {"role": "tool", "tool_call_id": "c1", "content": "Done."}


def test_tools_with_one_name_stay_apart(rig):
    tools = [{**READ, "name": "mcp__files__read"}, FILES, READ]
    rig.add(Api(), calling("mcp__files__read_", {}))
    choice = {"type": "function", "name": "read", "namespace": "mcp__files"}
    (call,) = post(rig, RESPONSES, input="Go.", tools=tools, tool_choice=choice).json["output"]
    assert len(set(names(rig.engine.received[0]))) == 3
    assert (call["namespace"], call["name"]) == ("mcp__files", "read")


def test_items_of_the_history_change_the_tools(rig):
    rig.add(Api())
    added = {
        "type": "additional_tools",
        "role": "developer",
        "tools": [{**FILES, "name": "functions"}, SEARCH],
    }
    search = {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "files"}}
    found = {"type": "tool_search_output", "call_id": "c", "tools": [FILES]}
    chat = sent(rig, RESPONSES, input=[added, *QUESTION, search, found])
    assert names(chat) == ["read", "tool_search", "mcp__files__read"]
    assert "mcp__files__read" in chat["messages"][-1]["content"]
    update = {
        "type": "configuration_update",
        "tools": {"remove": [{"type": "namespace", "name": "mcp__files"}]},
    }
    assert names(sent(rig, RESPONSES, input=[*QUESTION, update], tools=[FILES, READ])) == ["read"]
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]}
    chat = sent(rig, RESPONSES, input="Go.", tools=[READ, {"type": "custom", **PATCH}], tool_choice=allowed)
    assert (names(chat), "start: /.+/" in json.dumps(chat["tools"])) == (["patch"], True)


@streamed_or_not
def test_a_custom_tool_in_a_chat(rig, stream):
    rig.add(Api(), calling("patch", {"input": "+a"}))
    tool = {"type": "custom", "custom": PATCH}
    reply = post(rig, CHAT, messages=QUESTION, tools=[tool], tool_choice=tool, stream=stream)
    call = {"id": "c1", "type": "custom", "custom": {"name": "patch", "input": "+a"}}
    if stream:
        deltas = [event["choices"][0]["delta"] for event in reply.events[:-1]]
        assert [each for delta in deltas for each in delta.get("tool_calls") or ()] == [{"index": 0, **call}]
    else:
        assert reply.json["choices"][0]["message"]["tool_calls"] == [call]
        ChatCompletion.model_validate({**reply.json, "created": 0, "usage": None})
    chat = sent(rig, CHAT, messages=[*QUESTION, {"role": "assistant", "tool_calls": [call]}], tools=[tool])
    assert chat["messages"][1]["tool_calls"][0]["function"] == {
        "name": "patch",
        "arguments": '{"input": "+a"}',
    }


def test_a_tool_that_the_client_runs_is_offered_or_refused(rig):
    rig.add(Api())
    kinds = {"bash": "bash_20250124", "edit": "text_editor_20250728", "memory": "memory_20250818"}
    tools = [{"name": name, "type": kind} for name, kind in {**kinds, "web": "web_search_20250305"}.items()]
    chat = sent(rig, MESSAGES, messages=QUESTION, tools=tools)
    assert names(chat) == list(kinds)
    assert all("command" in tool["function"]["parameters"]["properties"] for tool in chat["tools"])
    for reply in (
        post(rig, MESSAGES, messages=QUESTION, tools=[{"type": "computer_20250124", "name": "computer"}]),
        post(rig, RESPONSES, input=QUESTION, tools=[{"type": "computer"}]),
    ):
        assert (reply.status, "type computer" in reply.text) == (400, True)


def sample(kind, choice):
    """A value of an SDK's type, with its required keys. `choice` picks among the members of each union."""
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return members[0]
    if origin is typing.Union or isinstance(kind, type(str | int)):
        return sample(members[choice % len(members)], choice)
    if origin is dict or kind is object:
        return {}
    if "Required" in str(origin):
        return sample(members[0], choice)
    if origin:
        return [sample(members[0], choice)]
    if hasattr(kind, "__total__"):
        hints = typing.get_type_hints(kind, include_extras=True).items()
        return {
            key: sample(hint, choice) for key, hint in hints if "Required[" in str(hint)[:30] or key == "type"
        }
    return {int: 1, float: 1.0, bool: True, type(None): None}.get(kind, "text")


def samples(union):
    found = {json.dumps(sample(member, choice)) for member in typing.get_args(union) for choice in range(6)}
    return [it for it in map(json.loads, sorted(found)) if isinstance(it, dict)]


def test_every_item_of_openais_sdk_is_taken_in_a_history(rig):
    rig.add(Api(), takes_images=False)
    items = [item for item in samples(ResponseInputItemParam) if "computer" not in str(item.get("tools"))]
    assert len({item["type"] for item in items}) > 30
    for item in items:
        sent(rig, RESPONSES, input=[*QUESTION, item, ANSWER, *QUESTION])


def test_every_block_of_anthropics_sdk_is_taken_in_a_history(rig):
    rig.add(Api(), takes_images=False)
    blocks = samples(claude.BetaContentBlockParam)
    assert len({block["type"] for block in blocks}) > 20
    for block in blocks:
        result = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
        turns = [{"role": "assistant", "content": [block]}, {"role": "user", "content": [result, block]}]
        sent(rig, MESSAGES, messages=[*QUESTION, *turns, ANSWER, *QUESTION])


def test_what_a_tool_returned_reaches_the_model_as_text_or_as_a_note(rig):
    rig.add(Api())
    found = {
        "type": "search_result",
        "title": "Title",
        "source": "wiki",
        "content": [{"type": "text", "text": "Fact"}],
    }
    remote = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1:1/cat.png"}}
    content = [{"type": "tool_reference", "tool_name": "read"}, PDF, found, remote]
    turns = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "find", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": content}]},
    ]
    text = json.dumps(sent(rig, MESSAGES, messages=[*QUESTION, *turns])["messages"][2:])
    assert re.search("read is available.*a.pdf is left out.*Title.*wiki.*Fact.*--allow-image-urls", text)
    assert "cat.png" not in text


def test_what_the_model_cannot_read_is_refused_only_in_a_new_question(rig):
    rig.add(Api(), takes_images=False)
    for route, part in ((CHAT, PICTURE), (MESSAGES, PDF)):
        asked = [{"role": "user", "content": [part]}]
        assert post(rig, route, messages=asked).status == 400
        assert "is left out" in str(sent(rig, route, messages=asked + QUESTION)["messages"][0])
    file = {"type": "input_file", "file_data": "data:text/plain;base64,SGk="}
    assert "Hi" in str(sent(rig, RESPONSES, input=[{"role": "user", "content": [file]}])["messages"][0])


def test_the_images_of_tool_results_follow_the_last_of_them(rig):
    rig.add(Api())
    results = [{"role": "tool", "tool_call_id": id, "content": [PICTURE]} for id in "ab"]
    messages = sent(rig, CHAT, messages=[*QUESTION, *results])["messages"]
    assert [message["role"] for message in messages] == ["user", "tool", "tool", "user"]
    assert (messages[-1]["content"], json.dumps(messages).count("data:")) == ([PICTURE] * 2, 2)


def test_a_broken_history_is_repaired(rig):
    rig.add(Api())
    history = [
        {"role": "assistant", "content": None, "function_call": {"name": "read", "arguments": '{"path": "a'}},
        {"role": "function", "name": "read", "content": "cut \ud83d"},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "assistant", "content": None, "refusal": "No."},
    ]
    _, called, result, empty, refusal, _ = sent(rig, CHAT, messages=QUESTION + history + QUESTION)["messages"]
    (call,) = called["tool_calls"]
    assert list(json.loads(call["function"]["arguments"]).values()) == ['{"path": "a']
    assert (result["role"], result["tool_call_id"], result["content"]) == ("tool", call["id"], "cut \ufffd")
    assert (empty, refusal["content"]) == ({"role": "assistant", "content": ""}, "No.")


def test_a_question_with_calls_but_no_content_is_refused(rig):
    rig.add(Api(), rules=AnswerRules(PromptTemplate("{{ messages }}")))
    reply = post(rig, CHAT, messages=[{"role": "user", "tool_calls": [{"function": {"name": "read"}}]}])
    assert (reply.status, reply.json["error"]["message"]) == (400, "Each message needs content.")


def test_a_summary_stands_for_what_was_compacted(rig):
    rig.add(Api())
    compacted = {"role": "assistant", "content": [{"type": "compaction", "content": "So far."}]}
    messages = sent(rig, MESSAGES, messages=[{"role": "user", "content": "Old."}, compacted, *QUESTION])[
        "messages"
    ]
    assert messages == [{"role": "user", "content": "So far."}, *QUESTION]


def test_a_reference_that_has_expired_does_not_end_its_conversation(rig):
    rig.add(Api())
    expired = {"type": "item_reference", "id": f"msg_{'0' * 32}_0"}
    assert "no longer stored" in sent(rig, RESPONSES, input=[expired, *QUESTION])["messages"][0]["content"]
    assert post(rig, RESPONSES, input=[expired]).status == 404


def test_the_billing_header_of_claude_code_does_not_reach_the_prompt(rig):
    rig.add(Api())
    header = "x-anthropic-billing-header: cc_version=2.1; cch=9f8e7;"
    for system in ([{"type": "text", "text": text} for text in (header, "Rules.")], f"{header}\nRules."):
        assert sent(rig, MESSAGES, system=system, messages=QUESTION)["messages"][0]["content"] == "Rules."


@pytest.mark.parametrize(
    ("route", "dialect", "body"),
    [(RESPONSES, responses_request, {"input": "Hi"}), (MESSAGES, anthropic_request, {"messages": QUESTION})],
)
def test_every_field_of_a_dialect_has_a_type(rig, route, dialect, body):
    rig.add(Api())
    for name, kind in dialect.Fields.__annotations__.items():
        if kind is not typing.Any:
            reply = post(rig, route, **{**body, name: "false" if kind is bool else 1.5})
            assert (reply.status, reply.json["error"]["param"]) == (400, name)


class Counts(TokenRoutes):
    async def count_chat(self, ask, chat, has_media):
        return len(chat["messages"][0]["content"])


@streamed_or_not
@pytest.mark.parametrize(
    ("length", "refusal", "numbers"),
    [
        (
            120,
            (400, {"error": {"message": "request (120 tokens) exceeds the available context size"}}),
            "120",
        ),
        (120, (422, {"error": "Words that nobody has seen."}), "120"),
        (400_000, None, r"about \d+"),
    ],
)
def test_a_full_context_is_worded_so_that_agents_compact(rig, stream, length, refusal, numbers):
    rig.add(Api(token_routes=Counts()), *[refusal] * 3)
    messages = [{"role": "user", "content": "a" * length}]
    wording = f"prompt is too long: {numbers} tokens > 100 maximum. This model's maximum context length is 100 tokens"
    for route, field in ((CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")):
        reply = post(rig, route, stream=stream, **{field: messages})
        if stream and route == RESPONSES:  # Codex reads nothing else as a full context.
            assert (reply.status, reply.events[-1]["type"]) == (200, "response.failed")
            error = reply.events[-1]["response"]["error"]
        else:
            assert reply.status == 400
            error = reply.json["error"]
        assert error["code"] == "context_length_exceeded"
        assert re.match(wording, error["message"])


def test_another_refusal_keeps_its_words(rig):
    rig.add(Api(token_routes=Counts()), (400, {"error": {"message": "No."}}))
    reply = post(rig, RESPONSES, input="Hi", stream=True)
    assert (reply.status, reply.json["error"]["message"]) == (400, "No.")


@streamed_or_not
def test_a_limit_that_an_engine_refuses_is_cut_to_the_context(rig, stream):
    refusal = (422, {"error": "`inputs` tokens + `max_new_tokens` must be <= 100."})
    rig.add(Api(token_routes=Counts()), refusal)
    chat = sent(
        rig, MESSAGES, messages=[{"role": "user", "content": "a" * 60}], max_tokens=32000, stream=stream
    )
    assert chat["max_tokens"] == 40
