"""Finds damage in the files that Stoker fetched or made, and has them made again."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.backend import Environment, Needs
from launcher.backend.installs import find_damage
from launcher.errors import StokerError, during
from launcher.models.origin import Origin
from launcher.provisioning import cleanup, publishing, verified
from launcher.provisioning.download import download
from launcher.stores.table import store_of
from launcher.workspace import Workspace


@during("download")
def verify_download(origin: Origin, workspace: Workspace, every_file: bool) -> bool:
    """Hash a download's files, and fetch the damaged ones again. False if there were none."""
    snapshot = origin.snapshot
    if not snapshot:
        return False
    damaged = verified.find_damaged(origin, snapshot, workspace, every_file)
    if not damaged:
        return False
    settings = workspace.settings
    store = store_of(snapshot)
    what = f"{', '.join(damaged)} of {origin.name}"
    message = f"{what} in {store.cache_title} does not match {store.title}'s hash."
    if settings.offline or store.is_offline():
        fix = f"Run this once without {store.offline_switches}, to fetch it again."
        raise StokerError("weights-corrupt", message, fix)
    workspace.reporter.warn(f"{message} Fetching it again.")
    for copy in list(publishing.copies_of(origin, settings.home)):
        publishing.discard(copy)
    for name in damaged:
        if not snapshot.files[name].is_large:  # It may be an edit.
            in_cache = store.cache(settings.home).model_folder(snapshot.name)
            kept = settings.home / "replaced" / in_cache.name / name
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_bytes((origin.folder / name).read_bytes())
            workspace.reporter.warn(f"The changed {name} is kept as {kept}.")
    download(origin, damaged, f"Downloading {origin.name} again", workspace, again=True)
    return True


@during("prepare")
def discard_damaged_copy(folder: Path, workspace: Workspace, only_if_written: bool = False) -> bool:
    """Check a prepared copy, and discard it if it is damaged. The next `prepare` makes it again."""
    if not (manifest := publishing.read_manifest(folder)):
        return False
    if only_if_written and "crc32" not in manifest:
        return False
    files = publishing.written_since(folder) if only_if_written else publishing.own_files(folder)
    if not files:
        return False
    with workspace.reporter.stage("verify", "Checking the prepared copy"):
        damaged = publishing.find_damaged(folder, files, workspace.raise_if_cancelled)
    if damaged:
        state = "is damaged" if "crc32" in manifest else "may be damaged"
        workspace.reporter.warn(f"{folder / damaged[0]}, of the prepared copy, {state}. Making it again.")
        publishing.discard(folder)
    return bool(damaged)


@during("install")
def repair_install(environment: Environment, needs: Needs, workspace: Workspace) -> Environment | None:
    """Install an engine again if its files are damaged. Returns the new install, or None."""
    settings = workspace.settings
    folder = environment.folder
    if not folder or not (damage := find_damage(folder)):
        return None
    message = f"The install in {folder} is damaged: {damage}."
    if settings.no_install or settings.offline:
        fix = "Run this once without --no-install and --offline, and it is installed again."
        raise StokerError("install-damaged", message, fix)
    workspace.reporter.warn(f"{message} Installing it again.")
    with _set_aside(folder, workspace):
        new = needs.install(workspace)
        if new.folder and find_damage(new.folder):
            # Its files are hard links, so the cache shared the change.
            with suppress(FileNotFoundError):
                cleanup.remove(settings.home / "packages")
            shutil.rmtree(new.folder)
            new = needs.install(workspace)
    return new


@contextmanager
def _set_aside(folder: Path, workspace: Workspace) -> Iterator[None]:
    """Move a damaged install away. It comes back if the new one fails: other models may still use it."""
    if not folder.is_relative_to(workspace.settings.home):  # A shared home is only read.
        yield
        return
    with workspace.lock(workspace.folder("locks") / f"repair-{folder.name}", f"repairing {folder.name}"):
        aside = workspace.folder("engines", f".damaged-{folder.name}")
        try:
            if folder.exists() and find_damage(folder):  # Another launcher may have rebuilt it meanwhile.
                shutil.rmtree(aside / folder.name, ignore_errors=True)
                folder.rename(aside / folder.name)
            yield
        except BaseException:
            with suppress(OSError):
                (aside / folder.name).rename(folder)
            raise
        finally:
            shutil.rmtree(aside, ignore_errors=True)
