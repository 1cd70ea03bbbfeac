"""What the stages must know of the llama-server that runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunningBuild:
    is_patched: bool
    guesses_end_tokens: bool  # it also ends a reply at tokens that it knows by name
    has_projector: bool
    parses_replies: bool  # the template's replies have a form that only the engine can take apart
    speculates: bool

    @property
    def reads_ids(self) -> bool:
        """Upstream takes only text once it has a projector."""
        return self.is_patched or not self.has_projector
