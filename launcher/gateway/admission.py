"""Admits requests by their estimated KV tokens, for an engine that fails them all if its cache overflows."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

BYTES_PER_TOKEN = 3  # English prose has about four, so this errs on the safe side
TEMPLATE_TOKENS = 64
LIMIT_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


class KvAdmission:
    def __init__(self, tokens: int, concurrency: int) -> None:
        self.size = self._free = tokens
        self._unlimited_reply = tokens // (2 * concurrency)
        self._front_of_queue = asyncio.Lock()
        self._freed = asyncio.Event()

    def estimate(self, body: dict[str, Any], body_bytes: int) -> int:
        """The launcher has no tokenizer, so a prompt is judged by its size."""
        limits = (body[field] for field in LIMIT_FIELDS if _is_count(body.get(field)))
        replies: int = body["n"] if _is_count(body.get("n")) else 1
        if isinstance(prompts := body.get("prompt"), list) and not all(type(p) is int for p in prompts):
            replies *= len(prompts)
        reply: int = next(limits, self._unlimited_reply)
        return min(self.size, body_bytes // BYTES_PER_TOKEN + replies * (TEMPLATE_TOKENS + reply))

    @asynccontextmanager
    async def reserve(self, tokens: int) -> AsyncIterator[None]:
        """First come, first served, so that small requests cannot starve a large one."""
        async with self._front_of_queue:
            while self._free < tokens:
                self._freed.clear()
                await self._freed.wait()
            self._free -= tokens
        try:
            yield
        finally:
            self._free += tokens
            self._freed.set()


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0
