"""Finds what is on the disk of one model, and tells Stoker's own files from those of others."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config import Settings
from launcher.errors import StokerError, some_of, suggest, usage_error
from launcher.facts import calibrations, learned, published_copies, sound_starts
from launcher.files import absolute_path, read_record, slug
from launcher.model_names import best_matches, same_family
from launcher.models.formats.gguf_tags import ANY_FILE, names_with_tag, tags_of_models
from launcher.provisioning import publishing, verified
from launcher.stores.blob_cache import holds_weights
from launcher.stores.disk_files import files_under, link_target
from launcher.stores.download_cache import DownloadCache, Foreign
from launcher.stores.model_store import Reference
from launcher.stores.names import branch_of
from launcher.stores.remote_store import RemoteStore
from launcher.stores.short_names import is_short
from launcher.stores.table import (
    DEFAULT_STORE,
    HUGGING_FACE_PREFIX,
    list_local_models,
    parse_reference,
    remote_stores,
)

# The folders of records that name their model, and the format of each.
RECORDS = {
    calibrations.FOLDER: calibrations.FORMAT,
    learned.TUNINGS: learned.FORMAT,
    learned.SPEEDS: learned.FORMAT,
}
Record = Mapping[str, Any]


@dataclass(frozen=True)
class Belongings:
    model: str  # its whole name
    download_folder: Path | None = None  # an engine holds it while it runs
    downloaded: tuple[Path, ...] = ()  # files and links, finished or not
    copies: tuple[Path, ...] = ()  # prepared folders
    records: tuple[Path, ...] = ()
    foreign: tuple[Foreign, ...] = ()


def find_belongings(text: str, settings: Settings) -> Belongings:
    """Raises `model-not-found` if the machine has nothing of the model."""
    known = _known_models(settings)
    name = _whole_name(text, known)
    try:
        reference = parse_reference(name, hub=settings.hub)
    except StokerError:  # Our copy may outlast a folder that the user has deleted.
        folder = absolute_path(name)
        found = _made_from_folder(name, folder.name, folder, settings.home)
        if found.copies:
            return found
        raise
    if isinstance(reference.store, RemoteStore):
        found = _of_download(reference, reference.store.cache(settings.home), settings.home)
    else:
        found = _of_model_in_place(reference, settings.home)
    if found.downloaded or found.copies or found.records or found.foreign:
        return found
    raise _not_here(reference, known, settings.home)


def _known_models(settings: Settings) -> list[str]:
    """Those of `serve list`, and those of which only a part was downloaded."""
    names = [reference.text for reference in list_local_models(settings.home, settings.hub)]
    for store in remote_stores():
        is_plain = store is not DEFAULT_STORE or settings.hub == "huggingface"
        prefix = store.scheme if is_plain else HUGGING_FACE_PREFIX
        cache = store.cache(settings.home)
        names += [prefix + name for name in cache.model_names() if cache.model_folder(name).exists()]
    return list(dict.fromkeys(names))


def _whole_name(text: str, known: list[str]) -> str:
    """A short name must fit only one model: for a removal, being the closest is not enough."""
    if text in known or os.path.lexists(text):
        return text
    if is_short(text):
        found = [name for name in known if best_matches(text, [name])]
    else:
        found = [name for name in known if name.casefold() == text.casefold()]
    if len(found) > 1:
        raise usage_error(f"{text} may mean several models: {some_of(found)}.", "Give the whole name.")
    return found[0] if found else text


def _not_here(reference: Reference, known: list[str], home: Path) -> StokerError:
    fix = "`serve list` shows the models."
    if replacement := published_copies.recall_replacement(home, reference.address):
        fix = f"{replacement} was served in its place. Remove that."
    elif alike := same_family(reference.text, known):
        fix = f"These are: {some_of(alike)}."
    return StokerError("model-not-found", f"{reference.text} is not on this machine.", fix)


def _of_download(reference: Reference, cache: DownloadCache, home: Path) -> Belongings:
    name = reference.name
    folder = cache.model_folder(name)
    checks = verified.record_path(folder / "snapshots", home)
    own = cache.own_files(name, verified.stamps_in(checks))
    foreign = cache.foreign_files(name, own)
    links = [folder, folder / "blobs", folder / "snapshots"]
    foreign += [Foreign(link.resolve(), "the cache only links to it") for link in links if link.is_symlink()]
    if reference.variant not in (None, ANY_FILE) and (part := _one_of_several_files(reference, folder)):
        ours = tuple(file for file in own if file in part)
        return Belongings(reference.text, folder, ours, foreign=() if ours else tuple(foreign))

    def is_this_model(address: object) -> bool:
        return str(address).removeprefix(HUGGING_FACE_PREFIX) == reference.store.scheme + name

    def is_about_it(record: Record) -> bool:
        if "source" in record:
            return is_this_model(record["source"])
        return record.get("model") == name

    def is_copy_of_it(manifest: Record) -> bool:
        if is_this_model((manifest.get("adapter") or {}).get("base")):
            return True
        # Older manifests have no source. Only the Hub's revisions are plain commits.
        revision = str(manifest.get("revision"))
        is_from_store = (branch_of(revision) == revision) == (reference.store is DEFAULT_STORE)
        return is_about_it(manifest) and is_from_store

    records = [*_records(home, name, is_about_it), *filter(os.path.isfile, [checks])]
    for path in files_under(home / published_copies.FOLDER):
        if is_this_model((read_record(path, published_copies.FORMAT) or {}).get("replacement")):
            records.append(path)
    if foreign:
        records = [path for path in records if path != checks]  # It saves hashing what is left again.
    copies = tuple(_copies(home, is_copy_of_it))
    return Belongings(reference.text, folder, tuple(own), copies, tuple(records), tuple(foreign))


def _one_of_several_files(reference: Reference, folder: Path) -> set[Path]:
    """The links and blobs of the GGUF file that a tag names. Empty if no other file of the model is here."""
    snapshots = folder / "snapshots"
    files = files_under(snapshots)
    gguf_files = [path for path in files if path.suffix.lower() == ".gguf"]
    # Without its revision, a file has the name that it has in the repository.
    names = {path: "/".join(path.relative_to(snapshots).parts[1:]) for path in gguf_files}
    tags = tags_of_models(names.values())
    chosen = names_with_tag(tags, reference.variant or "")
    if not chosen:
        here = {tag or name for name, tag in tags.items()}
        fix = suggest(reference.variant or "", here) if here else "`serve list` shows the models."
        raise StokerError("model-not-found", f"{reference.text} is not on this machine.", fix)
    other_formats = [path for path in files if holds_weights(path.name) and path not in names]
    if len(chosen) == len(tags) and not other_formats:
        return set()
    entries = {path for path, name in names.items() if name in chosen}
    still_needed = {link_target(path) for path in names if path not in entries}
    return entries | {blob for blob in map(link_target, entries) if blob and blob not in still_needed}


def _of_model_in_place(reference: Reference, home: Path) -> Belongings:
    store = reference.store
    files = store.read(reference, lambda files: files, home, offline=True)
    place = files.folder
    if reference.variant and reference.variant in files.sizes:
        place /= reference.variant
    foreign = Foreign(place, f"it belongs to {store.owner}", store.removal_command(reference))
    if reference.variant:  # A GGUF file is never copied.
        return Belongings(reference.text, foreign=(foreign,))
    made = _made_from_folder(reference.text, files.name, files.folder, home)
    return Belongings(made.model, copies=made.copies, records=made.records, foreign=(foreign,))


def _made_from_folder(text: str, name: str, folder: Path, home: Path) -> Belongings:
    def is_this_folder(location: object) -> bool:
        return os.path.isabs(str(location)) and os.path.realpath(str(location)) == os.path.realpath(folder)

    def is_about_it(record: Record) -> bool:
        if is_this_folder((record.get("adapter") or {}).get("base")):
            return True
        if "source" in record:
            return is_this_folder(record["source"])
        return record.get("model") == name and not record.get("revision")

    return Belongings(
        text, copies=tuple(_copies(home, is_about_it)), records=tuple(_records(home, name, is_about_it))
    )


def _copies(home: Path, is_meant: Callable[[Record], bool]) -> Iterator[Path]:
    for folder in sorted(home.glob("prepared/[!.]*")):
        manifest = read_record(folder / publishing.MANIFEST, publishing.FORMAT)
        if manifest and is_meant(manifest):
            yield folder


def _records(home: Path, name: str, is_meant: Callable[[Record], bool]) -> Iterator[Path]:
    # These hold no name. A namesake loses only some speed in its next start.
    starts = files_under(home / sound_starts.FOLDER)
    yield from (path for path in starts if path.stem.rpartition("-")[0] == slug(name))
    for folder, version in RECORDS.items():
        for path in files_under(home / folder):
            record = read_record(path, version)
            if record and is_meant(record):
                yield path
