"""The merge worker: a base, an adapter and the steps in, safetensors out."""

import gc
import json
import os
import sys
from pathlib import Path


def main(arguments: list[str]) -> None:
    """Run a JSON job file: the arguments of `merge`, and the `libraries` to import peft from."""
    job = json.loads(Path(arguments[0]).read_bytes())
    sys.path[:0] = job.pop("libraries")
    gc.disable()  # It would spend a fifth of the imports' time looking for garbage.
    from .merged_tensors import merge

    gc.freeze()  # Or each collection would search all of transformers.
    gc.enable()
    merge(**job)
    os._exit(0)
