"""What a client needs of a model, and the refusals of a model that lacks it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.errors import StokerError

if TYPE_CHECKING:
    from launcher.planning.plan import Facts


@dataclass(frozen=True)
class Requirements:
    client: str  # its name, for messages
    command: str  # the words after `serve` that run it
    calls_tools: bool = False
    least_context: int = 0  # its own prompt, a reply, and room to work
    wanted_context: int = 0  # what a new server gets, if the model and the memory allow it
    about_tools: str = ""  # added to the fix for a model that cannot call them

    def objection(
        self, name: str, task: str | None = None, context: int | None = None, calls_tools: bool | None = None
    ) -> StokerError | None:
        """Why a model does not do. What is None is not known, and is no objection."""
        if task not in (None, "generate"):
            message = f"The task of {name} is to {task}, and {self.client} needs a model that generates."
            return StokerError("model-unsuitable", message, "Choose a chat model. `serve list` shows yours.")
        if self.calls_tools and calls_tools is False:
            message = f"{name} cannot call tools, so it cannot work as a coding agent."
            fix = (
                f"Choose a model that can, such as Qwen/Qwen3-8B, or give --chat-template. {self.about_tools}"
            )
            return StokerError("model-unsuitable", message, fix.strip())
        if context is not None and context < self.least_context:
            message = (
                f"{name} has a context of {context} tokens, and {self.client} needs {self.least_context}."
            )
            fix = (
                f"Serve it with --context {self.least_context} or more, or choose a model with a longer one."
            )
            return StokerError("model-unsuitable", message, fix)
        return None

    def check(
        self, name: str, task: str | None = None, context: int | None = None, calls_tools: bool | None = None
    ) -> None:
        if error := self.objection(name, task, context, calls_tools):
            raise error

    def check_files(self, facts: "Facts") -> None:
        """Refuse a model that no plan can make suitable."""
        model = facts.models[0]
        self.check(facts.name, model.task, facts.settings.context or model.shape.context, model.shows_tools)
