"""Functions for the tools that a client names only by their type, since hosted models are trained on them."""

from launcher.backend.api import Json
from launcher.gateway.dialects.client_tools import object_schema


def _field(kind: str, description: str, **more: object) -> Json:
    return {"type": kind, "description": description, **more}


def _function(description: str, properties: Json, *required: str) -> Json:
    return {"description": description, "parameters": object_schema(properties, *required)}


STRINGS = {"type": "string"}
TIMEOUT = _field("integer", "The time limit, in milliseconds.")
EDITS = ["view", "create", "str_replace", "insert"]
EDIT_FIELDS = {
    "path": _field("string", "The file or folder."),
    "view_range": _field("array", "view: the first and the last line, from 1.", items={"type": "integer"}),
    "file_text": _field("string", "create: the whole text of the file."),
    "old_str": _field("string", "str_replace: text that occurs exactly once in the file."),
    "new_str": _field("string", "str_replace: the text to put in its place."),
    "insert_line": _field("integer", "insert: the line after which to insert; 0 is the start."),
    "insert_text": _field("string", "insert: the text to insert."),
}

# By type, without its date.
ANTHROPIC = {
    "bash": _function(
        "Run a command in a bash session that lasts from call to call.",
        {
            "command": _field("string", "The command to run."),
            "restart": _field("boolean", "Start a new session instead."),
        },
    ),
    "text_editor": _function(
        "View, create and edit text files.",
        {"command": _field("string", "What to do.", enum=EDITS), **EDIT_FIELDS},
        "command",
        "path",
    ),
    "memory": _function(
        "Keep notes from one conversation to the next, as files in the folder /memories.",
        {
            "command": _field("string", "What to do.", enum=[*EDITS, "delete", "rename"]),
            **EDIT_FIELDS,
            "old_path": _field("string", "rename: the present path."),
            "new_path": _field("string", "rename: the new path."),
        },
        "command",
    ),
}

RESPONSES = {
    "local_shell": _function(
        "Run a program on the user's machine.",
        {
            "command": _field("array", "The program and its arguments.", items=STRINGS),
            "working_directory": _field("string", "The folder to run it in."),
            "timeout_ms": TIMEOUT,
        },
        "command",
    ),
    "shell": _function(
        "Run shell commands on the user's machine.",
        {
            "commands": _field("array", "Command lines, to run in order.", items=STRINGS),
            "timeout_ms": TIMEOUT,
        },
        "commands",
    ),
    "apply_patch": _function(
        "Create, update or delete one file.",
        {
            "type": _field("string", "What to do.", enum=["create_file", "update_file", "delete_file"]),
            "path": _field("string", "The file."),
            "diff": _field(
                "string",
                "create_file: every line, after a +. update_file: hunks that each start with a line @@, "
                "whose lines start with a space to keep, - to remove or + to add.",
            ),
        },
        "type",
        "path",
    ),
    "tool_search": _function(
        "Search for more tools.", {"query": _field("string", "What the tool should do.")}, "query"
    ),
}
