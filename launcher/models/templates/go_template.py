"""Translates one of Ollama's Go templates into Jinja, for chats without tools."""

import json
import re
from collections.abc import Iterator

ACTION = re.compile(
    r"(?:\s*\{\{-\s|\{\{)\s*(/\*.*?\*/|(?:\"(?:\\.|[^\"\\])*\"|`[^`]*`|[^\"`])*?)\s*(?:\s-\}\}\s*|\}\})", re.S
)
WORD = re.compile(r"\"(?:\\.|[^\"\\])*\"|`[^`]*`|[()|]|[^\s()|]+")
ASSIGNMENT = re.compile(r"(?:(\$\w+)\s*,\s*)?(\$\w+)\s*(:?=)\s*(.+)", re.S)
COMPARISONS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# Only the branches for tools use these, and those are never taken.
FOR_TOOLS = ("json", "toTypeScriptType")
REPLY_MARK = "STOKER_REPLY_BEGINS"

# Ollama joins neighbours of one role, and gives a template the system prompts as one text too.
COLLATE = r"""
{%- set chat = namespace(turns=[], system=[]) -%}
{%- for message in messages -%}
  {%- set text = message.content if message.content is string
      else message.content | selectattr('text') | map(attribute='text') | join('\n') -%}
  {%- if message.role == 'system' -%}{%- set chat.system = chat.system + [text] -%}{%- endif -%}
  {%- if chat.turns and chat.turns[-1].Role == message.role -%}
    {%- set text = chat.turns[-1].Content ~ '\n\n' ~ text -%}{%- set chat.turns = chat.turns[:-1] -%}
  {%- endif -%}
  {%- set chat.turns = chat.turns + [{'Role': message.role, 'Content': text}] -%}
{%- endfor -%}
"""
WHOLE_CHAT = r"""
{%- set system = chat.system | join('\n\n') -%}
{{- layout({'System': system, 'Messages': chat.turns}) -}}
"""
# An older template lays out one exchange, and is applied to each.
EACH_EXCHANGE = """
{%- set next = namespace(System='', Prompt='', Response='') -%}
{%- for turn in chat.turns -%}
  {%- if (turn.Role != 'assistant' and next.Response) or (turn.Role == 'system' and next.Prompt) -%}
    {{- layout(next) -}}
    {%- set next.System = '' -%}{%- set next.Prompt = '' -%}{%- set next.Response = '' -%}
  {%- endif -%}
  {%- if turn.Role == 'system' -%}{%- set next.System = turn.Content -%}
  {%- elif turn.Role == 'user' -%}{%- set next.Prompt = turn.Content -%}
  {%- elif turn.Role == 'assistant' -%}{%- set next.Response = turn.Content -%}
  {%- endif -%}
{%- endfor -%}
{%- if next.Response -%}{{ layout(next) }}
{%- else -%}{%- set next.Response = 'MARK' -%}{{ layout(next).split('MARK')[0] }}
{%- endif -%}
""".replace("MARK", REPLY_MARK)


def to_jinja(source: str) -> str:
    """Raises ValueError for a template that uses more of Go than Ollama's usual ones do."""
    reads_messages = re.search(r"\.Messages\b", source)
    if not reads_messages and not re.search(r"\.Response\b", source):
        source += "{{ .Response }}"
    body = "".join(_Translator().statements(source))
    layout = "{% macro layout(dot0) %}{% set variables = namespace() %}" + body + "{% endmacro %}"
    return layout + COLLATE + (WHOLE_CHAT if reads_messages else EACH_EXCHANGE).strip()


