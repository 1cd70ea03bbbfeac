"""Notices when a running program waits for a build lock."""

import re
import time
from dataclasses import dataclass
from pathlib import Path

from launcher.causes import ExitCode
from launcher.errors import StokerError
from launcher.process.jit.builders import Builder
from launcher.process.jit.locks import BuildLock, find_locks
from launcher.process.kept import KeptProcess
from launcher.process.stacks import StackDumper
from launcher.workspace import Workspace

LOOK_EVERY = 1.0
WAITING_FRAME = re.compile(r'(file_baton\.py", line \d+ in wait|_filelock\.py", line \d+ in \w+)')


def lock_timeout(lock: BuildLock, seconds: float) -> StokerError:
    message = f"Gave up after {seconds:g} s: the build lock {lock.path} is held by {lock.owner}."
    if lock.pid:
        fix = f"Let pid {lock.pid} finish, stop it, or raise --lock-timeout."
    else:
        fix = "If no other machine, container or user is building there, delete the file."
    return StokerError("lock-timeout", message, fix, details={"lock": lock.to_json()})


@dataclass
class LockWatch:
    root: Path
    workspace: Workspace
    stacks: StackDumper
    builder: Builder | None = None  # if only engines build in the folder
    waiting_since: float | None = None
    _last_look: float = 0.0

    def check(self, process: KeptProcess, idle_seconds: float) -> None:
        """Raise if the process waits for a lock whose owner is dead, or has waited too long.

        The caller clears the lock after the stop: if it vanished, the waiter would load an unbuilt library.
        """
        now = time.monotonic()
        if now - self._last_look < LOOK_EVERY:
            return
        self._last_look = now
        if self.builder:
            self.builder.disown_others(process.members)
        lock = self._awaited(process) if idle_seconds >= LOOK_EVERY else None
        if lock is None:
            self.waiting_since = None
        elif lock.is_unowned:
            message = f"The program waits for the build lock {lock.path}, whose owner is dead."
            raise StokerError("jit-lock-stale", message, "Run `serve locks --clean`.", ExitCode.ENGINE_FAILED)
        elif self.waiting_since is None:
            self.waiting_since = now - idle_seconds
            self.workspace.reporter.warn(f"Waiting for the build lock {lock.path}, held by {lock.owner}.")
        elif now - self.waiting_since > self.workspace.settings.lock_timeout:
            raise lock_timeout(lock, self.workspace.settings.lock_timeout)

    def _awaited(self, process: KeptProcess) -> BuildLock | None:
        ours = {member.pid for member in process.members()}
        proof = self.builder.is_disowned if self.builder else None
        locks = [lock for lock in find_locks([self.root], proof) if lock.pid not in ours]
        if not locks:
            return None
        # In a shared folder the lock may be another program's: only the stack shows a wait.
        frame = WAITING_FRAME.search(self.stacks.dump(process))
        if not frame:
            is_alone = self.builder is not None and self.builder.is_alone()
            locks = [lock for lock in locks if is_alone and lock.state != "free"]
        elif "file_baton" not in frame[0]:
            locks = [lock for lock in locks if not lock.is_unowned]  # A flock cannot outlive its owner.
        return max(locks, key=lambda lock: lock.is_unowned, default=None)
