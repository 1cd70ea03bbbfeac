"""The API keys that a server accepts. A key file is read again while the server runs."""

import asyncio
import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from launcher.config import Settings
from launcher.config.api_keys import METRICS_NAME, ApiKey, names_of, parse_keys
from launcher.errors import StokerError, some_of, usage_error
from launcher.files import read_user_text
from launcher.report import Reporter

POLL_SECONDS = 1
LEAST_SECONDS_BETWEEN_READS = 0.05  # however many unknown keys arrive
SETTLE_SECONDS = 0.25  # A changed file must stay the same for this long, since it may still be written.
LONGEST_WAIT_SECONDS = 3  # of a request with an unknown key, if the file's disk does not answer


class Keyring:
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self._reporter = reporter
        self._use(settings.api_keys())
        if any(key.looks_like_no_key for key in self.keys):
            reporter.warn("The API key begins like a comment or a name. An only line is the key, all of it.")
        if len(self.names) > 1:
            readers = f"the key [{METRICS_NAME}]" if self._guards_usage else "anyone"
            reporter.fact("Keys", f"{some_of(self.names)}; /metrics shows their names and usage to {readers}")
        file = settings.api_key_file
        self._file = file if file and file.is_file() else None  # A pipe can be read only once.
        self._problem: str | None = None  # the last one that was reported
        self._is_read_wanted = asyncio.Event()
        self._next_read = asyncio.Event()  # set at the end of a read that has not begun yet

    def name_of(self, offered: Iterable[str]) -> str | None:
        """The name of the first valid one of these keys."""
        names = (self._names_by_digest.get(_digest(secret)) for secret in offered)
        return next(filter(None, names), None)

    def names_shown_to(self, name: str) -> tuple[str, ...]:
        """The names whose usage /metrics shows to a client. Without a key for that page, it shows all."""
        if name == METRICS_NAME or not self._guards_usage:
            return self.names
        return (name,) if name else ()

    async def catch_up(self) -> None:
        """Wait until the key file has been read once more."""
        if self._file:
            self._is_read_wanted.set()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._next_read.wait(), LONGEST_WAIT_SECONDS)

    async def follow_file(self, on_change: Callable[[], None]) -> None:
        """Keep the keys up to date, until cancelled. Reading by path also follows a link that was swapped."""
        while self._file:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._is_read_wanted.wait(), POLL_SECONDS)
            self._is_read_wanted.clear()
            this_read = self._next_read
            self._next_read = asyncio.Event()
            if await self._reload(self._file):
                on_change()
            this_read.set()
            await asyncio.sleep(LEAST_SECONDS_BETWEEN_READS)

    async def _reload(self, file: Path) -> bool:
        """Returns whether it has taken new keys."""
        known = self._problem or self.keys
        found = await asyncio.to_thread(self._read, file)
        while found != known:
            known = found
            await asyncio.sleep(SETTLE_SECONDS)
            found = await asyncio.to_thread(self._read, file)
        if found == (self._problem or self.keys):
            return False
        if isinstance(found, str):
            self._problem = found
            self._reporter.warn(f"{found} Until then, the last good keys stay valid.")
            return False
        self._problem = None
        self._use(found)
        self._reporter.fact("Keys", f"read {len(found)} from {file}, for {some_of(self.names)}")
        return True

    def _read(self, file: Path) -> tuple[ApiKey, ...] | str:
        """The file's keys, or what is wrong with it."""
        try:
            text = read_user_text(file, "key file")
            keys = parse_keys(text, f"the key file {file}")
            if self._is_cut_short(text, max(keys, key=lambda key: key.line or 0)):
                raise usage_error(f"The key file {file} looks half written.", "Write all of it.")
        except StokerError as error:
            return f"{error.message} {error.fix}"
        return keys

    def _is_cut_short(self, text: str, last: ApiKey) -> bool:
        """Whether a new last key is only a comment or a name, or the beginning of a valid key."""
        if self.name_of([last.secret]):
            return False
        if last.looks_like_no_key:
            return True
        return text.endswith(last.secret) and any(key.secret.startswith(last.secret) for key in self.keys)

    def _use(self, keys: tuple[ApiKey, ...]) -> None:
        self.keys = keys
        self.names = names_of(keys)
        self._guards_usage = any(key.name == METRICS_NAME for key in keys)
        # By digest, so that the time of a look-up says nothing about a key.
        self._names_by_digest = {_digest(key.secret): key.name for key in keys}


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="surrogatepass")).digest()
