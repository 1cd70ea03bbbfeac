"""The settings of an engine that `serve tune` may vary."""

from collections.abc import Iterable
from dataclasses import dataclass

from launcher.backend.arguments import EngineArguments


@dataclass(frozen=True)
class Knob:
    """A flag of the engine that changes its speed, and not its answers. It is set as if given after `--`."""

    name: str  # for the user, such as "threads"
    flags: tuple[str, ...]  # its spellings, each of which takes a value; the first is written
    value: str  # what the setup runs with
    choices: tuple[str, ...]  # the values that are worth a try, likeliest first
    is_given: bool = False  # the user chose `value`, so a plan does not replace it

    @classmethod
    def of(
        cls,
        name: str,
        flags: tuple[str, ...],
        arguments: EngineArguments,
        default: object,
        choices: Iterable[object],
    ) -> "Knob":
        """The knob as the user's `arguments` set it, or else at its `default`, which is the first choice."""
        given = arguments.text(*flags)
        values = dict.fromkeys(map(str, (default, *choices)))
        return cls(name, flags, given or str(default), tuple(values), is_given=given is not None)


def thread_counts(cores: int) -> list[int]:
    """Fewer threads than cores often win: memory limits generation, and the gateway needs a core too."""
    counts = (cores, cores * 3 // 4, cores // 2, cores - 1, cores // 4)
    return list(dict.fromkeys(count for count in counts if count > 0))
