"""Streaming text and tool calls, without a model."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.chat_formats.markers import MarkerSearch
from launcher.chat_formats.reasoning_parser import THINK, ReasoningParser
from launcher.chat_formats.tool_formats import tool_format_of
from launcher.chat_formats.tool_parser import ToolCallParser
from launcher.workers.openai_api.detokenizer import Detokenizer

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


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", "/", "think>", " ", "a"])), st.booleans(), st.data()
)
def test_reasoning_is_found_however_it_is_split(words, is_open, data):
    text, reader = "".join(words), ReasoningParser(THINK, is_open)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=4))), len(text)]
    pieces = [*(reader.add(text[start:end]) for start, end in pairwise(cuts)), reader.add("", is_last=True)]
    has_opener = text.lstrip().startswith("<think>")
    inside = text.lstrip().removeprefix("<think>") if has_opener else text
    expected = inside.partition("</think>")[::2] if is_open or has_opener else ("", text)
    assert tuple(map("".join, zip(*pieces, strict=True))) == expected


def read(template, reply):
    """The prose, and each call's name and the pieces of its arguments."""
    reader = ToolCallParser(tool_format_of(template), SCHEMAS, parallel=True)
    steps, calls = [*map(reader.add, reply), reader.finish()], {}
    for piece in (piece for _, pieces in steps for piece in pieces):
        function = piece["function"]
        calls.setdefault(piece["index"], (function.get("name"), []))[1].append(function["arguments"])
    return "".join(prose for prose, _ in steps), list(calls.values())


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
    prose, calls = read(template, f"One moment.{call}{call}")
    whole = [(name, json.loads("".join(pieces))) for name, pieces in calls]
    assert (prose, whole) == ("One moment.", [("weather", ARGUMENTS)] * 2)
    assert len(calls[0][1]) > 4
    for broken in (call[: call.index("weather") + 3], call.replace("weather", "unlisted")):
        assert read(template, broken) == (broken, [])
