"""Fetching the files that a plan needs into the standard Hub cache. transfer.py moves the bytes."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from launcher.errors import during
from launcher.files import write_atomically
from launcher.models.contradictions import require_matching_tokenizer
from launcher.models.model import HubFile, Model, Origin
from launcher.models.source import Source
from launcher.process.kept import python_module
from launcher.process.task import run_task
from launcher.provisioning import verified
from launcher.stores.huggingface.hub_cache import (
    PARTIAL,
    blob_file,
    discard_parts,
    hub_cache,
    received_parts,
    storage_of,
)
from launcher.units import size
from launcher.workspace import Workspace, in_use


@during("download")
def download(
    origin: Origin, names: Collection[str], title: str, workspace: Workspace, again: bool = False
) -> None:
    """Each file appears only once it has the Hub's hash. `again` replaces the cached ones."""
    repo, files = str(origin.repo), {name: origin.hub_files[name] for name in names}
    storage = storage_of(repo)

    def received() -> int:
        return sum(sum(received_parts(repo, path.stem)) for path in storage.glob(f"{PARTIAL}/*.progress"))

    # In the Hub cache, which machines with different homes may share.
    with workspace.lock(hub_cache() / ".locks" / storage.name / "stoker", f"downloading {repo}", received):
        absent = {name: file for name, file in files.items() if again or not has_arrived(origin, name)}
        # Cleaning up comes before the links, so that a kill before it leads the next start back here.
        try:
            if absent:
                _transfer(origin, absent, title, workspace)
            for file in files.values():
                discard_parts(repo, file.blob)
        finally:
            with suppress(OSError):  # It stays while it holds anything.
                (storage / PARTIAL).rmdir()
        for name, file in files.items():
            if again or not (origin.folder / name).exists():
                _link(origin.folder / name, blob_file(repo, file.blob))
    verified.remember(origin, absent, workspace.settings.home)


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
            require_matching_tokenizer(model, Source.from_folder(origin.reference, origin.folder))
    return [name for name in origin.missing if name in large]


def has_arrived(origin: Origin, name: str) -> bool:
    """Its blob is enough: the snapshot's link comes later."""
    return (origin.folder / name).exists() or blob_file(
        str(origin.repo), origin.hub_files[name].blob
    ).exists()


def record_revision(origin: Origin, workspace: Workspace | None = None) -> None:
    """Last, so that a branch leads to its older snapshot until the new one is whole."""
    if origin.revision and origin.commit and origin.revision != origin.commit:
        ref = storage_of(str(origin.repo)) / "refs" / origin.revision
        with suppress(OSError):  # A read-only cache serves without it.
            if not ref.is_file() or ref.read_text() != origin.commit:
                ref.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(ref, origin.commit)


def _transfer(origin: Origin, files: Mapping[str, HubFile], title: str, workspace: Workspace) -> None:
    repo = str(origin.repo)
    names = {file: name for name, file in files.items()}  # Equal files share one blob.
    command = [*python_module("launcher.provisioning.transfer"), repo, str(origin.commit)]
    command.append(str(workspace.settings.stall_timeout))
    command += [word for file, name in names.items() for word in (name, str(file.size), file.blob)]
    total, before = sum(file.size for file in names), sum(sum(received_parts(repo, f.blob)) for f in names)
    amount = f"{size(total)}, going on from {size(before)}" if before else size(total)
    unfinished = storage_of(repo) / PARTIAL
    for folder in (unfinished, unfinished.with_name("blobs")):
        folder.mkdir(parents=True, exist_ok=True)
    with in_use(unfinished), workspace.reporter.stage("download", f"{title} ({amount})", total) as stage:
        stage.done = before
        run_task(command, workspace, stage, cause="hub-unreachable", env={"HF_HUB_DISABLE_TELEMETRY": "1"})


def _link(path: Path, blob: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        path.symlink_to(os.path.relpath(blob, path.parent))
    except OSError:  # A disk without links, such as exFAT. The Hub's client does the same.
        blob.rename(path)
