"""Reads what Ollama keeps of a Modelfile: the chat format, system prompt, messages and parameters."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from launcher.chat_formats.reasoning_parser import KNOWN_MARKERS
from launcher.models.presets import Presets
from launcher.models.templates.go_template import to_jinja

PLACE = "Ollama's Modelfile"
TEXT_LAYERS = ("config", "template", "prompt", "system", "params", "messages")  # prompt: an older template
# Ollama's parameters: OpenAI's field for each, and the values that it takes.
PARAMETERS = {
    "temperature": ("temperature", 0, 100),
    "top_p": ("top_p", 1e-6, 1),
    "top_k": ("top_k", 0, 2**31 - 1),
    "min_p": ("min_p", 0, 1),
    "repeat_penalty": ("repetition_penalty", 0.01, 100),
    "presence_penalty": ("presence_penalty", -2, 2),
    "frequency_penalty": ("frequency_penalty", -2, 2),
    "seed": ("seed", 0, 2**31 - 1),
    "num_predict": ("max_tokens", 1, 2**31 - 1),
}
WHOLE_NUMBERS = ("top_k", "seed", "num_predict")
# The Hub makes a stop string of each marker in a template. These would end a reply before its answer.
REASONING_MARKERS = {text for markers in KNOWN_MARKERS for text in (markers.opener, markers.closer)}
NO_FORMAT = re.compile(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\})?\s*")  # as Ollama gives a base model


@dataclass(frozen=True)
class Modelfile:
    presets: Presets
    unused: tuple[str, ...]  # the names of the parameters that are not applied


def read_modelfile(layers: Mapping[str, str]) -> Modelfile:
    """`layers` has the text of some of `TEXT_LAYERS`. One of the wrong form raises a built-in error."""
    parameters = dict(json.loads(layers.get("params", "{}")) or {})
    listed_stops = list(filter(None, map(str, parameters.pop("stop", None) or ())))
    stops = tuple(stop for stop in listed_stops if stop.strip() not in REASONING_MARKERS)
    unused_stops = [f"stop {stop.strip()}" for stop in listed_stops if stop not in stops]
    context = int(parameters.pop("num_ctx", 0))
    defaults = _take_defaults(parameters)
    listed = json.loads(layers.get("messages", "[]")) or ()
    messages = tuple({"role": str(each["role"]), "content": str(each.get("content", ""))} for each in listed)

    source = layers.get("template") or layers.get("prompt") or ""
    has_renderer = bool(json.loads(layers.get("config", "{}")).get("renderer"))  # It is Go code in Ollama.
    is_for_chat = not NO_FORMAT.fullmatch(source) and not _only_fills_gaps(source)
    template = None
    if is_for_chat and not has_renderer:
        with suppress(ValueError):
            template = to_jinja(source)
    presets = Presets(
        PLACE,
        is_for_chat or has_renderer,
        template,
        layers.get("system", ""),
        messages,
        stops,
        defaults,
        context if context > 0 else None,
    )
    return Modelfile(presets, (*parameters, *unused_stops))


def _take_defaults(parameters: dict[str, Any]) -> dict[str, float]:
    """Take out the parameters that a request has too."""
    defaults = {}
    for name, (field, least, most) in PARAMETERS.items():
        value = parameters.get(name)
        if name in WHOLE_NUMBERS and value == -1:  # no limit, or at random
            del parameters[name]
        elif isinstance(value, int | float) and least <= value <= most:
            defaults[field] = int(value) if name in WHOLE_NUMBERS else value
            del parameters[name]
    return defaults


def _only_fills_gaps(source: str) -> bool:
    """Whether it is a code model's template, which has a prompt and a suffix but no roles."""
    return ".Suffix" in source and not re.search(r"\.(Messages|System|Response)\b", source)
