"""Keeps each key name's prompts in slots of its own, on any build of llama-server.

A request that names its slot can reuse only what that slot holds, provided that the server has no prompt
cache in main memory. So each request is given a slot, and reads its prompt anew if that was another's.
"""

import asyncio
import json
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from itertools import takewhile

from launcher.backend import Job, api
from launcher.backend.api import Events, Request

from .install.binary import LlamaServer
from .server_flags import UserFlags

BLOCK_CHARACTERS = 64  # of a prompt's JSON: about ten token ids
# With these the engine also puts inputs into slots that we did not choose.
EMBEDDING_FLAGS = ("--embedding", "--embeddings", "--rerank", "--reranking")


def separation_for(job: Job, server: LlamaServer) -> api.SeparatesCaches:
    if pooling := job.model.pooling:
        # Older releases reuse a prefix for a model that embeds by its last token, whatever a request says.
        may_reuse = "lasttoken" in pooling.modes or bool(pooling.scoring)
        return "never" if may_reuse and not server.is_patched else "always"
    flags = UserFlags(job.settings.engine_args)
    knows_slots = (
        bool(flags.count("--parallel")) if flags.has("--parallel") else server.has_flag("--kv-unified")
    )
    if not knows_slots or flags.integer("--cache-ram") or flags.has(*EMBEDDING_FLAGS):
        return "never"
    return "if told"


@dataclass(frozen=True)
class Held:
    """The last prompt of a slot."""

    key_name: str
    blocks: Sequence[int]  # a checksum for each piece of the prompt

    @classmethod
    def of(cls, request: Request) -> "Held":
        fields = request.fields
        prompt = json.dumps(fields.get("prompt_tokens") or fields.get("prompt") or fields.get("messages"))
        data = prompt.encode()
        starts = range(0, len(data), BLOCK_CHARACTERS)
        return cls(request.key_name, [zlib.crc32(data[start : start + BLOCK_CHARACTERS]) for start in starts])

    def blocks_for(self, wanted: "Held") -> int:
        """How much of this prompt the other can reuse; 0 if it would overwrite more than that."""
        if wanted.key_name != self.key_name:
            return 0
        pairs = zip(self.blocks, wanted.blocks, strict=False)
        common = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        return common if 2 * common >= len(self.blocks) else 0


class SlotOwners:
    """Whose prompt each slot of one engine holds."""

    def __init__(self, slots: int) -> None:
        self.held: dict[int, Held] = {}  # A slot that is not here may hold anybody's prompt.
        self._idle = list(range(slots))  # the least recently used first
        self._room = asyncio.Semaphore(slots)

    @asynccontextmanager
    async def slot_for(self, wanted: Held) -> AsyncIterator[int]:
        """Wait for a slot: the one with most of this prompt, else an empty one, else the oldest."""

        def merit(slot: int) -> tuple[int, bool]:
            held = self.held.get(slot)
            return (held.blocks_for(wanted) if held else 0, held is None)

        async with self._room:
            slot = max(self._idle, key=merit)
            self._idle.remove(slot)
            try:
                yield slot
            finally:
                self._idle.append(slot)


class UseOwnSlot(api.BackendStage):
    def __init__(self, inner: api.Stage, engine: api.RunningEngine, owners: SlotOwners) -> None:
        super().__init__(inner, engine)
        self._owners = owners

    async def __call__(self, request: Request) -> Events:
        wanted = Held.of(request)
        held = self._owners.held
        async with self._owners.slot_for(wanted) as slot:
            request = request.changed(id_slot=slot)
            if slot not in held or held[slot].key_name != wanted.key_name:
                held.pop(slot, None)
                request = request.changed(cache_prompt=False)
            async with aclosing(self.inner(request)) as events:
                async for event in events:
                    held[slot] = wanted  # Only now is it certain that the earlier prompt is gone.
                    yield event
