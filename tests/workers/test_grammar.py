"""The grammars of tool calls, judged by llguidance itself, with one token for each byte."""

import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from launcher.chat_formats.tool_formats import TOOL_FORMATS
from launcher.chat_formats.tool_parser import ToolCallParser
from launcher.workers.openai_api.grammar import Grammar
from launcher.workers.openai_api.prompts import Tools

PROPERTIES = {"zip": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "days": {"type": "integer"}}
SCHEMAS = {"weather": {"properties": PROPERTIES, "required": ["zip", "days"]}}
AS_XML = "<parameter=zip>\n90210\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
AS_JSON = '{"zip": "90210", "days": 2}'


class Bytes:
    tokens, eos_token_id, bos_token_id = [*(bytes([byte]) for byte in range(256)), b"<end>"], 256, None

    def __call__(self, text):
        return list(text)


def matcher(tool_format, schemas=SCHEMAS, is_strict=False):
    grammar = Grammar({})
    lark = grammar.lark(grammar.calls(Tools(tool_format, schemas, True, True, is_strict), is_optional=False))
    return LLMatcher(LLTokenizer(TokenizerWrapper(Bytes())), lark, log_level=0)


def accepts(tool_format, text):
    found = matcher(tool_format)
    return found.consume_tokens(list(text.encode())) and found.is_accepting()


@pytest.mark.parametrize("tool_format", TOOL_FORMATS, ids=lambda tool_format: tool_format.name)
def test_what_a_demanded_call_allows_is_read_back_as_that_call(tool_format):
    before_name, before_arguments, after = tool_format.layout
    call = before_name + "weather" + before_arguments + (AS_XML if tool_format.is_xml else AS_JSON) + after
    assert accepts(tool_format, call)
    for wrong in ("No.", call.replace("weather", "other"), call.replace("days", "weeks"), "Well. " + call):
        assert not accepts(tool_format, wrong)
    _, pieces = ToolCallParser(tool_format, SCHEMAS, parallel=True).add(call)
    assert "".join(piece["function"]["arguments"] for piece in pieces) == AS_JSON


@pytest.mark.parametrize("tool_format", TOOL_FORMATS[:2], ids=lambda tool_format: tool_format.name)
def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(tool_format):
    schemas = {"tag": {"properties": {"tags": {"type": "array", "uniqueItems": True}}}}
    assert [matcher(tool_format, schemas, is_strict).is_error() for is_strict in (False, True)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(("extra", "is_allowed"), [({}, False), ({"additionalProperties": True}, True)])
def test_keys_that_a_schema_does_not_list_need_its_leave(extra, is_allowed):
    grammar, place = Grammar({}), {"properties": {"a": {}}, **extra}
    lark = grammar.lark(grammar.json({"items": {"$ref": "#/$defs/place"}, "$defs": {"place": place}}))
    found = LLMatcher(LLTokenizer(TokenizerWrapper(Bytes())), lark, log_level=0)
    assert found.consume_tokens(list(b'[{"a": 1'))
    assert found.consume_tokens(list(b', "b": 2}]')) == is_allowed
