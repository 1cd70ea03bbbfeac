"""The locks that launchers take on Stoker's own files."""

import errno
import os
import subprocess
import sys

import pytest

from launcher import workspace as module
from launcher.config import Settings
from launcher.errors import StokerError
from launcher.report import Reporter
from launcher.workspace import Workspace, exclusive_use, in_use

HOLD = "import fcntl, sys; file = open(sys.argv[1], 'a'); fcntl.flock(file, fcntl.LOCK_EX); print(flush=True); input()"


@pytest.fixture
def workspace(tmp_path):
    return Workspace(Settings(home=tmp_path, lock_timeout=0.3), Reporter())


def test_a_waiter_names_the_owner_and_gets_the_lock_once_it_is_released(workspace, tmp_path):
    with workspace.lock(tmp_path / "locks/one", "installing"):
        message = f"pid {os.getpid()} on .* is still installing"
        with pytest.raises(StokerError, match=message), workspace.lock(tmp_path / "locks/one", "installing"):
            pytest.fail("two owners")
    with (
        workspace.lock(tmp_path / "locks/one", "installing"),
        exclusive_use(tmp_path / "locks/one") as unused,
    ):
        assert not unused


def test_the_lock_of_a_killed_process_is_free(workspace, tmp_path):
    lock = tmp_path / "lock"
    with subprocess.Popen(
        [sys.executable, "-c", HOLD, lock], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        owner.stdout.readline()
        with pytest.raises(StokerError, match="another process"), workspace.lock(lock, "building"):
            pytest.fail("two owners")
        owner.kill()
    with workspace.lock(lock, "building"):
        assert (tmp_path / "lock.owner").read_text().startswith(f"pid {os.getpid()} ")


def test_many_may_use_a_folder_and_nothing_is_written_to_it(tmp_path):
    with in_use(tmp_path), in_use(tmp_path), exclusive_use(tmp_path) as unused:
        assert (unused, list(tmp_path.iterdir())) == (False, [])
    with exclusive_use(tmp_path) as unused:
        assert unused


def test_without_locks_nothing_is_built_and_nothing_counts_as_unused(workspace, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(module.fcntl, "flock", refuse)
    with pytest.raises(StokerError, match="Cannot lock"), workspace.lock(tmp_path / "lock", "building"):
        pass
    with in_use(tmp_path), exclusive_use(tmp_path) as unused:
        assert not unused
