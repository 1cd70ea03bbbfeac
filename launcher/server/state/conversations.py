"""Saves one model's conversations before its engine stops, and restores them in the next engine."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

from launcher.backend import Conversation, Conversations, EngineCall, EngineRefusal
from launcher.files import digest
from launcher.gateway.proxy import EngineProxy
from launcher.process import probe
from launcher.server.engine import EngineProcess
from launcher.server.state.calls import ENGINE_LOST, call_engine
from launcher.server.state.identity import state_key
from launcher.server.state.storage import Label, Saved
from launcher.server.state.store import StateStore
from launcher.units import size
from launcher.workspace import Workspace

SIZE_POLL_SECONDS = 0.002  # A file in memory grows by a few MiB in this time.


class NoRoom(Exception):
    pass


class ConversationKeeper:
    """Used by one model's thread. Nothing that goes wrong here may cost more than reading a prompt again."""

    def __init__(self, proxy: EngineProxy, store: StateStore, workspace: Workspace) -> None:
        self._proxy = proxy
        self._store = store
        self._workspace = workspace
        self._key = ""  # of the engine that runs
        self._restored: dict[Conversation, Saved] = {}
        self._has_failed = False  # so the next engine starts empty, even if the files could not be deleted

    @property
    def _owner(self) -> str:
        return digest(self._proxy.name)

    def loading(self) -> AbstractContextManager[None]:
        return self._store.awaiting(self._owner)

    def restore(self, engine: EngineProcess) -> bool:
        """Give a new engine the saved conversations. False if that broke it; they are then forgotten."""
        conversations = engine.launch.conversations
        if conversations is None:
            return True
        self._key = state_key(engine.plan, engine.site)
        self._restored = {}
        key = "none" if self._has_failed else self._key
        self._has_failed = False
        try:
            with self._store.borrowing(self._owner, key) as found:
                damaged = [saved for saved in found if not self._store.storage.is_intact(saved)]
                self._restore(engine, conversations, [saved for saved in found if saved not in damaged])
        except (EngineRefusal, *ENGINE_LOST) as error:
            self._warn(f"{engine.plan.backend_name} could not restore its conversations", error)
            self.note_failure()
            return not found  # Without a file, a new start would go no better.
        if damaged:
            self._workspace.reporter.warn(f"Deleted {_count(len(damaged))} whose saved file was damaged.")
            self._store.forget(damaged.__contains__)
        self.free_memory()
        if self._restored:
            self._workspace.reporter.fact("Restored", _count(len(self._restored)))
        return True

    def save(self, engine: EngineProcess) -> None:
        """Save the conversations of an engine that has no requests, and is about to stop."""
        conversations = engine.launch.conversations
        if conversations is None or engine.upstream.weights.have_changed():
            return
        if self._proxy.caches and self._proxy.caches.is_mixed:  # Nobody knows whose each one is.
            return
        try:
            self._save(engine, conversations)
        except (EngineRefusal, *ENGINE_LOST) as error:
            self._warn(f"{engine.plan.backend_name} could not save its conversations", error)

    def save_for_next_server(self, engine: EngineProcess) -> None:
        if not self._store.storage.is_memory:
            self.save(engine)

    def note_failure(self) -> None:
        """Drop all of the model's files: its engine has failed, and they may be why."""
        self._has_failed = True
        self._forget()

    def free_memory(self) -> None:
        """Drop the model's files if they are in memory. Those in a folder stay, for a later server."""
        if self._store.storage.is_memory:
            self._forget()

    def _forget(self) -> None:
        self._store.forget(lambda saved: saved.label.owner == self._owner)

    def _restore(self, engine: EngineProcess, conversations: Conversations, found: Sequence[Saved]) -> None:
        with ExitStack() as links:
            files = [
                links.enter_context(_linked(engine, saved.path, number)) for number, saved in enumerate(found)
            ]
            results = conversations.restore(self._caller(engine), files)
        self._restored = {result: saved for result, saved in zip(results, found, strict=True) if result}

    def _save(self, engine: EngineProcess, conversations: Conversations) -> None:
        held = conversations.held(self._caller(engine))
        unchanged = {self._restored[each] for each in held if each in self._restored}
        outdated = set(self._restored.values()) - unchanged
        self._store.forget(outdated.__contains__)
        still_saved = self._store.storage.listed()
        now = time.time_ns()
        sizes = []
        without_room = 0
        for age, conversation in enumerate(held):
            before = self._restored.get(conversation)
            if before in still_saved:
                continue
            label = before.label if before else Label(now - age, self._owner, self._key)
            try:
                sizes.append(self._save_one(engine, conversations, conversation, label))
            except NoRoom:
                without_room += 1
        saved = list(filter(None, sizes))
        if saved:
            self._workspace.reporter.fact("Saved", f"{_count(len(saved))}, {size(sum(saved))}")
        if without_room:
            limit = (
                "--state-memory and the free memory"
                if self._store.storage.is_memory
                else "--state-folder-size"
            )
            self._workspace.reporter.fact(
                "Not saved", f"{_count(without_room)}, for lack of room within {limit}"
            )

    def _save_one(
        self, engine: EngineProcess, conversations: Conversations, conversation: Conversation, label: Label
    ) -> int:
        """Returns the size of its file, or 0 if it is not worth keeping. No engine knows that size before."""
        store = self._store
        with store.new_file() as file, _linked(engine, file, conversation.id) as link:
            if not store.reserve(file, conversation.least_bytes, label):
                raise NoRoom
            writing = probe.in_background(
                partial(conversations.save, self._caller(engine), conversation, link)
            )
            is_written = False
            while not is_written:
                is_written = bool(wait([writing], SIZE_POLL_SECONDS).done)
                if not store.reserve(file, file.stat().st_size, label):
                    store.storage.stop_writes(file)
                    wait([writing])  # The call has a deadline.
                    raise NoRoom
            if not writing.result():
                return 0
            written = file.stat().st_size
            store.keep(file, label)
        return written

    def _caller(self, engine: EngineProcess) -> EngineCall:
        return partial(call_engine, engine.upstream, self._workspace.settings.stall_timeout)

    def _warn(self, what: str, error: Exception) -> None:
        why = str(error) or type(error).__name__
        self._workspace.reporter.warn(f"{what} ({why}). Their prompts will be read again.")


@contextmanager
def _linked(engine: EngineProcess, file: Path, number: int) -> Iterator[Path]:
    """A name for the file in the engine's own folder, which is where engines look."""
    link = engine.site.scratch / f"conversation-{number}"
    link.symlink_to(file)
    try:
        yield link
    finally:
        link.unlink(missing_ok=True)


def _count(conversations: int) -> str:
    return "1 conversation" if conversations == 1 else f"{conversations} conversations"
