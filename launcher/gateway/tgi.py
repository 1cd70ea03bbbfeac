"""TGI's routes, translated to the completions that every engine has."""

import json
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from typing import Any

from aiohttp import web

from launcher.gateway.adapt import COMPLETIONS, adapt
from launcher.gateway.body import read_body
from launcher.gateway.errors import HttpError
from launcher.gateway.normalizer import normalize_completion
from launcher.gateway.proxy import PROXY, EngineProxy
from launcher.gateway.streams import EventStream, event, payloads
from launcher.gateway.upstream import Upstream
from launcher.workers.openai_api.text import MarkerSearch

DEFAULT_NEW_TOKENS = 100
MOST_STOPS = 16
PASSED_ON = ("temperature", "top_k", "top_p", "seed", "repetition_penalty", "frequency_penalty")
HANDLED_HERE = ("do_sample", "max_new_tokens", "return_full_text", "stop", "details")
# Parameters that completions lack, with the value at which each changes nothing.
NEUTRAL = {
    "best_of": 1,
    "watermark": False,
    "decoder_input_details": False,
    "top_n_tokens": 0,
    "typical_p": 1,
}

routes = web.RouteTableDef()


@dataclass(frozen=True)
class Token:
    text: str
    id: int = -1  # when the engine does not say
    logprob: float | None = None
    special: bool = False


@dataclass
class _Generation:
    inputs: str
    parameters: dict[str, Any]
    tokens: list[Token] = field(default_factory=list)
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def text(self) -> str:
        generated = "".join(token.text for token in self.tokens)
        return self.inputs + generated if self.parameters.get("return_full_text") else generated

    @property
    def details(self) -> dict[str, Any]:
        generated = self.usage.get("completion_tokens") or len(self.tokens)
        seed = self.parameters.get("seed")
        return {"finish_reason": self.finish_reason, "generated_tokens": generated, "seed": seed}


@routes.get("/info")
async def info(request: web.Request) -> web.Response:
    proxy = request.app[PROXY]
    upstream, context = proxy.upstream(), proxy.plan.get("context")
    return web.json_response(
        {
            "model_id": proxy.name,
            "model_sha": proxy.plan.get("model", {}).get("revision"),
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": proxy.concurrency + proxy.queue_limit,
            "max_best_of": 1,
            "max_stop_sequences": MOST_STOPS,
            "max_input_tokens": context and context - 1,
            "max_total_tokens": context,
            "validation_workers": 1,
            "max_client_batch_size": 1,
            "router": f"stoker ({upstream.backend})",
            "version": version("stoker"),
        }
    )


@routes.post("/")
@routes.post("/generate")
@routes.post("/generate_stream")
async def generate(request: web.Request) -> web.StreamResponse:
    proxy = request.app[PROXY]
    with proxy.admitted() as upstream:
        body = await read_body(request)
        generation = _read(body)
        async with aclosing(_generate(generation, proxy, upstream, request)) as tokens:
            if request.path == "/generate_stream" or (request.path == "/" and body.get("stream")):
                return await _stream(generation, tokens, proxy, request)
            async for _ in tokens:
                pass
    reply: dict[str, Any] = {"generated_text": generation.text}
    if generation.parameters.get("details"):
        token_details = list(map(asdict, generation.tokens))
        reply["details"] = {**generation.details, "prefill": [], "tokens": token_details}
    return web.json_response([reply] if request.path == "/" else reply)


async def _stream(
    generation: _Generation, tokens: AsyncGenerator[Token, None], proxy: EngineProxy, request: web.Request
) -> web.StreamResponse:
    stream, index, started = EventStream(request), 0, time.monotonic()
    try:
        async for token in tokens:
            index += 1
            document = {"index": index, "token": asdict(token), "generated_text": None, "details": None}
            if generation.finish_reason:
                details = {**generation.details, "input_length": generation.usage.get("prompt_tokens", -1)}
                document |= {"generated_text": generation.text, "details": details}
            if index == 1:
                proxy.metrics.first_token(started)
            await stream.send(event(document))
    except HttpError as error:
        await stream.fail(error)
    return stream.response


