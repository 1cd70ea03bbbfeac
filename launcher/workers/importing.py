"""Imports a backend's worker without the backend, whose `__init__.py` needs all of Stoker."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

PACKAGE = "stoker_backend"  # The worker's top package gets this name, so it cannot shadow an engine's.


class BarePackageFinder:
    """Finds each package under `root` as a namespace package, so that no `__init__.py` is run."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        top, *parts = name.split(".")
        folder = self._root.joinpath(*parts)
        is_package = not parts or (folder / "__init__.py").exists()
        if top != PACKAGE or not is_package:
            return None
        spec = ModuleSpec(name, loader=None)
        spec.submodule_search_locations = [str(folder)]
        return spec


def package_root(file: Path) -> Path:
    """The folder of the top package that holds a file, or else the file's own folder."""
    root = file.parent
    while root != root.parent and (root.parent / "__init__.py").exists():
        root = root.parent
    return root


def import_worker(worker: str) -> ModuleType:
    """Import a module of `launcher.workers` by its name, or any other by its absolute path."""
    file = Path(worker)
    if not file.is_absolute():
        return importlib.import_module(f"launcher.workers.{worker}")
    root = package_root(file)
    sys.meta_path.insert(0, BarePackageFinder(root))
    return importlib.import_module(".".join([PACKAGE, *file.relative_to(root).with_suffix("").parts]))
