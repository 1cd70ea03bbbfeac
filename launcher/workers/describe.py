"""Lists the packages of this environment and the device that its torch is for, without importing them."""

import importlib.util
import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


def describe() -> dict[str, Any]:
    packages = {}
    for folder in reversed(sys.path):  # Folder names are enough, and far quicker than importlib.metadata.
        with suppress(OSError):
            for name in os.listdir(folder):
                if found := re.fullmatch(r"([^-]+)-([^-]+)(-py.*)?\.(dist|egg)-info", name):
                    packages[re.sub(r"[._]+", "-", found[1]).lower()] = found[2]
    packages["python"] = "{}.{}".format(*sys.version_info)

    spec = importlib.util.find_spec("torch")
    version_file = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    source = version_file.read_text() if version_file and version_file.exists() else ""
    built = dict(re.findall(r"^(cuda|hip)\b.*= ['\"]([\d.]+)", source, re.M))
    kinds = {
        "npu": "torch-npu" in packages,
        "rocm": "hip" in built,
        "cuda": "cuda" in built,
        "mps": sys.platform == "darwin",
    }
    return {
        "packages": packages,
        "accelerator": next((kind for kind, present in kinds.items() if present), "cpu"),
        "cuda": [int(part) for part in re.findall(r"\d+", built.get("cuda", ""))],
    }


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("it is older than 3.10")
    print(json.dumps(describe()))
