from launcher.planning.recipes.preparation_tools import conversion_needs

__all__ = ["conversion_needs"]
