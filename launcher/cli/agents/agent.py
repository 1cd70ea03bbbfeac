"""What `serve launch` knows of one coding agent."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

LONGEST_REPLY = 16384
TIMEOUT_SECONDS = 3600  # A CPU may take far longer over a prompt than an agent's default allows.


@dataclass(frozen=True)
class Endpoint:
    """What an agent is told."""

    url: str  # without a path
    key: str = field(repr=False)  # never empty, or the agent would send one of the user's
    model: str
    context: int
    takes_images: bool

    @property
    def reply_tokens(self) -> int:
        """The part of the context that an agent should keep free for a reply."""
        return min(self.context // 8, LONGEST_REPLY)


@dataclass(frozen=True)
class AgentSetup:
    arguments: Sequence[str] = ()  # They come before the user's, and hold no key.
    variables: Mapping[str, str | None] = field(default_factory=dict, repr=False)  # None removes one.
    note: str | None = None  # for the user


@dataclass(frozen=True)
class Agent:
    title: str
    install: str  # the command that installs it
    least_context: int  # its own prompt, a reply, and room to work
    wanted_context: int
    set_up: Callable[[Endpoint, Path], AgentSetup]  # may write into the folder, a private temporary one
    uses_tools: bool = True