class _Translator:
    def __init__(self) -> None:
        self._ends: list[str] = []  # the Jinja tag that closes each open block
        self._scopes: list[dict[str, str]] = [{"$": "dot0", ".": "dot0"}]  # Jinja's names for Go's
        self._variables = 0

    def statements(self, source: str) -> Iterator[str]:
        for place, piece in enumerate(ACTION.split(source)):
            if place % 2:
                yield self._action(piece)
            elif "{{" in piece:
                raise ValueError("an action is not closed")
            elif piece:
                yield "{{ " + json.dumps(piece, ensure_ascii=False) + " }}"
        if self._ends:
            raise ValueError("a block has no end")

    def _action(self, action: str) -> str:
        keyword, _, rest = re.sub(r"\s", " ", action, count=1).partition(" ")
        if action.startswith("/*"):
            return ""
        if keyword in ("if", "range", "with"):
            return self._open(keyword, rest.strip())
        if keyword in ("else", "end") and not self._ends:
            raise ValueError(f"{keyword} is outside any block")
        if keyword == "end":
            self._scopes.pop()
            return self._ends.pop()
        if keyword == "else":
            self._scopes[-1] = dict(self._scopes[-2])
            condition = rest.strip().removeprefix("if")
            return "{% elif " + self._expression(condition) + " %}" if condition else "{% else %}"
        if keyword in ("break", "continue"):
            return "{% " + keyword + " %}"
        if assignment := ASSIGNMENT.fullmatch(action):
            _, name, operator, value = assignment.groups()
            value = self._expression(value)
            return self._declare(name, value) if operator == ":=" else _set(self._operand(name), value)
        return "{{ " + self._expression(action) + " }}"

    def _open(self, keyword: str, pipeline: str) -> str:
        assignment = ASSIGNMENT.fullmatch(pipeline)
        value = self._expression(assignment[4] if assignment else pipeline)
        self._scopes.append(dict(self._scopes[-1]))
        self._ends.append("{% endfor %}" if keyword == "range" else "{% endif %}")
        tags = "{% if " + value + " %}"
        if keyword == "range":
            item = f"dot{len(self._ends)}"
            tags = "{% for " + item + " in " + value + " %}"
            value = item
        if keyword != "if":
            self._scopes[-1]["."] = value
        if assignment:
            tags += self._declare(assignment[2], value)
        if assignment and assignment[1]:
            tags += self._declare(assignment[1], "loop.index0")
        return tags

    def _declare(self, name: str, value: str) -> str:
        self._variables += 1
        self._scopes[-1][name] = f"variables.v{self._variables}"
        return _set(self._scopes[-1][name], value)

    def _expression(self, text: str) -> str:
        return self._pipeline(iter(WORD.findall(text)))

    def _pipeline(self, words: Iterator[str]) -> str:
        """Read commands up to a closing bracket. Each one's result is the last argument of the next."""
        piped: list[str] = []
        function = None
        arguments: list[str] = []
        for word in words:
            if word == ")":
                break
            if word == "|":
                piped = [_call(function, arguments + piped)]
                function = None
                arguments = []
            elif word == "(":
                arguments.append(self._pipeline(words))
            elif word[0].isalpha() and word not in ("true", "false", "nil"):
                function = word
            else:
                arguments.append(self._operand(word))
        return _call(function, arguments + piped)

    def _operand(self, word: str) -> str:
        if word[0] in "$.":
            name, _, fields = word.partition(".")
            if (name or ".") not in self._scopes[-1]:
                raise ValueError(f"{name} is not defined")
            if not re.fullmatch(r"([A-Za-z]\w*\.?)*", fields):
                raise ValueError(f"{word} is not a field")
            value = self._scopes[-1][name or "."]
            return f"{value}.{fields}" if fields else value
        if word[0] == "`":
            return json.dumps(word[1:-1], ensure_ascii=False)
        if not re.fullmatch(r'(?s)".*"|-?\d+|true|false|nil', word):
            raise ValueError(f"{word} is not a value")
        return "none" if word == "nil" else word


def _set(name: str, value: str) -> str:
    return "{% set " + name + " = " + value + " %}"


def _call(function: str | None, arguments: list[str]) -> str:
    match function, arguments:
        case None, [value]:
            return value
        case "and" | "or", [_, *_]:
            return "(" + f" {function} ".join(arguments) + ")"
        case "not", [value]:
            return f"(not {value})"
        case "eq", [value, *others]:
            return f"({value} in [{', '.join(others)}])"
        case str(), [left, right] if function in COMPARISONS:
            return f"({left} {COMPARISONS[function]} {right})"
        case "len", [value]:
            return f"({value} | length)"
        case "slice", [value, start, *stop]:
            return f"{value}[{start}:{''.join(stop)}]"
        case "index", [value, *keys]:
            return value + "".join(f"[{key}]" for key in keys)
        case "print", [_, *_]:
            return "(" + " ~ ".join(arguments) + ")"
        case "printf", [layout, *values]:
            return f"({layout} | replace('%v', '%s') | format({', '.join(values)}))"
        case "currentDate", _:
            return "strftime_now('%Y-%m-%d')"
        case _ if function in FOR_TOOLS:
            return "''"
    raise ValueError(f"it calls {function}" if function else "an action is not an expression")
