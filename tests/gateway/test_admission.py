"""Requests share llama.cpp's KV cache. The engine here is a model of its steps; test_llamacpp.py has the real one."""

import asyncio
import json
import random
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from launcher.backends.llamacpp.admission import Claim, KvAdmission
from launcher.backends.llamacpp.overflow import AdmitAndRetry

from launcher.backend.api import Delta, HttpError, Request, RunningEngine, Usage, parsed
from launcher.backend.api.events import read_events

CACHE = 256
TOOLS = [{"type": "function", "function": {"name": "f"}}]


async def let_others_run(times=10):
    for _ in range(times):
        await asyncio.sleep(0)


@dataclass
class Job:
    """A client's request, and what the model will answer. A token is one character."""

    name: str
    prompt: int = 10
    text: int = 0
    call: int = 0  # tokens of a tool call, after the text
    delay: int = 0  # steps before it arrives
    fields: dict = field(default_factory=dict)

    @property
    def request(self):
        messages = [{"role": "user", "content": self.name.ljust(self.prompt)}]
        return Request(
            {"messages": messages, "stream": True, "temperature": 0, "tools": TOOLS, **self.fields}
        )

    @property
    def limit(self):
        return min(self.fields.get("max_tokens", CACHE), CACHE - self.prompt)


@dataclass(eq=False)
class Slot:
    job: Job
    request: Request
    prompt: int
    letters: random.Random
    written: int = 0
    chunks: asyncio.Queue = field(default_factory=asyncio.Queue)


class Engine:
    """Writes a token of each request in a step, fails them all if they overflow, and stops only a stream."""

    def __init__(self, jobs, repeats=True, silence=1):
        self.jobs = {job.name: job for job in jobs}
        self.repeats = repeats  # False: a replay gives other text, as rounding can make it
        self.silence = silence  # a call is sent in pieces of so many tokens
        self.slots, self.starts, self.overflows, self.order = [], [], 0, []

    async def count(self, request):
        so_far = request.fields.get("reply_so_far", {}).get("text", "")
        return len(so_far) + sum(len(message["content"]) for message in request.fields["messages"])

    async def can_continue(self, request):
        return True

    async def __call__(self, request):
        job = self.jobs[request.fields["messages"][0]["content"].strip()]
        self.starts.append(job.name)
        letters = random.Random(job.name if self.repeats else len(self.starts))
        slot = Slot(job, request, await self.count(request), letters)
        self.slots.append(slot)
        try:
            while chunk := await slot.chunks.get():
                for event in read_events(json.dumps(chunk)):
                    yield event
        finally:
            if slot in self.slots and request.streams:
                self.slots.remove(slot)

    def step(self):
        if sum(slot.prompt + slot.written for slot in self.slots) > CACHE:
            self.overflows += 1
            for slot in self.slots:
                slot.chunks.put_nowait({"error": {"message": "Context size has been exceeded."}})
            self.slots.clear()
        for slot in list(self.slots):
            self.write(slot)

    def write(self, slot):
        job, fields = slot.job, slot.request.fields
        slot.written += 1
        place = slot.prompt + slot.written - job.prompt
        is_done = place == job.text + job.call
        is_last = is_done or slot.written == fields.get("max_tokens") or place == CACHE - job.prompt
        timings = {"timings": {"predicted_n": slot.written}}
        if slot.request.streams and place <= job.text:
            slot.chunks.put_nowait(
                {"choices": [{"delta": {"content": slot.letters.choice("ab")}}], **timings}
            )
        elif slot.request.streams and (is_last or (place - job.text) % self.silence == 0):
            length = (place - job.text - 1) % self.silence + 1
            arguments = "".join(slot.letters.choices("xy", k=length))
            call = {"index": 0, "function": {"name": "f", "arguments": arguments}}
            slot.chunks.put_nowait({"choices": [{"delta": {"tool_calls": [call]}}], **timings})
        if is_last:
            whole = {} if slot.request.streams else {"content": "w" * slot.written}
            choice = {"delta": whole, "finish_reason": "stop" if is_done else "length"}
            usage = {"prompt_tokens": slot.prompt, "completion_tokens": slot.written}
            slot.chunks.put_nowait({"choices": [choice], "usage": usage})
            slot.chunks.put_nowait(None)
            self.slots.remove(slot)

    def run(self):
        """Each job's text and arguments, finish reason and usage."""
        return asyncio.run(self.answer_all())

    async def answer_all(self):
        known = {"context": CACHE, "cache_tokens": CACHE, "concurrency": 8}
        blank = dict.fromkeys(RunningEngine.__dataclass_fields__)
        asks = {"count_tokens": self.count, "can_continue": self.can_continue}
        stage = AdmitAndRetry(self, RunningEngine(**blank | known | asks))
        tasks = {}
        for step in range(20_000):
            for job in self.jobs.values():
                if job.delay == step:
                    tasks[job.name] = asyncio.create_task(self.client(stage, job))
            await let_others_run(6)
            self.step()
            if len(tasks) == len(self.jobs) and all(task.done() for task in tasks.values()):
                return {name: task.result() for name, task in tasks.items()}
        raise AssertionError("a request has starved")

    async def client(self, stage, job):
        written, reasons, usage = "", [], None
        async for event in parsed(stage(job.request)):
            if isinstance(event, Usage):
                usage = (event.prompt, event.generated)
            if isinstance(event, Delta):
                self.order.append(job.name)
                written += event.text + "".join(call["function"]["arguments"] for call in event.calls)
                reasons += filter(None, [event.finish_reason])
        return written, reasons, usage


