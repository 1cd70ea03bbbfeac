"""Sends requests to a server as its clients do, and times them."""

import asyncio
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from launcher.backend.api.request import CHAT, COMPLETIONS, Json


class Refused(RuntimeError):
    """The server answered with an error."""

    def __init__(self, status: int, reply: str) -> None:
        super().__init__(f"HTTP {status}: {reply}")
        self.status = status
        self._reply = reply

    @property
    def without_message(self) -> str:
        """The status, the code and the field at fault. The message may quote the prompt."""
        try:
            error = json.loads(self._reply)["error"]
            details = [error.get("code"), error.get("param")]
        except (ValueError, KeyError, TypeError, AttributeError):
            details = []
        return ", ".join(map(str, filter(None, [f"HTTP {self.status}", *details])))


@dataclass(frozen=True)
class Timing:
    replies: Sequence[Json]
    seconds: float

    @property
    def read(self) -> int:
        return sum(reply["usage"]["prompt_tokens"] for reply in self.replies)

    @property
    def written(self) -> int:
        return sum(reply["usage"]["completion_tokens"] for reply in self.replies)

    @property
    def texts(self) -> list[str]:
        """Of completions."""
        return [reply["choices"][0]["text"] for reply in self.replies]


def send(
    url: str, bodies: Sequence[Mapping[str, Any]], timeout: float, at_once: bool = True, key: str = ""
) -> Timing:
    """Send chats or completions, all at once or in turn. Raises TimeoutError if they take longer in all."""

    async def post(session: aiohttp.ClientSession, body: Mapping[str, Any]) -> Json:
        async with session.post(url + (CHAT if "messages" in body else COMPLETIONS), json=body) as reply:
            if reply.status != 200:
                raise Refused(reply.status, await reply.text())
            return dict(await reply.json())

    async def post_all() -> Timing:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        connector = aiohttp.TCPConnector(limit=0)
        no_limit = aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=no_limit) as session:
            started = time.monotonic()
            if at_once:
                replies = list(await asyncio.gather(*(post(session, body) for body in bodies)))
            else:
                replies = [await post(session, body) for body in bodies]
            return Timing(replies, time.monotonic() - started)

    try:
        return asyncio.run(asyncio.wait_for(post_all(), timeout))
    except asyncio.TimeoutError:  # Before Python 3.11 it is another class.
        raise TimeoutError(f"No answer came in {timeout:.0f} s.") from None
