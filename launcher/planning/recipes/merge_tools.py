"""The environment that merges adapters."""

from launcher.backend import Environment, Job, Needs, PythonNeeds
from launcher.backend.python.pins import pins_of
from launcher.hardware.machine import Machine
from launcher.planning.recipes.pickle_converter import is_safe_torch
from launcher.units import MIB, parse_version

OLDEST_TRANSFORMERS, OLDEST_PEFT = (4, 57), (0, 21)


class MergeNeeds(PythonNeeds):
    """Any environment with torch and transformers will do. Failing that, the transformers engine's."""

    @property
    def summary(self) -> str:
        return f"{self.torch}, to merge the adapter"

    def pick(self, job: Job) -> Environment | None:
        usable = (
            found
            for found in job.environments
            if is_safe_torch(found.packages.get("torch", ""))
            and _has(found, "transformers", OLDEST_TRANSFORMERS)
            and "psutil" in found.packages
        )
        return min(usable, key=lambda found: not _has(found, "peft", OLDEST_PEFT), default=None)


def merge_needs(job: Job) -> tuple[Needs, ...]:
    """The Python to run; and peft, unless that has it.

    peft gets a small folder of its own, so that no engine is installed a second time for its sake.
    """
    python = MergeNeeds.for_tool(job, "transformers", ())
    if (found := python.pick(job)) and _has(found, "peft", OLDEST_PEFT):
        return (python,)
    pins = ("--no-deps", *pins_of("peft", Machine.python))
    return python, PythonNeeds("peft", pins, (), None, Machine.python, None, 20 * MIB, any_device=True)


def _has(environment: Environment, package: str, oldest: tuple[int, ...]) -> bool:
    return parse_version(environment.packages.get(package, "")) >= oldest
