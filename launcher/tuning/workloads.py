"""The requests that the tuner times, in sizes that suit the machine and the budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from launcher.backend.api.request import Json
from launcher.tuning import texts
from launcher.tuning.client import Timing
from launcher.tuning.own_requests import OwnRequest

PROSE = "prose"
LONG_PROMPT = "long prompt"
OWN = "your requests"
REQUESTS_IN_A_BUDGET = 200
LONGEST_REQUEST_SECONDS = 5  # A larger budget buys more rounds instead.
SLOW = 16  # tokens a second; below that, even a short reply takes seconds
MOST_REPLY_TOKENS = 256
PROMPT_TOKENS = (320, 4096)
TOP_TOKENS = (40, 160)


@dataclass(frozen=True)
class Workload:
    weight: float  # in the score; all add up to 1
    bodies: Callable[[int, str], list[Json]]  # for a round's number, and a seed that no cache has seen
    at_once: bool = False
    counts_prompt: bool = False  # its speed is that of reading, and not of writing

    def speed(self, timing: Timing) -> float:
        return max(1, timing.read if self.counts_prompt else timing.written) / timing.seconds


@dataclass(frozen=True)
class Sizes:
    """In tokens."""

    reply: int
    prompt: int
    edit: int
    top_tokens: int  # positions at which the precisions are compared

    @classmethod
    def suiting(cls, writing: float, reading: float, context: int, budget: float) -> "Sizes":
        """`writing` and `reading` are rough speeds, in tokens a second."""
        seconds = min(budget / REQUESTS_IN_A_BUDGET, LONGEST_REQUEST_SECONDS)
        reply = _within(writing * seconds, 24 if writing < SLOW else 64, MOST_REPLY_TOKENS)
        prompt = _within(2 * reading * seconds, *PROMPT_TOKENS)
        top_tokens = _within(writing * seconds, *TOP_TOKENS)
        return cls(min(reply, context // 4), min(prompt, context // 3), min(reply, context // 8), top_tokens)


def choose_workloads(sizes: Sizes, own: Sequence[OwnRequest], clients: int) -> dict[str, Workload]:
    """Prose is always timed, since it gives the plan its speed. `clients` above 1 asks for throughput."""
    prose = partial(essays, sizes.reply, 1)
    if own:
        bodies = partial(_own_bodies, own, sizes.reply, clients)
        return {PROSE: Workload(0, prose), OWN: Workload(1, bodies, at_once=clients > 1)}
    long_prompt = Workload(0.25, partial(long_prompts, sizes.prompt), counts_prompt=True)
    if clients > 1:
        crowd = Workload(0.75, partial(essays, sizes.reply, clients), at_once=True)
        return {PROSE: Workload(0, prose), f"{clients} clients": crowd, LONG_PROMPT: long_prompt}
    edit = Workload(0.25, lambda _, seed: [completion(texts.edit(seed, sizes.edit)[0], sizes.edit)])
    return {PROSE: Workload(0.5, prose), "edit": edit, LONG_PROMPT: long_prompt}


def completion(prompt: str, tokens: int) -> Json:
    return {"prompt": prompt, "max_tokens": tokens, "temperature": 0}


def essays(tokens: int, clients: int, round_number: int, seed: str) -> list[Json]:
    topics = (texts.TOPICS[(round_number + client) % len(texts.TOPICS)] for client in range(clients))
    chats = ([{"role": "user", "content": f"Write a long essay about {topic}."}] for topic in topics)
    return [{"messages": messages, "max_tokens": tokens, "temperature": 0} for messages in chats]


def long_prompts(tokens: int, round_number: int, seed: str) -> list[Json]:
    return [completion(texts.notes(seed, tokens), 1)]


def _own_bodies(
    own: Sequence[OwnRequest], tokens: int, clients: int, round_number: int, seed: str
) -> list[Json]:
    """The next few of the user's requests. They share the seed, and so what they have in common."""
    count = max(2, clients)
    chosen = (own[(round_number * count + index) % len(own)] for index in range(count))
    return [request.body(seed, most_tokens=2 * tokens) for request in chosen]


def _within(value: float, least: int, most: int) -> int:
    return max(least, min(int(value), most))
