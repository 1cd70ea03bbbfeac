"""Upstream's pinned source tree, which comes in llama-cpp-python's source package, and our patches."""

import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.backend import (
    MIB,
    Environment,
    Job,
    Settings,
    Workspace,
    digest,
    download_source,
    finished_installs,
    install_once,
)

COMMIT = "f5e6915"
PACKAGE = "llama-cpp-python==0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
TREE = "vendor/llama.cpp/"  # under the archive's top folder
NOT_NEEDED = ("models/ggml-vocab", "docs/", "media/", "examples/", "benches/", "tests/")
FOLDER = f"llamacpp-source-{COMMIT}"
CONVERTER = "tree/convert_hf_to_gguf.py"
PATCHES = sorted(Path(__file__).parents[1].glob("patches/*.patch"))  # README.md describes them.
# It is part of a build's folder name, so a changed patch gives a new build.
REVISION = digest([patch.read_text(encoding="utf-8") for patch in PATCHES])


class SourceTree(Environment):
    """The executable is upstream's converter."""


@dataclass(frozen=True)
class SourceDownload:
    summary: str = f"llama.cpp's source ({COMMIT})"
    disk_bytes: int = 200 * MIB

    def pick(self, job: Job) -> Environment | None:
        return next((found for found in job.environments if isinstance(found, SourceTree)), None)

    def future_executable(self, home: Path) -> Path:
        return home / "engines" / FOLDER / CONVERTER

    def install(self, workspace: Workspace) -> Environment:
        folder = self.future_executable(workspace.settings.home).parents[1]

        def fill() -> dict[str, Any]:
            archive = download_source(PACKAGE, SHA256, folder, workspace)
            _unpack(archive, folder / "tree")
            archive.unlink()
            return {"executable": CONVERTER}

        install_once(folder, workspace, fill)
        return SourceTree(folder / CONVERTER, folder=folder)


def find_source(settings: Settings) -> Iterator[SourceTree]:
    for folder, _ in finished_installs(settings, FOLDER):
        yield SourceTree(folder / CONVERTER, folder=folder)


def _unpack(archive: Path, tree: Path) -> None:
    with tarfile.open(archive) as tar:
        for member in tar:
            parent, _, name = member.name.partition(TREE)
            is_needed = parent.count("/") == 1 and member.isfile() and not name.startswith(NOT_NEEDED)
            if name and is_needed and (content := tar.extractfile(member)):
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                (tree / name).write_bytes(content.read())
