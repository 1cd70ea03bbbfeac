"""The table of causes, and the messages that the source raises them with."""

import ast
import errno
import re

import pytest
from support.commands import ROOT
from typer.main import get_command

from launcher.causes import CAUSES
from launcher.cli.main import app
from launcher.errors import StokerError, during

SOURCES = [
    path
    for folder in ("launcher", "backends")
    for path in (ROOT / folder).rglob("*.py")
    if "signatures" not in path.parts
]
COMMANDS = {
    name: {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    for name, command in get_command(app).commands.items()
}


def sentences(path):
    """The file's strings that read as sentences, without its docstrings and lists of words."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    strings = [
        n.value
        for n in nodes
        if isinstance(n, ast.Constant) and isinstance(n.value, str) and n not in docstrings
    ]
    strings = [text for text in strings if not text.startswith("\n    --")]
    return [text for text in strings if re.search(r"[a-z]{2,} [a-z-]{2,}|^Its? ", text)]


def test_fixes_name_only_commands_and_flags_that_exist():
    every_flag = {"--help"}.union(*COMMANDS.values())
    texts = [text for path in SOURCES for text in sentences(path)]
    texts += [cause.fix for cause in CAUSES.values()]
    unknown = []
    for text in texts:
        for name, rest in re.findall(r"`serve ([a-z]+)([^`]*)`", text):
            flags = re.findall(r"--[a-z-]+", rest)
            unknown += [(name, flag) for flag in flags if flag not in COMMANDS[name]]
        of_other_programs = r"`[^`]*`|container with --shm-size|uv tool install --python|curl .* --noproxy"
        outside_quotes = re.sub(of_other_programs, "", text)
        unknown += [
            flag for flag in re.findall(r" (--[a-z][a-z-]+)", outside_quotes) if flag not in every_flag
        ]
    assert unknown == []


def test_no_message_begins_with_it():
    assert [text for path in SOURCES for text in sentences(path) if re.match(r"Its? ", text)] == []


def test_every_cause_that_is_raised_is_in_the_table():
    calls = r'(?:StokerError\(|UnusableDtype\(|OtherDevice\(|predict_failure\(|Problem\(|cause(?:=| == ))\s*"([a-z-]+)"'
    raised = {cause for path in SOURCES for cause in re.findall(calls, path.read_text())}
    assert (len(raised) > 30, raised - CAUSES.keys()) == (True, set())


@pytest.mark.parametrize(
    ("cause", "phase", "scope"),
    [
        ("stalled", "start", "engine"),
        ("stalled", "install", "host"),
        ("stalled", "prepare", "host"),
        ("dependency-conflict", "install", "engine"),
        ("dependency-conflict", "download", "host"),
        ("weights-corrupt", "start", "model"),
        ("an-outside-backends-own", "start", "engine"),
    ],
)
def test_whose_fault_it_is_depends_on_the_phase(cause, phase, scope):
    with during("serve"), during(phase):
        error = StokerError(cause, "Something happened.")
    assert (error.phase, error.scope, StokerError(cause, "Later.").phase) == (phase, scope, "plan")


def test_an_os_error_gets_a_cause_a_fix_and_the_phase():
    with pytest.raises(StokerError) as raised, during("prepare"):
        raise OSError(errno.ENOSPC, "No space left on device", "/data/x")
    assert raised.value.to_json()["error"] == {
        "cause": "disk-full",
        "message": "No space left on device (/data/x).",
        "fix": CAUSES["disk-full"].fix,
        "phase": "prepare",
        "commands": [],
    }
