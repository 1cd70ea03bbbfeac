"""Clients that never retry, and note how each request ends."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2

from launcher.gateway.http.replica_tag import HEADER
from support.commands import TIMEOUT, eventually

PAUSE = 0.2  # seconds between one client's requests


@dataclass
class Outcome:
    url: str
    began: float
    ended: float = 0
    replica: str | None = None
    failure: str | None = None


def kept_connection():
    """A client as OpenAI's package has one, but it keeps a connection for as long as the server allows."""
    return httpx2.Client(timeout=TIMEOUT, limits=httpx2.Limits(keepalive_expiry=None), trust_env=False)


def ask(client, url, key, tokens=4, stream=True, on_line=lambda: False):
    """Have a story of so many tokens written. If `on_line` returns true, hang up, which is no failure."""
    story = [{"role": "user", "content": f"Tell story {time.monotonic_ns() % 1000}."}]
    body = {"messages": story, "max_tokens": tokens, "ignore_eos": True, "stream": stream}
    outcome = Outcome(url, time.monotonic())
    try:
        route = f"{url}/v1/chat/completions"
        with client.stream("POST", route, json=body, headers={"Authorization": f"Bearer {key}"}) as reply:
            outcome.replica = reply.headers.get(HEADER)
            outcome.failure = _failure_of(reply, stream, on_line)
    except httpx2.HTTPError as error:
        outcome.failure = repr(error)
    outcome.ended = time.monotonic()
    return outcome


def _failure_of(reply, stream, on_line):
    if reply.status_code != 200 or not stream:
        reply.read()
        return None if reply.status_code == 200 else f"{reply.status_code} {reply.text}"
    last = ""
    for last in filter(None, reply.iter_lines()):
        if last.startswith('data: {"error"'):
            return last
        if on_line():
            return None
    return None if last == "data: [DONE]" else f"The stream ended with {last!r}."


class Load:
    def __init__(self, key):
        self.key = key  # It may be changed at any time.
        self.outcomes = []
        self.is_over = threading.Event()

    @property
    def lost(self):
        return [outcome for outcome in self.outcomes if outcome.failure]

    def wait_for_more(self, count=6):
        """Wait until so many requests that begin from now on have ended."""
        now = time.monotonic()
        eventually(lambda: sum(outcome.began > now for outcome in self.outcomes) >= count, timeout=180)

    def run_client(self, url, keeps_connection):
        with kept_connection() as client:
            if not keeps_connection:
                client.headers["Connection"] = "close"
            for stream in itertools.cycle([True, False]):
                self.outcomes.append(ask(client, url, self.key, 12 if stream else 2, stream))
                if self.is_over.wait(PAUSE):
                    return


@contextmanager
def under_load(urls, key):
    """At each address, two clients keep their connections, and one connects anew for each request."""
    load = Load(key)
    with ThreadPoolExecutor(3 * len(urls)) as pool:
        clients = [pool.submit(load.run_client, url, keeps) for url in urls for keeps in (True, True, False)]
        try:
            load.wait_for_more()
            yield load
            load.wait_for_more()
        finally:
            load.is_over.set()
    for client in clients:
        client.result()
    print(f"{len(load.lost)} of {len(load.outcomes)} requests were lost.")
