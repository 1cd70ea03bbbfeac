"""Reads the first word of a command line: a command, another program's word for one, or a model."""

import os
from collections.abc import Collection
from difflib import get_close_matches

from launcher.errors import suggest, usage_error

OWN_OPTIONS = ("--help", "-h", "--version", "--install-completion", "--show-completion")
SYNONYMS = {"ls": "list", "status": "ps"}
START = "`serve MODEL` serves one model, and `serve --on-demand` every model on this machine."
NAMED_SETTINGS = "A [[models]] table in the settings file gives a model another `name`, and its own settings."
REMOVE = "`serve rm MODEL` removes a model."
LOG_IN = "Stoker has no accounts. For a gated model, set HF_TOKEN or run `hf auth login`."
# The commands of Ollama and LM Studio that we lack, and what to do instead.
POINTERS = {
    **dict.fromkeys(("serve", "server", "start"), START),
    **dict.fromkeys(("show", "info"), "`serve plan MODEL` describes a model, and how it would run."),
    **dict.fromkeys(("create", "cp", "copy"), NAMED_SETTINGS),
    **dict.fromkeys(("remove", "delete"), REMOVE),
    **dict.fromkeys(("get", "download"), "`serve pull MODEL` downloads a model."),
    **dict.fromkeys(("signin", "signout", "login", "logout"), LOG_IN),
    "push": "`serve prepare MODEL --out DIR` writes a folder, which `hf upload` can publish.",
    "models": "`serve list` lists the models on this machine.",
    "import": "`serve PATH` serves a folder or a GGUF file where it is.",
}


def with_command(arguments: list[str], commands: Collection[str]) -> list[str]:
    """The arguments, beginning with a command. A first word that is not a command is a model."""
    first, *rest = arguments
    if first in OWN_OPTIONS:
        return arguments
    if first == "--json" and rest and rest[0] in (*commands, *SYNONYMS):
        return with_command([*rest, first], commands)
    if first == "help":
        return [*_topic(rest, commands), "--help"]
    command = SYNONYMS.get(first, first)
    if command in commands:
        return [command, *rest]
    if first.isalpha() and not os.path.isdir(first):
        _refuse_command_word(first, commands)
    return ["run", *arguments]


def _topic(words: list[str], commands: Collection[str]) -> list[str]:
    """The command that `serve help` is asked about, if there is one."""
    if not words or words[0].startswith("-") or words[0] == "help":
        return []
    command = SYNONYMS.get(words[0], words[0])
    if command not in commands:
        raise usage_error(f"{command} is not a command.", POINTERS.get(command) or suggest(command, commands))
    return [command]


def _refuse_command_word(word: str, commands: Collection[str]) -> None:
    fix = POINTERS.get(word.lower())
    meant = get_close_matches(word.lower(), [*commands, *SYNONYMS, "help"], 1, 0.75)
    if meant and not fix and not os.path.exists(word):
        fix = f"Did you mean {meant[0]}?"
    if fix:
        raise usage_error(f"{word} is not a command.", f"{fix} For a model, write: serve run {word}")
