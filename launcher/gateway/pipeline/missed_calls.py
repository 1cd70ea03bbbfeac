"""Finds the tool calls that an engine's parser has left in the text of a whole reply.

vLLM's parser gives up on a call whose arguments quote the marker that ends a call.
"""

from launcher.backend.api import Delta, Request
from launcher.chat_formats.tool_formats import ToolFormat
from launcher.chat_formats.tool_parser import ToolCallParser, is_json, join_calls


def find_missed_calls(reply: Delta, request: Request, tool_format: ToolFormat | None) -> None:
    """Move calls from the reply's text to its calls, if all of them are complete."""
    if tool_format is None or reply.calls or reply.finish_reason != "stop":
        return
    if not request.offers_tools or request.has_constraint:  # A constrained answer may quote a call.
        return
    functions = [tool["function"] for tool in request.fields["tools"]]
    schemas = {function["name"]: function.get("parameters") or {} for function in functions}
    parser = ToolCallParser(tool_format, schemas, request.fields.get("parallel_tool_calls", True))
    prose, pieces = parser.add(reply.text)
    rest, last_pieces = parser.finish()
    calls = join_calls(pieces + last_pieces)
    if calls and all(is_json(call["function"]["arguments"]) for call in calls):
        reply.text = (prose + rest).rstrip()
        reply.calls = [{**call, "index": index} for index, call in enumerate(calls)]
