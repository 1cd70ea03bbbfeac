"""Stack dumps of the Python processes in a process tree."""

import os
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from launcher import workers
from launcher.process.kept import KeptProcess

TIME_TO_ANSWER = 0.2


class StackDumper:
    def __init__(self, file: Path) -> None:
        self._file = file

    def enabled_in(self, env: Mapping[str, str]) -> dict[str, str]:
        self._file.touch()
        path = [str(workers.FOLDER / "stack_dump"), *filter(None, [env.get("PYTHONPATH")])]
        return {**env, "PYTHONPATH": os.pathsep.join(path), "STOKER_STACK_FILE": str(self._file)}

    def dump(self, process: KeptProcess) -> str:
        """The stacks of its Python processes, innermost call first."""
        with suppress(OSError):
            self._file.write_bytes(b"")
            for member in process.members():
                with suppress(psutil.Error):
                    member.send_signal(signal.SIGURG)
                    time.sleep(0.01)  # One at a time, or their lines would mix.
            time.sleep(TIME_TO_ANSWER)
            return self._file.read_text(errors="replace")
        return ""

    def where(self, process: KeptProcess) -> list[str]:
        """The state of each process and the innermost frames, as a few lines for an error message."""
        states = []
        for member in process.members():
            with suppress(psutil.Error):
                states.append(f"pid {member.pid} ({member.name()}) is {member.status()}")
        dump = self.dump(process)
        process.add_to_log(dump)
        # faulthandler prints each process's main thread last.
        frames = [line.strip() for line in dump.rpartition("(most recent call first):")[2].splitlines()]
        return states[:4] + [frame for frame in frames if frame][:8]
