"""TGI's routes, translated to the completions that every engine has."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from typing import Any

from aiohttp import web

from launcher.backend.api import Delta, HttpError, Json, Request, Usage, parsed
from launcher.chat_formats.markers import MarkerSearch
from launcher.gateway.http.dialect import SSE_COMMENT, Dialect
from launcher.gateway.limits import LONGEST_STOP
from launcher.gateway.pipeline import Pipeline
from launcher.gateway.proxy import Exchange
from launcher.gateway.routing import exchange_for, find_model
from launcher.gateway.upstream import Upstream

ERRORS = {
    400: (422, "validation"),
    429: (429, "overloaded"),
    502: (424, "generation"),
    500: (424, "generation"),
}
NEW_TOKENS_IN_UNKNOWN_CONTEXT = 1024  # the default that TGI's schema states
MOST_STOPS = 16
PASSED_ON = ("temperature", "top_k", "top_p", "seed", "repetition_penalty", "frequency_penalty")
HANDLED_HERE = ("do_sample", "max_new_tokens", "return_full_text", "stop", "details", "grammar")
# Parameters that completions lack, with the value at which each changes nothing.
NEUTRAL = {
    "best_of": 1,
    "watermark": False,
    "decoder_input_details": False,
    "top_n_tokens": 0,
    "typical_p": 1,
}


def format_error(error: HttpError) -> tuple[int, Json]:
    status, kind = ERRORS.get(error.status, (error.status, error.code or "error"))
    return status, {"error": error.message, "error_type": kind}


def _streams(path: str, body: Json) -> bool:
    return path == "/generate_stream" or (path == "/" and bool(body.get("stream")))


def _heartbeat(path: str, body: Json) -> bytes | None:
    return SSE_COMMENT if _streams(path, body) else None


routes = web.RouteTableDef()
DIALECT = Dialect(routes, format_error, heartbeat=_heartbeat)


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
    usage: Usage = field(default_factory=Usage)

    @property
    def text(self) -> str:
        generated = "".join(token.text for token in self.tokens)
        return self.inputs + generated if self.parameters.get("return_full_text") else generated

    @property
    def details(self) -> dict[str, Any]:
        generated = self.usage.generated or len(self.tokens)
        seed = self.parameters.get("seed")
        return {"finish_reason": self.finish_reason, "generated_tokens": generated, "seed": seed}


@routes.get("/info")
async def info(request: web.Request) -> web.Response:
    proxy = await find_model(request, request.query.get("model"), "generate")
    proxy.require_accepting()
    context = proxy.context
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
            "router": f"stoker ({proxy.upstream.backend})" if proxy.upstream else "stoker",
            "version": version("stoker"),
        }
    )


@routes.post("/")
@routes.post("/generate")
@routes.post("/generate_stream")
async def generate(request: web.Request) -> web.StreamResponse:
    async with exchange_for(request, streams_in=DIALECT) as exchange:
        generation = _read(exchange.body)
        async with aclosing(_generate(generation, exchange)) as tokens:
            if _streams(request.path, exchange.body):
                return await DIALECT.stream(request, _render(generation, tokens))
            async for _ in tokens:
                pass
    reply: dict[str, Any] = {"generated_text": generation.text}
    if generation.parameters.get("details"):
        token_details = list(map(asdict, generation.tokens))
        reply["details"] = {**generation.details, "prefill": [], "tokens": token_details}
    return web.json_response([reply] if request.path == "/" else reply)


async def _render(generation: _Generation, tokens: AsyncGenerator[Token, None]) -> AsyncGenerator[Json, None]:
    index = 0
    async for token in tokens:
        index += 1
        document = {"index": index, "token": asdict(token), "generated_text": None, "details": None}
        if generation.finish_reason:
            details = {**generation.details, "input_length": generation.usage.prompt or -1}
            document |= {"generated_text": generation.text, "details": details}
        yield document


def _read(body: dict[str, Any]) -> _Generation:
    inputs = body.get("inputs")
    given = body.get("parameters", {})
    if not isinstance(inputs, str) or not inputs or not isinstance(given, dict):
        raise HttpError(400, "`inputs` must be text, and `parameters` an object.")
    parameters = {
        name: value for name, value in given.items() if value is not None and value != NEUTRAL.get(name)
    }
    if unknown := sorted(parameters.keys() - {*PASSED_ON, *HANDLED_HERE}):
        raise HttpError(400, f"The parameter `{unknown[0]}` is not supported.")
    stop = parameters.setdefault("stop", [])
    is_text = isinstance(stop, list) and all(
        isinstance(text, str) and 0 < len(text) <= LONGEST_STOP for text in stop
    )
    if not is_text or len(stop) > MOST_STOPS:
        raise HttpError(400, f"`stop` must be a list of at most {MOST_STOPS} short strings.")
    return _Generation(inputs, parameters)


def _as_completion(generation: _Generation, upstream: Upstream) -> dict[str, Any]:
    parameters = generation.parameters
    samples = parameters.get("temperature", 1) != 1 or "top_k" in parameters or "top_p" in parameters
    body = {name: parameters[name] for name in PASSED_ON if name in parameters}
    presets = upstream.rules.presets
    has_default = "temperature" in presets.from_settings
    if parameters.get("do_sample") or samples:
        body.setdefault("temperature", presets.defaults["temperature"] if has_default else 1)
    elif "do_sample" in parameters or "temperature" in parameters or not has_default:
        body["temperature"] = 0
    if parameters.get("details") and "logprobs" not in upstream.api.lacks:
        body["logprobs"] = 1
    match parameters.get("grammar"):
        case {"type": "json" | "regex" as kind, "value": value}:
            body["structured_outputs"] = {kind: value}
        case {"type": "json_schema", "value": {"schema": schema}}:
            body["structured_outputs"] = {"json": schema}
        case given if given is not None:
            raise HttpError(400, "`grammar` needs a `value`, and the `type` json or regex.")
    return {
        **body,
        "prompt": generation.inputs,
        "max_tokens": parameters.get("max_new_tokens"),
        "stream": True,
    }


async def _rest_of_context(request: Request, pipeline: Pipeline) -> int:
    """TGI's default length. It is counted, since some engines refuse a limit that passes the context."""
    upstream = pipeline.upstream
    if not upstream.context:
        return NEW_TOKENS_IN_UNKNOWN_CONTEXT
    # An encoder-decoder's prompt takes no room in the decoder, which holds only a start token.
    used = 1 if upstream.is_encoder_decoder else await pipeline.count_prompt(request)
    return max(1, upstream.context - used)  # The engine refuses a prompt that leaves no room.


