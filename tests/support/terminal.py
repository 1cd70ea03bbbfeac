"""The real command on a real pseudo-terminal, whose screen an emulator keeps."""

import fcntl
import os
import select
import struct
import subprocess
import sys
import termios
import time
from contextlib import suppress

import pyte

from support.commands import SERVE

PATIENCE = 120  # only so that a hang fails
CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"
TAKE_THE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
)


class Terminal:
    def __init__(self, *arguments, env=None, columns=80, rows=200, cwd=None):
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        self._screen = pyte.Screen(columns, rows)
        self._screen.write_process_input = self.type  # It answers when asked where the cursor is.
        self._stream = pyte.ByteStream(self._screen)
        inherited = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            [sys.executable, "-c", TAKE_THE_TERMINAL, SERVE, *map(str, arguments)],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env={**inherited, "TERM": "xterm-256color", **(env or {})},
            cwd=cwd,
            start_new_session=True,
        )
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.text)
        self.hang_up()
        self.process.wait(PATIENCE)

    @property
    def lines(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip().splitlines()

    @property
    def text(self):
        return "\n".join(self.lines)

    @property
    def is_at_the_prompt(self):
        is_editing = not termios.tcgetattr(self._master)[3] & termios.ICANON
        return is_editing and self.lines[-1:] == [">"]

    def type(self, text):
        os.write(self._master, text.encode())

    def ask(self, keys):
        """Type at the prompt, and return the lines up to the next prompt."""
        self.wait_until(lambda: self.is_at_the_prompt)
        before = len(self.lines)
        self.type(keys)
        self.wait_until(lambda: len(self.lines) > before and self.is_at_the_prompt)
        return self.lines[before - 1 : -1]

    def wait_for(self, text):
        self.wait_until(lambda: text in self.text)

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.text
            assert self._read() or self.process.poll() is None or condition(), self.text

    def end(self):
        """Wait for the command to end, and return its exit code."""
        self.wait_until(lambda: self.process.poll() is not None)
        while self._read():
            pass
        assert "Traceback" not in self.text
        return self.process.returncode

    def hang_up(self):
        if self._master is not None:
            os.close(self._master)
            self._master = None

    def _read(self):
        data = b""
        with suppress(OSError):  # The command has closed its side.
            if select.select([self._master], [], [], 0.05)[0]:
                data = os.read(self._master, 65536)
        self._stream.feed(data)
        return data
