"""Admits requests by their tokens, for an engine that fails them all if its cache overflows."""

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
    """The cache is promised more than once only while every request in it could recover."""

    def __init__(self, tokens: int) -> None:
        self._size = tokens
        self._running: list[Claim] = []
        self._waiting: deque[tuple[Claim, asyncio.Event]] = deque()

    @asynccontextmanager
    async def reserve(self, claim: Claim, is_urgent: bool = False) -> AsyncIterator[None]:
        """First come, first served, so that small requests cannot starve a large one."""
        entry = (claim, asyncio.Event())
        (self._waiting.appendleft if is_urgent else self._waiting.append)(entry)
        try:
            self._admit()
            await entry[1].wait()
            yield
        finally:
            if entry[1].is_set():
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
        return (
            sum(expected if len(expected) == len(claims) else [claim.most for claim in claims]) <= self._size
        )
