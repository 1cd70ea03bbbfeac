"""Saves the conversations in llama-server's slots to files, and puts them into the slots of a later start."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launcher.backend import Conversation, EngineCall, EngineRefusal, keeps_conversations

from .conversion.convertible import has_projector
from .install import binary
from .sizing.kv_cache import KvCache
from .slot_owners import Held, SlotOwners

FOLDER_FLAG = "--slot-save-path"
FEWEST_TOKENS = 16  # Fewer are read again about as quickly as they are restored.
NO_TASK = -1
LENGTH_BYTES = 4


def slots_for(cache: KvCache, server: binary.LlamaServer, owners: SlotOwners | None) -> "Slots | None":
    """None if the server keeps no conversations, or this build cannot save those of this model."""
    job = cache.job
    if job.model.pooling or not keeps_conversations(job.settings, job.machine):
        return None
    if cache.flags.has(FOLDER_FLAG, "--no-slots") or not server.has_flag(FOLDER_FLAG):
        return None
    # Older releases refuse to save beside a projector, and would restore a model's cache without its draft's.
    has_second_model = has_projector(job.model) or set(cache.setup.speculation.methods) - {"ngram"}
    if has_second_model and not server.is_patched:
        return None
    return OwnedSlots(cache.token_bytes, owners) if owners else Slots(cache.token_bytes)


class Slots:
    def __init__(self, token_bytes: int) -> None:
        self._token_bytes = token_bytes
        self._last_tasks: dict[int, int] = {}  # of each slot, as `restore` left it
        self._restored: set[int] = set()

    def held(self, call: EngineCall) -> Sequence[Conversation]:
        idle = [slot for slot in call("/slots") if not slot.get("is_processing")]
        used = [slot for slot in idle if _last_task(slot) != self._last_tasks.get(slot["id"], NO_TASK)]
        unused = [slot for slot in idle if slot not in used and slot["id"] in self._restored]
        newest_first = [*sorted(used, key=_last_task, reverse=True), *reversed(unused)]
        return [self._describe(slot) for slot in newest_first]

    def save(self, call: EngineCall, conversation: Conversation, file: Path) -> bool:
        reply = call(f"/slots/{conversation.id}?action=save", {"filename": file.name})
        is_whole = reply["n_written"] == file.stat().st_size  # Older releases report no failed write.
        return bool(is_whole and reply["n_saved"] >= FEWEST_TOKENS)

    def restore(self, call: EngineCall, files: Sequence[Path]) -> Sequence[Conversation | None]:
        slots = call("/slots")
        self._last_tasks = {slot["id"]: _last_task(slot) for slot in slots}
        for slot_id, task in self._last_tasks.items():
            if task != NO_TASK:
                call(f"/slots/{slot_id}?action=erase", {})
        restored: list[Conversation | None] = [None] * len(files)
        count = min(len(files), len(slots))
        # The newest goes first, in case the cache fills. It gets the last slot, which is given away last.
        for position, slot in enumerate(reversed(slots[:count])):
            with suppress(EngineRefusal):
                call(f"/slots/{slot['id']}?action=restore", {"filename": files[position].name})
                self._restored.add(slot["id"])
                restored[position] = self._describe(slot)
        return restored

    def _describe(self, slot: dict[str, Any]) -> Conversation:
        least_bytes = slot.get("n_prompt_tokens", 0) * self._token_bytes  # Older releases do not count them.
        return Conversation(slot["id"], _last_task(slot), least_bytes)


class OwnedSlots(Slots):
    """Each file also says whose conversation it is: after the engine's data come JSON, and its length."""

    def __init__(self, token_bytes: int, owners: SlotOwners) -> None:
        super().__init__(token_bytes)
        self._owners = owners

    def save(self, call: EngineCall, conversation: Conversation, file: Path) -> bool:
        held = self._owners.held.get(conversation.id)
        if held is None or not super().save(call, conversation, file):
            return False
        note = json.dumps(asdict(held)).encode()
        try:
            with open(file, "ab") as opened:
                opened.write(note + len(note).to_bytes(LENGTH_BYTES, "little"))
        except OSError:
            return False
        return True

    def restore(self, call: EngineCall, files: Sequence[Path]) -> Sequence[Conversation | None]:
        restored = super().restore(call, files)
        for file, conversation in zip(files, restored, strict=True):
            if conversation:
                with open(file, "rb") as opened:
                    end = opened.seek(-LENGTH_BYTES, os.SEEK_END)
                    length = int.from_bytes(opened.read(), "little")
                    opened.seek(end - length)
                    self._owners.held[conversation.id] = Held(**json.loads(opened.read(length)))
        return restored


def _last_task(slot: dict[str, Any]) -> int:
    return int(slot.get("id_task", NO_TASK))
