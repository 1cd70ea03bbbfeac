"""Downloads the files that a plan needs, from any remote store. transfer.py moves the bytes."""

import time
from collections.abc import Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.errors import StokerError, during
from launcher.models.contradictions import require_matching_tokenizer
from launcher.models.model import Model
from launcher.models.model_files import ModelFiles
from launcher.models.origin import Origin, Snapshot
from launcher.process.task import run_task
from launcher.provisioning import verified
from launcher.provisioning.transfer import transfer_command
from launcher.stores.download_cache import PartialFile
from launcher.stores.table import store_of
from launcher.units import size
from launcher.workspace import Workspace, in_use

WATCH_SECONDS = 3  # to measure the speed of a download


@during("download")
def download(
    origin: Origin, names: Collection[str], title: str, workspace: Workspace, again: bool = False
) -> None:
    """Download these files. Each appears only once it has its checksum. `again` replaces cached ones."""
    snapshot = origin.snapshot
    assert snapshot is not None
    if workspace.settings.offline:
        message = f"Some files of {origin.name} are not on this machine, and --offline forbids a download."
        raise StokerError("hub-unreachable", message, "Run it once without --offline.")
    cache = store_of(snapshot).cache(workspace.settings.home)
    unfinished = cache.unfinished_folder(snapshot.name)

    def received_by_others() -> int:
        return sum(PartialFile(path).received_bytes() for path in unfinished.glob("*"))

    with workspace.lock(cache.lock_file(snapshot.name), f"downloading {snapshot.name}", received_by_others):
        absent = [name for name in names if again or not cache.find(snapshot, name)]
        # Cleaning up comes before the links, so that a kill before it leads the next start back here.
        try:
            if absent:
                _transfer(snapshot, absent, title, workspace)
            for name in names:
                cache.partial(snapshot, name).discard()
        finally:
            with suppress(OSError):  # It stays while it holds anything.
                unfinished.rmdir()
        for name in names:
            if again or not (origin.folder / name).exists():
                cache.link(snapshot, name)
    verified.remember(origin, snapshot, absent, workspace.settings.home)


def download_small_files(model: Model, origin: Origin, workspace: Workspace, force: bool) -> list[str]:
    """Download all but the weights, and check the tokenizer. Returns the names of the missing weights."""
    large = {origin.files.get(name) for name in (*model.weights.files, model.weights.projector) if name}
    if model.adapter:
        large.add(model.adapter.weights)
    small = [name for name in origin.missing if name not in large]
    if small:
        download(origin, small, "Downloading the config and tokenizer", workspace)
        has_tokenizer = model.origin_by_file.get("tokenizer.json", origin) is origin
        if has_tokenizer and not force:
            require_matching_tokenizer(model, ModelFiles.from_folder(origin.reference, origin.folder))
    return [name for name in origin.missing if name in large]


def record_revision(origin: Origin, workspace: Workspace) -> None:
    """Point the branch at the downloaded revision. Call it last, so that a branch leads to a whole model."""
    if origin.snapshot:
        store_of(origin.snapshot).cache(workspace.settings.home).record_branch(origin.snapshot)


def own_download_folder(origin: Origin, home: Path) -> Path | None:
    """The folder of a downloaded model, which `serve rm` removes unless it is held."""
    if not origin.snapshot:
        return None
    cache = store_of(origin.snapshot).cache(home)
    folder = cache.model_folder(origin.snapshot.name)
    return folder if folder.exists() else None


def download_seconds_left(origins: Collection[Origin], fetching: Future[None], workspace: Workspace) -> float:
    """The time left, at the speed of the next few seconds in which bytes arrive. 0 if it ends before that."""
    before = _bytes_left(origins, workspace.settings.home)
    since = None
    while not wait([fetching], 0.25).done:
        workspace.raise_if_cancelled()
        left = _bytes_left(origins, workspace.settings.home)
        now = time.monotonic()
        if since is None:  # Connecting, or a pause that the store asks for, says nothing about the line.
            if left < before:
                since = now
            before = left
        elif now - since >= WATCH_SECONDS and left < before:
            return left * (now - since) / (before - left)
    return 0


def _bytes_left(origins: Collection[Origin], home: Path) -> int:
    left = 0
    for origin in origins:
        if origin.snapshot:
            cache = store_of(origin.snapshot).cache(home)
            left += sum(cache.bytes_left(origin.snapshot, name) for name in origin.missing)
    return left


def _transfer(snapshot: Snapshot, names: list[str], title: str, workspace: Workspace) -> None:
    store = store_of(snapshot)
    settings = workspace.settings
    cache = store.cache(settings.home)
    distinct = {cache.content(snapshot, name): name for name in names}  # Equal files may share one place.
    files = {name: snapshot.files[name] for name in distinct.values()}
    total = sum(file.size for file in files.values())
    received = sum(cache.partial(snapshot, name).received_bytes() for name in files)
    amount = size(total)
    if received:
        amount += f", going on from {size(received)}"
    unfinished = cache.unfinished_folder(snapshot.name)
    for folder in (unfinished, *(path.parent for path in distinct)):
        folder.mkdir(parents=True, exist_ok=True)
    command = transfer_command(store, replace(snapshot, files=files), settings.home, settings.stall_timeout)
    with (
        in_use(unfinished.parent),
        in_use(unfinished),
        workspace.reporter.stage("download", f"{title} ({amount})", total) as stage,
    ):
        stage.done = received
        run_task(command, workspace, stage, cause="hub-unreachable", env={"DO_NOT_TRACK": "1"})