options = st.fixed_dictionaries(
    {},
    optional={
        "max_tokens": st.sampled_from([2, 50, 32000]),
        "temperature": st.just(1),
        "stream": st.just(False),
        "logprobs": st.just(True),
        "response_format": st.just({"type": "json_object"}),
    },
)
sizes = st.tuples(st.integers(2, 200), st.integers(1, 120), st.integers(0, 120), st.integers(0, 100), options)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(sizes, min_size=2, max_size=6), st.booleans())
def test_every_reply_ends_whole_even_if_a_replay_gives_other_text(sizes, repeats):
    jobs = [Job(str(number), *each) for number, each in enumerate(sizes)]
    replies = Engine(jobs, repeats).run()
    for job in jobs:
        written, reasons, usage = replies[job.name]
        length = min(job.text + job.call, job.limit)
        assert (len(written), usage) == (length, (job.prompt, length))
        assert reasons == ["stop" if length == job.text + job.call else "length"]
        if repeats and job.request.fields["temperature"] == 0:
            assert written == Engine([job]).run()[job.name][0]


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 32000}])
def test_helpers_are_answered_while_an_agent_streams_a_call(limit):
    agent = Job("agent", call=150, fields=limit)
    helper = Job("helper", text=5, call=10, delay=10, fields=limit)
    short = Job("short", text=2, delay=10, fields={"stream": False})
    engine = Engine([agent, helper, short])
    engine.run()
    assert engine.order[:5] == engine.order[-100:-95] == ["agent"] * 5
    assert {"helper", "short"} <= set(engine.order[:-100])
    assert sorted(engine.starts) == ["agent", "helper", "short"]


@pytest.mark.parametrize("silence", [1, 60])
def test_the_youngest_gives_way_before_the_cache_overflows(silence):
    engine = Engine([Job("old", call=200), Job("young", text=200, delay=70)], silence=silence)
    engine.run()
    assert (engine.starts, engine.overflows) == (["old", "young", "young"], 0)


def test_a_call_is_replayed_after_an_overflow_that_nothing_foretold():
    class Shared(Engine):
        def write(self, slot):
            super().write(slot)
            if slot.written == 20 and len(self.starts) == 1:
                self.slots.append(Slot(Job("stranger", text=9), slot.request, CACHE, random.Random(0)))

    jobs = [Job("agent", call=50)]
    assert Shared(jobs).run() == Engine(jobs).run()
    with pytest.raises(HttpError, match="Send the request again"):
        Shared(jobs, repeats=False).run()


def test_small_requests_pass_a_large_one_only_while_it_waits_for_older_ones():
    small = [Job(f"small{n}", prompt=30, text=12, delay=2 + 5 * n) for n in range(30)]
    engine = Engine([Job("first", prompt=100, text=50), Job("large", prompt=230, text=5, delay=1), *small])
    engine.run()
    assert 5 < engine.starts.index("large") < 15


def test_a_client_that_leaves_frees_its_tokens_or_its_place():
    admission, started = KvAdmission(100), []

    async def request(name, tokens):
        async with admission.reserve(Claim(tokens)):
            started.append(name)
            await asyncio.Event().wait()

    async def everything():
        sizes = {"first": 60, "large": 100, "other": 50, "last": 60}
        tasks = {name: asyncio.create_task(request(name, tokens)) for name, tokens in sizes.items()}
        seen = []
        for leaving in ("large", "first", "other", "last"):
            await let_others_run()
            seen.append(list(started))
            tasks[leaving].cancel()
        return seen

    assert asyncio.run(everything())[1:] == [["first"], ["first", "other"], ["first", "other", "last"]]
