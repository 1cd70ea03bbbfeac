"""`python path/to/workers WORKER ARGS...` runs a module of this package by name, or any other by its path."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

folder = Path(__file__).parent
# None of our folders is on the path, so neither our files nor our dependencies can shadow the engine's.
sys.path = [entry for entry in sys.path if Path(entry) != folder]
sys.modules["launcher"] = ModuleType("launcher")
sys.modules["launcher"].__path__ = [str(folder.parent)]

importlib.import_module("launcher.workers.importing").import_worker(sys.argv[1]).main(sys.argv[2:])