async def _generate(generation: _Generation, exchange: Exchange) -> AsyncGenerator[Token, None]:
    """Yield each token as it comes. The last is held back until `generation` has its usage and reason."""
    request = await exchange.parse_request(_as_completion(generation, exchange.pipeline.upstream), "prompt")
    has_default = "max_tokens" in exchange.pipeline.upstream.rules.presets.defaults
    if "max_new_tokens" not in generation.parameters and not has_default:
        request = request.changed(max_tokens=await _rest_of_context(request, exchange.pipeline))
    # TGI keeps the stop text and says that it stopped there. OpenAI does neither, so we look for it.
    stop = MarkerSearch(generation.parameters["stop"])
    last: Token | None = None
    reason = None
    async with aclosing(parsed(exchange.generate_with_usage(request))) as events:
        async for event in events:
            if isinstance(event, Usage):
                generation.usage = event
                continue
            reason = event.finish_reason or reason
            tokens = _tokens(event)
            for token in tokens:
                generation.tokens.append(token)
                stop.add(token.text)
                if stop.found:
                    generation.finish_reason = "stop_sequence"
                    exchange.proxy.metrics.count_usage(Usage(generated=len(generation.tokens)))
                    yield token
                    return
                is_at_limit = len(generation.tokens) == request.fields["max_tokens"]
                if (event.finish_reason or is_at_limit) and token is tokens[-1]:
                    last = token
                else:
                    yield token
    generation.finish_reason = "length" if reason == "length" else "eos_token"
    yield last or Token("", special=True)


def _tokens(delta: Delta) -> list[Token]:
    """A delta's text goes with its last token: the ones before it are the first bytes of a character."""
    logprobs = delta.logprobs or {}
    values = logprobs.get("token_logprobs") or []
    known = list(zip(logprobs.get("token_ids") or [-1] * len(values), values, strict=False))
    if not known:
        return [Token(delta.text)] if delta.text else []
    return [*(Token("", *facts) for facts in known[:-1]), Token(delta.text, *known[-1])]
