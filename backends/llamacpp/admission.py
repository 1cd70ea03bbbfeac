"""Admits requests by their tokens, since llama-server fails them all if its KV cache overflows."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Claim:
    most: int  # the tokens that the request holds if its reply reaches its limit
    expected: int | None = None  # the fewer that are likely, if it can recover from an overflow


class KvAdmission:
    """Overcommits the cache only while every running request could recover from an overflow."""

    def __init__(self, tokens: int) -> None:
        self._size = tokens
        self._running: list[Claim] = []
        self._waiting: deque[tuple[Claim, asyncio.Event]] = deque()

    @asynccontextmanager
    async def reserve(self, claim: Claim, is_urgent: bool = False) -> AsyncIterator[None]:
        """First come, first served, so that small requests cannot starve a large one."""
        admitted = asyncio.Event()
        entry = (claim, admitted)
        self._waiting.insert(0 if is_urgent else len(self._waiting), entry)
        try:
            self._admit()
            await admitted.wait()
            yield
        finally:
            if admitted.is_set():
                self._running.remove(claim)
            else:
                self._waiting.remove(entry)
            self._admit()

    def _admit(self) -> None:
        while self._waiting and (not self._running or self._fit([*self._running, self._waiting[0][0]])):
            claim, admitted = self._waiting.popleft()
            self._running.append(claim)
            admitted.set()

    def _fit(self, claims: list[Claim]) -> bool:
        expected = [claim.expected for claim in claims if claim.expected is not None]
        if len(expected) == len(claims):
            return sum(expected) <= self._size
        return sum(claim.most for claim in claims) <= self._size
