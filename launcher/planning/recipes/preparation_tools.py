"""The Python environments that convert pickles and merge adapters."""

from collections.abc import Collection, Mapping
from typing import ClassVar

from launcher.backend import MIB, Environment, Job, Machine, Needs, PythonNeeds, Version, pins_of
from launcher.planning.recipes.recipe import Recipe
from launcher.units import parse_version

SAFE_TORCH = {"torch": (2, 6)}  # before it, `weights_only` could be made to run code (CVE-2025-32434)
PEFT = {"peft": (0, 21)}


class PickleTool(PythonNeeds):
    """Any environment with the `oldest` packages will do. Failing that, one is installed for the CPU."""

    purpose: ClassVar[str] = "convert the pickle"
    oldest: ClassVar[Mapping[str, Version]] = {**SAFE_TORCH, "safetensors": (), "numpy": ()}
    preferred: ClassVar[Mapping[str, Version]] = {}  # an environment that has these too comes first

    @property
    def summary(self) -> str:
        return f"{self.torch}, to {self.purpose}"

    def pick(self, job: Job) -> Environment | None:
        usable = (found for found in job.environments if _has(found.packages, self.oldest))
        return min(usable, key=lambda found: not _has(found.packages, self.preferred), default=None)


class MergeTool(PickleTool):
    purpose = "merge the adapter"
    oldest: ClassVar[Mapping[str, Version]] = {**SAFE_TORCH, "transformers": (4, 57), "psutil": ()}
    preferred = PEFT


def conversion_needs(job: Job) -> Needs:
    return PickleTool.for_tool(job, "transformers", ())


def merge_needs(job: Job) -> tuple[Needs, ...]:
    """The Python to run; and, unless that has it, peft in a small folder of its own."""
    python = MergeTool.for_tool(job, "transformers", ())
    found = python.pick(job)
    if found and _has(found.packages, PEFT):
        return (python,)
    pins = ("--no-deps", *pins_of("peft", Machine.python))
    return python, PythonNeeds("peft", pins, (), None, Machine.python, None, 20 * MIB, any_device=True)


def missing_tools(job: Job, recipes: Collection[Recipe], installing: Collection[Needs]) -> list[Needs]:
    """The tools to install for these recipes, if the engines that are `installing` anyway are not enough."""
    wanted: tuple[Needs, ...] = ()
    if any(recipe.merge_dtype for recipe in recipes):
        wanted = merge_needs(job)
    elif any(recipe.unpickle for recipe in recipes):
        wanted = (conversion_needs(job),)
    torches = [needs.torch for needs in installing if isinstance(needs, PythonNeeds) and needs.torch]
    if any(_has({"torch": torch.version}, SAFE_TORCH) for torch in torches):
        wanted = wanted[1:]
    return [needs for needs in wanted if not needs.pick(job)]


def _has(packages: Mapping[str, str], oldest: Mapping[str, Version]) -> bool:
    return all(name in packages and parse_version(packages[name]) >= oldest[name] for name in oldest)
