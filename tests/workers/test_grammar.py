"""The grammars of tool calls, judged by llguidance itself, with one token for each byte."""

import pytest
from support import byte_grammars

from launcher.chat_formats.tool_formats import TOOL_FORMATS
from launcher.chat_formats.tool_parser import ToolCallParser
from launcher.workers.openai_api.grammar import Grammar
from launcher.workers.openai_api.prompts import Tools

PROPERTIES = {"zip": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "days": {"type": "integer"}}
SCHEMAS = {"weather": {"properties": PROPERTIES, "required": ["zip", "days"]}}
AS_XML = "<parameter=zip>\n90210\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
AS_JSON = '{"zip": "90210", "days": 2}'


def accepts(tool_format, text, functions=({"name": "weather", "parameters": SCHEMAS["weather"]},)):
    grammar = Grammar({})
    calls = grammar.calls(Tools.of(tool_format, list(functions), True, True), is_optional=False)
    return byte_grammars.accepts(grammar.lark(calls), text)


@pytest.mark.parametrize("tool_format", TOOL_FORMATS, ids=lambda tool_format: tool_format.name)
def test_what_a_demanded_call_allows_is_read_back_as_that_call(tool_format):
    before_name, before_arguments, after = tool_format.layout
    call = before_name + "weather" + before_arguments + (AS_XML if tool_format.is_xml else AS_JSON) + after
    assert accepts(tool_format, call)
    for wrong in ("No.", call.replace("weather", "other"), call.replace("days", "weeks"), "Well. " + call):
        assert not accepts(tool_format, wrong)
    _, pieces = ToolCallParser(tool_format, SCHEMAS, parallel=True).add(call)
    assert "".join(piece["function"]["arguments"] for piece in pieces) == AS_JSON


def test_a_tool_without_strict_is_never_refused_and_relaxes_no_other():
    hermes = TOOL_FORMATS[1]
    unheld = {"properties": {"a": {"type": "array", "uniqueItems": True}, "b": {"$ref": "other.json"}}}
    share = {"properties": {"a": {"type": "number", "exclusiveMaximum": 1, "multipleOf": 0.25}}}
    functions = [
        {"name": "loose", "parameters": unheld},
        {"name": "share", "parameters": share, "strict": True},
    ]

    def allows(name, value):
        return accepts(hermes, f'{name}", "arguments": {{"a": {value}}}'.join(hermes.layout[::2]), functions)

    assert [allows("loose", "[1, 1]"), allows("share", 0.75)] == [True, True]
    assert [allows("share", 1), allows("share", 0.3)] == [False, False]


def test_an_element_is_read_by_the_type_that_a_reference_gives_it():
    xml = TOOL_FORMATS[0]
    schema = {"properties": {"zip": {"$ref": "#/$defs/zip"}}, "$defs": {"zip": {"enum": ["90210"]}}}
    functions = [{"name": "mail", "parameters": schema, "strict": True}]
    call = "mail>\n<parameter=zip>\n90210\n</parameter>\n".join(xml.layout[::2])
    assert (accepts(xml, call, functions), accepts(xml, call.replace("9", "8"), functions)) == (True, False)
    _, pieces = ToolCallParser(xml, Tools.of(xml, functions, True, True).schemas, parallel=True).add(call)
    assert "".join(piece["function"]["arguments"] for piece in pieces) == '{"zip": "90210"}'
