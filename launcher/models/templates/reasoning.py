"""Whether and how a model thinks before it answers, as its chat template shows."""

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from launcher.chat_formats.reasoning_parser import THINK, Markers, markers_of
from launcher.models.templates.rendering import sample_prompt, variables_read

SWITCHES = ("enable_thinking", "thinking")
EFFORT = "reasoning_effort"
USUAL_EFFORTS = ("low", "medium", "high")
# For each effort that a client may name, the values to try in a template, best first.
NEAREST_EFFORTS = {
    "none": ("none", "no_think"),
    "minimal": ("minimal", "low"),
    "low": ("low", "medium", "high"),
    "medium": ("medium", "high"),
    "high": ("high",),
    "xhigh": ("xhigh", "max", "high"),
    "max": ("max", "xhigh", "high"),
}
COMMAND = "/no_think"


@dataclass(frozen=True)
class Reasoning:
    markers: Markers | None = None  # around the thought
    switches: tuple[str, ...] = ()  # that the template reads
    efforts: Mapping[str, str] = field(default_factory=dict)  # from a client's word to the template's
    opened_by: frozenset[bool | str | None] = frozenset()  # settings with which the prompt opens a thought
    is_off_by_default: bool = False
    reads_command: bool = False  # a message can turn thinking off

    @property
    def is_compulsory(self) -> bool:
        return not self.switches and "none" not in self.efforts and bool(self.opened_by or self.efforts)

    @property
    def is_always_open(self) -> bool:
        """Whether every reply begins inside a reasoning block."""
        return self.is_compulsory and None in self.opened_by

    def is_opened(self, variables: Mapping[str, Any], messages: Iterable[Mapping[str, Any]]) -> bool:
        """Whether the prompt for these template variables and messages ends inside a reasoning block."""
        if self.reads_command and any(COMMAND in str(message.get("content")) for message in messages):
            return False
        for name in self.switches:
            if name in variables:
                return bool(variables[name]) in self.opened_by
        effort = variables.get(EFFORT)
        return (effort if effort in self.efforts.values() else None) in self.opened_by


def _nearest_efforts(accepted: Container[object]) -> dict[str, str]:
    """For each effort that a client may name, the nearest of the accepted values."""
    nearest: dict[str, str] = {}
    for effort, values in NEAREST_EFFORTS.items():
        for value in values:
            if value in accepted:
                nearest.setdefault(effort, value)
    return nearest


# What is sent to an attached engine, whose template we do not see.
UNKNOWN_REASONING = Reasoning(THINK, SWITCHES, _nearest_efforts(USUAL_EFFORTS))


def read_reasoning(template: str | None) -> Reasoning:
    if not template or not any(word in template.lower() for word in ("think", "thought", EFFORT)):
        return Reasoning()
    read = variables_read(template)
    markers = markers_of(template)
    switches = tuple(name for name in SWITCHES if name in read)
    prompts: dict[bool | str | None, str] = {None: sample_prompt(template, {})}
    if switches:
        prompts |= {state: sample_prompt(template, dict.fromkeys(switches, state)) for state in (True, False)}
    if EFFORT in read:
        for value in set(chain(*NEAREST_EFFORTS.values())):
            if value in USUAL_EFFORTS or re.search(f"[\"']{value}[\"']", template):
                prompts[value] = sample_prompt(template, {EFFORT: value})
    return Reasoning(
        markers,
        switches,
        efforts=_nearest_efforts([key for key, prompt in prompts.items() if prompt]),
        opened_by=frozenset(key for key, prompt in prompts.items() if markers and markers.is_open(prompt)),
        is_off_by_default=prompts[None] == prompts.get(False) != prompts.get(True),
        reads_command=COMMAND in template,
    )
