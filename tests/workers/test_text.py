"""Streaming text and tool calls, without a model."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.workers.openai_api.text import Detokenizer, MarkerSearch
from launcher.workers.openai_api.tools import CallReader, dialect_of

SCHEMAS = {"weather": {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}}
ARGUMENTS = {"city": "北京", "days": 2}
AS_JSON = json.dumps(ARGUMENTS)


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufffd")))
def test_characters_that_span_tokens_arrive_whole(text):
    detokenizer = Detokenizer(lambda tokens: bytes(tokens).decode(errors="replace"))
    assert "".join(map(detokenizer.add, text.encode())) == text


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_text_is_cut_at_the_marker_however_it_is_split(pieces, marker):
    search = MarkerSearch([marker])
    passed = "".join(map(search.add, pieces))
    assert passed + ("" if search.found else search.held) == "".join(pieces).partition(marker)[0]


def read(template, reply):
    reader = CallReader(dialect_of(template), SCHEMAS, "", parallel=True)
    prose = "".join(map(reader.add, reply))
    rest, calls = reader.finish()
    return prose + rest, [
        (call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls
    ]


@pytest.mark.parametrize(
    ("template", "call"),
    [
        ("<tool_call>", f'<tool_call>\n{{"name": "weather", "arguments": {AS_JSON}}}\n</tool_call>'),
        ("<tool_call>", f'<tool_call>[{{"name": "weather", "arguments": {AS_JSON}}}]</tool_call>'),
        (
            "<tool_call><function=",
            "<tool_call>\n<function=weather>\n<parameter=city>\n北京\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        ),
        ("[TOOL_CALLS]", f'[TOOL_CALLS] [{{"name": "weather", "arguments": {AS_JSON}}}]'),
        ("[TOOL_CALLS][ARGS]", f"[TOOL_CALLS]weather[ARGS]{AS_JSON}"),
        ("ipython", f'{{"name": "weather", "parameters": {AS_JSON}}}'),
    ],
)
def test_tool_calls(template, call):
    assert read(template, f"One moment.{call}{call}") == ("One moment.", [("weather", ARGUMENTS)] * 2)
    for broken in (call[: len(call) // 2], call.replace("weather", "unlisted")):
        assert read(template, broken) == (broken, [])
