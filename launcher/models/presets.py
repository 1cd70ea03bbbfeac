"""How to talk to a model: what its store keeps, as Ollama's Modelfile does, and what the settings say."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from launcher.config import Settings, Tag, Task, tagged

REQUEST_FIELDS = [name for name in tagged(Tag.DEFAULTS) if name not in ("system_prompt", "truncate")]


@dataclass(frozen=True)
class Presets:
    place: str = ""  # where the store keeps them, for the plan
    is_for_chat: bool = False  # the store has a chat format for the model
    template: str | None = None  # that format in Jinja, if it can be had; without the first token
    system: str = ""  # for a chat that does not begin with a system message
    messages: tuple[Mapping[str, str], ...] = ()  # they go before those of every chat
    stops: tuple[str, ...] = ()
    defaults: Mapping[str, float] = field(default_factory=dict)  # for OpenAI's fields that a request omits
    context: int | None = None
    truncates: bool = False  # an input to embed or rerank that is too long
    from_settings: frozenset[str] = frozenset()  # those of `defaults` that every engine must follow

    def with_settings(self, settings: Settings, task: Task) -> "Presets":
        """These presets, with the user's settings over them."""
        if task != "generate":
            return replace(self, truncates=settings.truncate)
        given = {name: getattr(settings, name) for name in REQUEST_FIELDS}
        given = {name: value for name, value in given.items() if value is not None}
        system = self.system if settings.system_prompt is None else settings.system_prompt
        return replace(
            self, system=system, defaults={**self.defaults, **given}, from_settings=frozenset(given)
        )

    def describe(self) -> str:
        """List what is set, without the prompts themselves."""
        parts = ["a system prompt"] if self.system else []
        if self.messages:
            parts.append(f"{len(self.messages)} opening messages")
        if self.stops:
            parts.append(f"{len(self.stops)} stop strings")
        parts += [f"{name} {value:.10g}" for name, value in self.defaults.items()]
        if self.context:
            parts.append(f"context {self.context}")
        if self.truncates:
            parts.append("long inputs are truncated")
        return ", ".join(parts)
