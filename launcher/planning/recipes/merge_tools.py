from launcher.planning.recipes.preparation_tools import merge_needs

__all__ = ["merge_needs"]
