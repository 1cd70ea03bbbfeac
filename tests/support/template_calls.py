"""The tool call that each chat template of llama.cpp's collection writes."""

import json
import re
from itertools import takewhile

from launcher.models.templates.prompt import PromptTemplate, TemplateRefusal
from launcher.models.templates.rendering import SPECIAL_TOKENS
from support.engines import HOME

MARKER = r"<[^<>\n\"=]{1,40}>|\[[A-Z_/]+\]|\]<\][a-z]+\[>\["
ARGUMENTS = {"city": "Paris", "days": 3}
PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "How long."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "Asks.", "parameters": PARAMETERS},
    }
]
QUESTION = {"role": "user", "content": "Is it warm?"}


def collection():
    (folder,) = HOME.glob("engines/llamacpp-source-*/tree/models/templates")
    return {path.stem: path.read_text() for path in sorted(folder.glob("*.jinja"))}


def _shared(first, second):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def written_call(jinja):
    """What a model writes for a call, between its prompt and its end token. None if the template shows none."""
    template = PromptTemplate(jinja, SPECIAL_TOKENS)

    def pieces(*messages):
        fields = {"messages": [QUESTION, *messages], "tools": TOOLS, "add_generation_prompt": not messages}
        return [piece for piece in re.split(f"({MARKER}|\\n)", template.render(fields)) if piece]

    function = {"name": "get_weather", "arguments": json.dumps(ARGUMENTS)}
    id = "functions.get_weather:0" if "tool_calls_section" in jinja else "call00001"  # Kimi writes its ids.
    call = {"id": id, "type": "function", "function": function}
    try:
        prompt = pieces()
        called = pieces({"role": "assistant", "content": "", "tool_calls": [call]})
        answered = pieces({"role": "assistant", "content": "Yes"})
    except TemplateRefusal:
        return None
    start = _shared(prompt, called)
    end = len(called) - _shared(answered[::-1], called[::-1])
    text = "".join(called[start:end])
    return text if "Paris" in text else None
