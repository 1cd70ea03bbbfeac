"""What must be installed to carry out recipes, besides an engine and its converter."""

from collections.abc import Collection

from launcher.backend import Job, Needs
from launcher.planning.recipes.merge_tools import merge_needs
from launcher.planning.recipes.pickle_converter import brings_converter, conversion_needs
from launcher.planning.recipes.recipe import Recipe


def missing_tools(job: Job, recipes: Collection[Recipe], installing: Collection[Needs]) -> list[Needs]:
    """An engine that is `installing` anyway may bring the torch that they run on."""
    if any(recipe.merge_dtype for recipe in recipes):
        python, *others = merge_needs(job)
    elif any(recipe.unpickle for recipe in recipes):
        python, others = conversion_needs(job), []
    else:
        return []
    wanted = others if any(map(brings_converter, installing)) else [python, *others]
    return [needs for needs in wanted if not needs.pick(job)]
