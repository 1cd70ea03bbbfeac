"""Mistral's chat format as a Jinja template, for each version of its tokenizer."""

import json
from dataclasses import dataclass

VERSIONS = (1, 2, 3, 7, 11, 13, 15)

# The upper-case words in $...$ stand for the parts that differ between versions.
# It raises for what Mistral's own library refuses or joins, so that the gateway fits a conversation first.
FRAME = r"""
{%- macro text_of(content) -%}
  {%- if content is string -%}{{ content }}
  {%- elif content -%}
    {%- set images = content | rejectattr('type', 'equalto', 'text') | list -%}
    {%- set image_leads = images | length == 1 and content[-1].type != 'text' -%}
    {%- if image_leads -%}[IMG]{%- endif -%}
    {%- for part in content -%}
      {%- if part.type == 'text' -%}
        {{ $BETWEEN_PARTS$ if not loop.first and content[loop.index0 - 1].type == 'text' else '' }}
        {{- part.text }}
      {%- elif not image_leads -%}[IMG]
      {%- endif -%}
    {%- endfor -%}
  {%- endif -%}
{%- endmacro -%}
{%- set chat = namespace(system='', first_user=-1, last_user=-1, role='') -%}
{%- for message in messages -%}
  {%- if message.role == 'user' -%}
    {%- if chat.first_user < 0 -%}{%- set chat.first_user = loop.index0 -%}{%- endif -%}
    {%- set chat.last_user = loop.index0 -%}
  {%- elif message.role == 'system' -%}
    {%- set chat.system = chat.system ~ text_of(message.content) ~ '\n\n' -%}
  {%- endif -%}
{%- endfor -%}
{{- bos_token -}}
{%- for message in messages -%}
  {%- set text = text_of(message.content) -%}
  {%- set turn = chat.role ~ ' ' ~ message.role -%}
  {%- if turn in ['user user', 'assistant assistant', 'tool user', ' assistant', 'assistant system'] -%}
    {{ raise_exception('Unexpected order of roles: ' ~ turn) }}
  {%- endif -%}
  {%- set chat.role = message.role -%}
  {%- if message.role == 'system' -%}$SYSTEM$
  {%- elif message.role == 'user' -%}$USER$
  {%- elif message.role == 'assistant' -%}$THOUGHT$$ANSWER$$CALLS${{ eos_token }}
  {%- elif message.role == 'tool' -%}$RESULT$
  {%- endif -%}
{%- endfor -%}
"""
OFFER = """
{%- if tools -%}[AVAILABLE_TOOLS][
  {%- for tool in tools -%}
    {{ '' if loop.first else ', ' }}{"type": "function", "function": {"name": {{ tool.function.name | tojson
    }}, "description": {{ (tool.function.description or '') | tojson
    }}, "parameters": {{ (tool.function.parameters or {}) | tojson }}}}
  {%- endfor -%}][/AVAILABLE_TOOLS]
{%- endif -%}
"""
SETTINGS = """
{%- set effort = reasoning_effort or $DEFAULT_EFFORT$ -%}
{%- if effort and effort not in ['none', 'high'] -%}{{ raise_exception('Unknown reasoning_effort') }}
{%- elif effort -%}[MODEL_SETTINGS]{"reasoning_effort": "{{ effort }}"}[/MODEL_SETTINGS]
{%- endif -%}
"""
THOUGHT = "{%- if message.reasoning_content -%}[THINK]{{ message.reasoning_content }}[/THINK]{%- endif -%}"
CHECK_ID = "{%- if call.id | length != 9 -%}{{ raise_exception('A call id has 9 characters') }}{%- endif -%}"
CALLS_AS_LIST = """
{%- if message.tool_calls -%}[TOOL_CALLS][
  {%- for call in message.tool_calls -%}$CHECK_ID$
    {{- '' if loop.first else ', ' }}{"name": "{{ call.function.name }}", "arguments": {{
    call.function.arguments | tojson }}, "id": "{{ call.id }}"}
  {%- endfor -%}]
{%- endif -%}
"""
CALLS_BY_NAME = """
{%- for call in message.tool_calls or [] -%}
  [TOOL_CALLS]{{ call.function.name }}$CALL_ID$[ARGS]{{ call.function.arguments | tojson }}
{%- endfor -%}
"""
RESULT_AS_JSON = """
{%- set is_json = text[:1] ~ text[-1:] in ['{}', '[]'] or (text | int | string) == text -%}
[TOOL_RESULTS]{"content": {{ text if is_json else text | tojson
}}, "call_id": "{{ message.tool_call_id }}"}[/TOOL_RESULTS]
"""


@dataclass(frozen=True)
class ChatVersion:
    """What a tokenizer's file says about the chat format."""

    number: int
    thinks: bool = False  # it has the tokens around a thought
    default_effort: str | None = None


def mistral_template(version: ChatVersion) -> str:
    """The template for one of `VERSIONS`."""
    number = version.number
    parts = {
        "BETWEEN_PARTS": r"'\n\n'" if number < 15 else "''",
        "SYSTEM": "[SYSTEM_PROMPT]{{ text }}[/SYSTEM_PROMPT]" if number >= 7 else "",
        "USER": _user(number),
        "THOUGHT": THOUGHT if version.thinks else "",
        "ANSWER": "{{ text.rstrip(' ') }}" if number > 1 else "{{ text }}",
        "CALLS": _calls(number),
        "RESULT": _result(number),
        "CALL_ID": "$CHECK_ID$[CALL_ID]{{ call.id }}" if number < 13 else "",
        "CHECK_ID": CHECK_ID,
        "DEFAULT_EFFORT": json.dumps(version.default_effort or ""),
    }
    template = FRAME.strip()
    for name, part in parts.items():
        template = template.replace(f"${name}$", part.strip())
    return template


def _user(number: int) -> str:
    if number == 1:  # Its markers are ordinary text, and an answer begins with a space of its own.
        system = "{{ chat.system if loop.index0 == chat.first_user else '' }}"
        return "[INST] " + system + "{{ text }} [/INST]{{ '' if loop.last else ' ' }}"
    system = "{{ chat.system if loop.index0 == chat.last_user else '' }}" if number < 7 else ""
    turn = "[INST]" + system + "{{ text }}[/INST]"
    if number == 2:
        return turn
    place = "chat.first_user" if number >= 13 else "chat.last_user"
    settings = SETTINGS if number >= 15 else ""
    return "{%- if loop.index0 == " + place + " -%}" + OFFER + settings + "{%- endif -%}" + turn


def _calls(number: int) -> str:
    if number < 3:
        return ""
    return CALLS_AS_LIST if number < 11 else CALLS_BY_NAME


def _result(number: int) -> str:
    if number < 3:
        return ""
    if number < 7:
        return RESULT_AS_JSON
    call = "{{ message.tool_call_id }}[TOOL_CONTENT]" if number < 13 else ""
    return "[TOOL_RESULTS]" + call + "{{ text }}[/TOOL_RESULTS]"
