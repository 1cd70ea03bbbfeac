"""Which engines take tools for which chat templates."""

import json

import pytest
from support.commands import in_process
from support.models import write_model
from support.template_calls import ARGUMENTS, PARAMETERS, collection, written_call

from launcher.chat_formats.tool_formats import tool_format_of
from launcher.chat_formats.tool_parser import ToolCallParser, join_calls

ENGINES = {"vllm", "llamacpp", "transformers", "lmdeploy"}


@pytest.mark.parametrize(
    ("template", "able"),
    [
        ("{{ tools }} <tool_call>", ENGINES),
        ("{{ tools }} [TOOL_CALLS]", ENGINES - {"lmdeploy"}),
        ("{{ tools }} <seed:tool_call><function=", {"vllm", "llamacpp"}),
        ("{{ tools }}", {"llamacpp"}),
        ("{{ xml_tools }} Use no tools. <tool_call>", set()),
    ],
)
def test_tools_need_a_place_in_the_template_and_a_parser(tmp_path, template, able):
    model = write_model(tmp_path, torch_dtype="float16", chat_template="{{ messages }}" + template)
    plans = {name: in_process("plan", model, "--backend", name, "--profile", "a10") for name in ENGINES}
    assert {name for name, plan in plans.items() if "tools" not in plan["lacks"]} == able
    assert ("--tool-call-parser" in plans["vllm"]["command"]) == ("vllm" in able)


@pytest.mark.slow
def test_our_own_parser_takes_only_the_templates_whose_calls_it_reads(llama_server):
    read = {}
    for name, jinja in collection().items():
        tool_format = tool_format_of(jinja)
        text = written_call(jinja) if tool_format else None
        if text:
            parser = ToolCallParser(tool_format, {"get_weather": PARAMETERS}, parallel=True)
            calls = join_calls(parser.add(text)[1] + parser.finish()[1])
            read[name] = [json.loads(call["function"]["arguments"]) for call in calls]
    assert len(read) > 20
    assert read == {name: [ARGUMENTS] for name in read}