def _read(body: dict[str, Any]) -> _Generation:
    inputs, given = body.get("inputs"), body.get("parameters", {})
    if not isinstance(inputs, str) or not inputs or not isinstance(given, dict):
        raise HttpError(400, "`inputs` must be text, and `parameters` an object.")
    parameters = {
        name: value for name, value in given.items() if value is not None and value != NEUTRAL.get(name)
    }
    if unknown := sorted(parameters.keys() - {*PASSED_ON, *HANDLED_HERE}):
        raise HttpError(400, f"The parameter `{unknown[0]}` is not supported.")
    stop = parameters.setdefault("stop", [])
    is_text = isinstance(stop, list) and all(text and isinstance(text, str) for text in stop)
    if not is_text or len(stop) > MOST_STOPS:
        raise HttpError(400, f"`stop` must be a list of at most {MOST_STOPS} strings.")
    return _Generation(inputs, parameters)


def _as_completion(generation: _Generation, upstream: Upstream) -> dict[str, Any]:
    parameters = generation.parameters
    samples = parameters.get("temperature", 1) != 1 or "top_k" in parameters or "top_p" in parameters
    body = {name: parameters[name] for name in PASSED_ON if name in parameters}
    body["temperature"] = parameters.get("temperature", 1) if parameters.get("do_sample") or samples else 0
    if parameters.get("details") and "logprobs" not in upstream.api.lacks:
        body["logprobs"] = 1
    limit = parameters.get("max_new_tokens", DEFAULT_NEW_TOKENS)
    return {**body, "prompt": generation.inputs, "max_tokens": limit, "stream": True}


async def _generate(
    generation: _Generation, proxy: EngineProxy, upstream: Upstream, request: web.Request
) -> AsyncGenerator[Token, None]:
    """Each token as it comes. The generation is complete by the time that its last token is given."""
    body = adapt(COMPLETIONS, _as_completion(generation, upstream), upstream, proxy.apis, may_fetch=False)
    # TGI keeps the stop text and says that it stopped there. OpenAI does neither, so we look for it.
    stop = MarkerSearch(generation.parameters["stop"])
    last: Token | None = None
    reason, limit = None, generation.parameters.get("max_new_tokens", DEFAULT_NEW_TOKENS)
    async with proxy.call(COMPLETIONS, body, request) as reply:
        async for events in proxy.events(reply):
            for choice in _choices(events, generation):
                reason = choice.get("finish_reason") or reason
                normalize_completion(choice, upstream.api.end_token_reason)
                tokens = _tokens(choice)
                for token in tokens:
                    generation.tokens.append(token)
                    stop.add(token.text)
                    if stop.found:
                        generation.finish_reason = "stop_sequence"
                        proxy.metrics.count_usage({"completion_tokens": len(generation.tokens)})
                        yield token
                        return
                    if (reason or len(generation.tokens) == limit) and token is tokens[-1]:
                        last = token
                    else:
                        yield token
    if reason in (None, "error", "abort"):
        raise HttpError(502, "The engine stopped in the middle of its reply.")
    generation.finish_reason = (
        "length" if upstream.api.finish_reasons.get(reason, reason) == "length" else "eos_token"
    )
    proxy.metrics.count_usage(generation.usage)
    yield last or Token("", special=True)


def _choices(events: bytes, generation: _Generation) -> Iterator[dict[str, Any]]:
    for payload in payloads(events):
        document = {} if payload == b"[DONE]" else json.loads(payload)
        if document.get("error"):
            raise HttpError.from_stream(document)
        generation.usage = document.get("usage") or generation.usage
        yield from document.get("choices") or ()


def _tokens(choice: dict[str, Any]) -> list[Token]:
    """A chunk's text goes with its last token: the ones before it are the first bytes of a character."""
    logprobs, text = choice.get("logprobs") or {}, choice.get("text") or ""
    values = logprobs.get("token_logprobs") or []
    known = list(zip(logprobs.get("token_ids") or [-1] * len(values), values, strict=False))
    if not known:
        return [Token(text)] if text else []
    return [*(Token("", *facts) for facts in known[:-1]), Token(text, *known[-1])]
