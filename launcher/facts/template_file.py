"""Reads the file that --chat-template names, and checks that it renders."""

import os
import re

from launcher.config import Settings
from launcher.errors import usage_error
from launcher.files import read_user_text
from launcher.models.model import ChatTemplate
from launcher.models.templates.rendering import why_not_rendered
from launcher.units import MIB, size

LIMIT = MIB
ENGINE_FLAG = re.compile(r"--chat[-_]template([-_]file)?(=.*)?", re.S)
JSON_START = re.compile(r'\s*\{\s*"')  # A template inside JSON may render, with its quotes and escapes.
GO_FIELD = re.compile(r"\{\{-? *(if |range )?\.[A-Z]")
FIX = "Give a Jinja template that lays out `messages`, such as a model's chat_template.jinja."


def read_template_file(settings: Settings) -> ChatTemplate | None:
    if not (path := settings.chat_template):
        return None
    if any(map(ENGINE_FLAG.fullmatch, settings.engine_args)):
        raise usage_error("A chat template is given both before and after `--`.", "Give only one.")
    if os.path.isfile(path) and path.stat().st_size > LIMIT:
        raise usage_error(f"The chat template {path} is over the limit of {size(LIMIT)}.", FIX)
    jinja = read_user_text(path, "chat template")
    if not jinja.strip():
        raise usage_error(f"The chat template {path} is empty.", FIX)
    if JSON_START.match(jinja):
        fix = "Save the text of its chat_template in a file of its own."
        raise usage_error(f"The chat template {path} is JSON, not Jinja.", fix)
    if not settings.force and (why := why_not_rendered(jinja)):
        fix = f"This looks like one of Ollama's Go templates. {FIX}" if GO_FIELD.search(jinja) else FIX
        raise usage_error(f"The chat template {path} cannot render one user message: {why}.", fix)
    return ChatTemplate(path.name, jinja, (), "--chat-template names it")
