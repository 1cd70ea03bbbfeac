"""Runs a request for many replies as one request for each, a few at a time, so that others get their turn."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from itertools import product

from launcher.gateway.request import Json, Request


async def fan_out(
    request: Request, run: Callable[[Request], AsyncGenerator[Json, None]], at_once: int
) -> AsyncGenerator[Json, None]:
    """The documents of all parts as they come, as if of one reply. The last has only the usage."""
    parts, arrived = iter(enumerate(_parts(request))), asyncio.Queue[Json | Exception | None](at_once)
    head: Json = {}
    usage = {"prompt_tokens": 0, "completion_tokens": 0}

    async def work() -> None:
        try:
            for index, part in parts:
                async with aclosing(run(part)) as documents:
                    async for document in documents:
                        _add_usage(
                            usage, document.pop("usage", None), index % request.fields.get("n", 1) == 0
                        )
                        for choice in document.get("choices") or ():
                            choice["index"] = index
                        await arrived.put(document)
            await arrived.put(None)
        except Exception as error:
            await arrived.put(error)

    workers = [asyncio.create_task(work()) for _ in range(min(at_once, request.choices))]
    try:
        for _ in workers:
            while (document := await arrived.get()) is not None:
                if isinstance(document, Exception):
                    raise document
                head = head or {key: document[key] for key in document.keys() - {"choices", "timings"}}
                if document.get("choices"):
                    yield {**head, "choices": document["choices"]}
    finally:
        for worker in workers:
            worker.cancel()
    yield {**head, "choices": [], "usage": {**usage, "total_tokens": sum(usage.values())}}


def _parts(request: Request) -> Iterable[Request]:
    prompts = [{}] if request.is_chat else [{"prompt": prompt} for prompt in request.prompts]
    fields = {name: value for name, value in request.fields.items() if name != "n"}
    for index, (prompt, repeat) in enumerate(product(prompts, range(request.fields.get("n", 1)))):
        seed = {"seed": fields["seed"] ^ repeat} if fields.get("seed", -1) != -1 else {}
        counted = {"stream_options": {"include_usage": True}} if request.streams else {}
        yield Request({**fields, **prompt, **seed, **counted}, f"{request.id}-{index}", request.media_parts)


def _add_usage(total: Json, usage: Json | None, counts_prompt: bool) -> None:
    if usage:
        total["prompt_tokens"] += usage.get("prompt_tokens", 0) * counts_prompt
        total["completion_tokens"] += usage.get("completion_tokens", 0)
