"""Fetching the files that a plan needs into the standard Hub cache.

The transfer runs as a child process (this module), so that it can be stopped at any moment.
"""

import json
import sys
from typing import Any

from launcher.errors import StokerError, during
from launcher.files import write_atomically
from launcher.models.model import Origin
from launcher.process.kept import python_module
from launcher.process.task import run_task
from launcher.units import KIB, size
from launcher.workers.messages import send
from launcher.workspace import Workspace

PARALLEL_FILES = 4


@during("download")
def download(origin: Origin, workspace: Workspace) -> None:
    if not origin.missing:
        return
    request = {"repo": origin.repo, "commit": origin.commit, "files": origin.missing}
    command = [*python_module(__name__), json.dumps(request)]
    title = f"Downloading {origin.name} ({size(origin.download_bytes)})"
    # Our own lock first: a wait for the Hub client's lock would look like a stalled transfer.
    with (
        workspace.lock(
            workspace.folder("locks") / f"download-{origin.identity}", f"downloading {origin.name}"
        ),
        workspace.reporter.stage("download", title, origin.download_bytes) as stage,
    ):
        run_task(command, workspace, stage, cause="hub-unreachable", env={"HF_HUB_DISABLE_TELEMETRY": "1"})
    if origin.revision and origin.commit and origin.revision != origin.commit:
        # The Hub's client records a branch only when asked for it by name, and we ask for the commit.
        ref = origin.folder.parents[1] / "refs" / origin.revision
        ref.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(ref, origin.commit)


def _fetch(repo: str, commit: str, files: list[str]) -> None:
    from concurrent.futures import ThreadPoolExecutor

    from huggingface_hub import constants, hf_hub_download
    from huggingface_hub.utils.tqdm import tqdm

    from launcher.models.hub import hub_errors

    constants.DOWNLOAD_CHUNK_SIZE = 256 * KIB  # At the default 10 MiB, a slow line looks like a dead one.

    class Progress(tqdm):
        def __init__(self, *_: Any, initial: int = 0, **__: Any) -> None:
            super().__init__(disable=True)  # type: ignore[no-untyped-call]
            self.update(initial)

        def update(self, n: float | None = 1) -> None:
            send(advance=int(n or 0))

    def fetch(name: str) -> None:
        with hub_errors(repo, commit):
            hf_hub_download(repo, name, revision=commit, tqdm_class=Progress)

    # Small files first: a snapshot that has its weights then has everything, even after an interruption.
    weights = [name for name in files if name.endswith((".safetensors", ".bin", ".pt", ".pth", ".gguf"))]
    with ThreadPoolExecutor(PARALLEL_FILES) as pool:
        list(pool.map(fetch, [name for name in files if name not in weights]))
        list(pool.map(fetch, weights))


if __name__ == "__main__":
    try:
        with during("download"):
            _fetch(**json.loads(sys.argv[1]))
    except StokerError as failure:
        send(error=failure.to_json()["error"])
        sys.exit(1)
