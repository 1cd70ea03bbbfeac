"""How the common chat templates have a model write a tool call."""

import re
from dataclasses import dataclass

# From the end of one call, or from an opener, up to where the arguments begin. The group is the name.
JSON_HEAD = (
    r'[^{]*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([^"]+)",\s*"(?:arguments|parameters)":\s*(?=\{)'
)
NAMED_JSON_HEAD = r"\s*\[TOOL_CALLS\]\s*([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*(?=\{)"
XML_HEAD = r"\s*(?:</?tool_call>\s*)*<function=([^>]+)>"


@dataclass(frozen=True)
class ToolFormat:
    name: str
    in_template: str  # a pattern that only this family's templates match
    openers: tuple[str, ...]  # the first is the one that `layout` begins with
    head: str
    layout: tuple[str, str, str]  # a call's text: before the name, before the arguments, and after them
    between_calls: str | None = None  # None: a call that the client demands comes alone

    @property
    def is_xml(self) -> bool:
        return self.head == XML_HEAD


TOOL_FORMATS = (
    ToolFormat(
        "qwen3-xml",
        r"(?s)^(?=.*<tool_call>).*<function=",
        ("<tool_call>",),
        XML_HEAD,
        ("<tool_call>\n<function=", ">\n", "</function>\n</tool_call>"),
        "\n",
    ),
    ToolFormat(
        "hermes",
        r"(?s)^(?!.*(?:<arg_key>|<invoke |<tool_calls>|<param name=)).*<tool_call>",
        ("<tool_call>",),
        JSON_HEAD,
        ('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"),
        "\n",
    ),
    ToolFormat(
        "mistral", r"\[ARGS\]", ("[TOOL_CALLS]",), NAMED_JSON_HEAD, ("[TOOL_CALLS]", "[ARGS]", ""), ""
    ),
    ToolFormat(
        "mistral",
        r"\[TOOL_CALLS\]",
        ("[TOOL_CALLS]",),
        JSON_HEAD,
        ('[TOOL_CALLS] [{"name": "', '", "arguments": ', "}]"),
    ),
    ToolFormat(
        "llama3",
        r"(?s)^(?!.*(?:<function=|>>>|<tool_calls>)).*ipython",
        ('{"name"', "<|python_tag|>", '{"type": "function"'),
        JSON_HEAD,
        ('{"name": "', '", "parameters": ', "}"),
    ),
)


def tool_format_of(template: str | None) -> ToolFormat | None:
    return next(
        (tool_format for tool_format in TOOL_FORMATS if re.search(tool_format.in_template, template or "")),
        None,
    )
