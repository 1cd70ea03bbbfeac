"""What the gateway does about schemas for an engine that does not hold them, such as an attached one."""

import json

import pytest
from support.commands import QUESTION, request
from support.playback import texts

from launcher.backend.api import Api

SHARE = {"type": "object", "properties": {"p": {"type": "number", "maximum": 1}}, "required": ["p"]}
ASKED = {"type": "json_schema", "json_schema": {"name": "share", "schema": SHARE}}
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def call(index, name, arguments):
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"index": index, "id": f"c{index}", "type": "function", "function": function}]}


@streamed_or_not
@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": ASKED}, '{"p": 0.5}', '{"p": 9.5}'),
        ({"response_format": {"type": "json", "value": SHARE}}, '{"p": 0.5}', '{"p": NaN}'),
        ({"response_format": {"type": "json_object"}}, '{"a": [10]}', '["a", "b"]'),
        ({"guided_choice": ["Saint-Malo"]}, "Saint-Malo", "Saint-Malo."),
        ({"guided_regex": r"\d{9}"}, "123456789", "1234567890"),
    ],
)
def test_a_finished_reply_that_breaks_its_constraint_is_no_success(rig, stream, fields, good, bad):
    rig.add(Api(), texts(*good), texts(*bad))
    assert rig.chat(stream, **fields)[0] == {"content": good}
    reply = rig.post(stream=stream, **fields)
    assert (reply.events[-1] if stream else reply.json)["error"]["code"] == "invalid_reply"
    assert (reply.status, '"stop"' in reply.text) == (200 if stream else 502, False)


@streamed_or_not
@pytest.mark.parametrize(
    ("route", "fields", "ending"),
    [
        (
            "/v1/responses",
            {"input": "Hi", "text": {"format": {"type": "json_schema", "schema": SHARE}}},
            '"completed"',
        ),
        (
            "/v1/messages",
            {
                "messages": QUESTION,
                "max_tokens": 9,
                "output_config": {"format": {"type": "json_schema", "schema": SHARE}},
            },
            "end_turn",
        ),
    ],
)
def test_nor_is_it_in_another_dialect(rig, stream, route, fields, ending):
    rig.add(Api(), texts('{"p": 1}'), texts('{"p": 2}'))
    good, bad = (request(rig.gateway.url + route, {**fields, "stream": stream}).text for _ in range(2))
    assert (ending in good, ending in bad, "maximum fails at $.p" in bad) == (True, False, True)


def test_a_stop_string_that_cuts_the_answer_is_the_clients_fault(rig):
    rig.add(Api(), texts('{"p"'))
    reply = rig.post(response_format=ASKED, stop=[":"])
    assert (reply.status, reply.json["error"]["param"]) == (400, "stop")


@streamed_or_not
def test_what_cannot_be_held_never_reaches_the_engine(rig, stream):
    unheld = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    rig.add(Api(), texts("Fine."))
    for fields in ({"guided_json": unheld}, {"tools": [tool("a", SHARE), tool("b", unheld, strict=True)]}):
        reply = rig.post(stream=stream, **fields)
        assert (reply.status, "uniqueItems" in reply.json["error"]["message"]) == (400, True)
    assert rig.post(stream=stream, response_format={"type": "yaml"}).status == 400
    assert rig.chat(stream, tools=[tool("b", unheld)])[0] == {"content": "Fine."}


@streamed_or_not
def test_a_strict_call_that_breaks_its_schema_is_written_again(rig, stream):
    written = [("loose", '{"p": 7}'), ("strict", '{"p": 8'), ("strict", '{"p": 1}')]
    rig.add(Api(), [call(index, *each) for index, each in enumerate(written)], texts('{"p": ', "0.8}"))
    message, generated = rig.chat(stream, tools=[tool("loose", SHARE), tool("strict", SHARE, strict=True)])
    assert [json.loads(each["function"]["arguments"])["p"] for each in message["tool_calls"]] == [7, 0.8, 1]
    again = rig.engine.received[1]
    assert (again["response_format"]["json_schema"]["schema"], generated) == (SHARE, 3 + 2)
    assert '{"p": 8' in again["messages"][-1]["content"]


def test_a_correction_is_checked_too(rig):
    rig.add(Api(), [call(0, "strict", '{"p": 8}')], texts('{"p": 9}'))
    assert rig.post(tools=[tool("strict", SHARE, strict=True)]).json["error"]["code"] == "invalid_reply"
