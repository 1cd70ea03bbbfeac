"""The bound on saved conversations, and the files that hold them."""

import os
import stat

import pytest
from support.commands import in_process
from support.models import SEVEN_B, write_model

from launcher.errors import StokerError
from launcher.planning.fit.shares import HOST
from launcher.server.state.storage import FolderStorage, Label, MemoryStorage
from launcher.server.state.store import StateStore


@pytest.fixture(params=["memory", "folder"])
def store(request, tmp_path):
    storage = MemoryStorage() if request.param == "memory" else FolderStorage(tmp_path)
    return StateStore(storage, bound=300, free_bytes=lambda: 10**6)


def add(store, used_at, owner, size=100):
    label = Label(used_at, owner, "key")
    with store.new_file() as file:
        if fits := store.reserve(file, size, label):
            file.write_bytes(bytes(size))
            store.keep(file, label)
    return fits


def times(store):
    return sorted(saved.label.used_at for saved in store.storage.listed())


def test_the_oldest_of_any_model_go_first_and_never_for_one_that_is_older_or_too_large(store):
    for used_at, owner in [(3, "a"), (2, "b"), (4, "b"), (5, "a")]:
        assert add(store, used_at, owner)
    assert times(store) == [3, 4, 5]
    assert not add(store, 1, "c")
    assert not add(store, 6, "c", size=301)
    assert times(store) == [3, 4, 5]


def test_a_model_that_is_loading_keeps_its_own(store):
    for used_at, owner in [(1, "a"), (2, "b"), (3, "b")]:
        add(store, used_at, owner)
    with store.awaiting("a"):
        assert add(store, 4, "c")
        assert store.give_up({HOST: 150}) == {HOST: 200}
    assert times(store) == [1]


def test_a_file_stays_while_an_engine_reads_it_and_only_its_own_key_finds_it(store):
    add(store, 1, "a")
    with store.borrowing("a", "other") as others, store.borrowing("a", "key") as (saved,):
        store.give_up({HOST: 100})
        assert (others, saved.path.read_bytes()) == ([], bytes(100))


def test_nothing_is_kept_beyond_the_free_memory():
    store = StateStore(MemoryStorage(), bound=300, free_bytes=lambda: 50)
    assert not add(store, 1, "a")


def test_a_file_in_memory_is_sealed_and_is_closed_when_it_is_dropped():
    store = StateStore(MemoryStorage(), bound=300, free_bytes=lambda: 300)
    before = len(os.listdir("/proc/self/fd"))
    add(store, 1, "a")
    with pytest.raises(PermissionError):
        store.storage.listed()[0].path.write_bytes(b"other")
    store.give_up({HOST: 1})
    assert len(os.listdir("/proc/self/fd")) == before


def test_a_folder_is_private_and_loses_only_our_own_leftovers(tmp_path):
    first = StateStore(FolderStorage(tmp_path), 300, lambda: 300)
    add(first, 1, "a")
    add(first, 2, "a")
    (folder,) = tmp_path.iterdir()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}
    (folder / "killed.unfinished").touch()
    (folder / "notes.v1").touch()
    with first.new_file() as being_written:
        second = StateStore(FolderStorage(tmp_path), 100, lambda: 300)
        second.trim()
        assert being_written.exists()
    assert sorted(path.name[:2] for path in folder.iterdir()) == ["2-", "no"]


def test_a_file_of_another_format_is_never_restored(tmp_path):
    store = StateStore(FolderStorage(tmp_path), 300, lambda: 300)
    add(store, 1, "a")
    (saved,) = store.storage.listed()
    saved.path.rename(saved.path.with_suffix(".v2"))
    with store.borrowing("a", "key") as found:
        assert (found, times(store)) == ([], [1])


def test_a_folder_that_cannot_be_used_is_a_usage_error(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "stoker-conversations").symlink_to(tmp_path)
    for parent in (tmp_path / "file", tmp_path):
        with pytest.raises(StokerError, match="Cannot keep conversations"):
            FolderStorage(parent)


def test_the_plan_shows_the_bound_only_where_it_applies(tmp_path):
    model = write_model(tmp_path / "model", **SEVEN_B)

    def state(profile, *flags):
        return in_process("plan", model, "--backend", "llamacpp", "--profile", profile, *flags).get("state")

    assert state("rtx-3090") is None
    assert state("rtx-3090", "--on-demand", "--state-memory", 0) is None
    assert state("rtx-3090", "--on-demand", "--max-memory", "16GiB")["memory"] == 2 * 2**30
    assert state("rtx-3090", "--idle-unload", 60, "--state-memory", "3GiB")["memory"] == 3 * 2**30
    on_a_mac = state("apple-m4-48gb", "--on-demand")
    assert (on_a_mac["memory"], "--state-folder" in on_a_mac["summary"]) == (0, True)
    assert str(tmp_path) in state("apple-m4-48gb", "--state-folder", tmp_path)["summary"]
