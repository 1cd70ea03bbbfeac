"""What a store keeps beside a model about how to talk to it, as Ollama does with a Modelfile."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Presets:
    place: str = ""  # where they are kept, for the plan
    is_for_chat: bool = False  # the store has a chat format for the model
    template: str | None = None  # that format in Jinja, if it can be had; without the first token
    system: str = ""  # for a chat that does not begin with a system message
    messages: tuple[Mapping[str, str], ...] = ()  # they go before those of every chat
    stops: tuple[str, ...] = ()
    defaults: Mapping[str, float] = field(default_factory=dict)  # for OpenAI's fields that a request omits
    context: int | None = None

    def describe(self) -> str:
        """List what is set, without the prompts themselves."""
        parts = ["a system prompt"] if self.system else []
        if self.messages:
            parts.append(f"{len(self.messages)} opening messages")
        if self.stops:
            parts.append(f"{len(self.stops)} stop strings")
        parts += [f"{name} {value:g}" for name, value in self.defaults.items()]
        if self.context:
            parts.append(f"context {self.context}")
        return ", ".join(parts)
