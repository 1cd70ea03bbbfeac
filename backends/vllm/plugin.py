"""Installs `stoker_vllm` for one start, without a change to vLLM's environment."""

import shutil
from pathlib import Path

from launcher.backend import Site

MODULE = "stoker_vllm"


def install(site: Site) -> None:
    """Write it into the folder in which vLLM starts. `python -m` looks for packages there."""
    shutil.copy(Path(__file__).with_name(f"{MODULE}.py"), site.scratch)
    metadata = site.scratch / f"{MODULE}-1.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text(f"Name: {MODULE}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.general_plugins]\nstoker = {MODULE}:register\n")
