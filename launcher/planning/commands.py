"""Writes the `serve` command that leads to some settings."""

import re
import shlex
from collections.abc import Sequence

from launcher.config import Settings, Tag, tagged
from launcher.flags import options

SECRET = re.compile(r"(--[\w-]*(?:api.?keys?|(?:hf|auth).token|secret|password)[ =])(?:'[^']*'|\S)+")


def command_line(model: str | Sequence[str], settings: Settings) -> str:
    models = [model] if isinstance(model, str) else model
    flags = settings.flags()
    verb = ["run"] if models and models[0].isalpha() else []  # A bare word may be a command's name.
    if settings.profile or (settings.nodes > 1 and settings.node_rank is None):
        verb = ["plan"]
        for_serving = set(tagged(Tag.SERVING, Tag.DEADLINE)) - {"on_demand"}
        flags = {name: value for name, value in flags.items() if name not in for_serving}
    engine_args = ("--", *settings.engine_args) if settings.engine_args else ()
    return SECRET.sub(r"\1SECRET", shlex.join(["serve", *verb, *models, *options(**flags), *engine_args]))
