"""The sanity check: an engine must do what any working language model can, before it gets a client's request.

The trials are plain text, so they need no chat tuning, knowledge or particular language. Repeating a line
shows that attention and positions work. Counting shows that the tokens mean what the model learned.
Some chat models write nonsense outside their template, so a failed trial is put again as a request in a chat.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from launcher.backend.api import HttpError, Request
from launcher.backend.api.events import FAILED_REASONS, completion_logprobs
from launcher.causes import ExitCode
from launcher.errors import StokerError
from launcher.gateway.pooling.client import NOT_FINITE
from launcher.gateway.upstream import Upstream
from launcher.server.readiness import BAD_REPLY, request
from launcher.server.sanity.embedding import find_pooling_doubts

# For each right token. Sound models of 70M parameters at 4 bits give over 0.2; damaged ones under 0.03.
LEAST_PROBABILITY = 0.08
ALTERNATIVES = 5
NOT_A_NUMBER = re.compile(r"\bnan\b", re.I)
CHAT_TOKENS = 96
NOT_IMPLEMENTED = 501

# The written token, its log-probability, and the likeliest ones.
Step = tuple[str, float, Mapping[str, float]]


@dataclass(frozen=True)
class TextTrial:
    task: str
    prompt: str
    expected: str
    tokens: int
    request: str  # the same, in a chat
    answer: str  # a pattern; the model's reasoning counts too


LINE = "lamp river seven cloud stone bread window tiger"
TRIALS = (
    TextTrial(
        "repeat a line",
        prompt=f"{LINE}\n{LINE}\nlamp river",
        expected=" seven cloud stone",
        tokens=4,
        request=f"Repeat this line: {LINE}",
        answer=LINE.replace(" ", r"\W+"),
    ),
    TextTrial(
        "count to 7",
        prompt="1, 2, 3, 4, 5, 6,",
        expected=" 7",
        tokens=2,
        request="Count from 1 to 9.",
        answer=r"5\W+6\W+7",
    ),
)
# Whether a model translates, sums up or copies these, it keeps the name or the number.
REWRITING_TRIALS = tuple(
    TextTrial(f"rewrite {text!r}", f"translate English to German: {text}", number, 24, "", f"{name}|{number}")
    for text, name, number in (
        ("Maria has 47 books.", "Maria", "47"),
        ("Oslo has 83 bridges.", "Oslo", "83"),
    )
)


class NotSane(Exception):
    """The engine cannot be served at all."""

    def __init__(self, cause: str, what: str) -> None:
        super().__init__(what)
        self.cause = cause


class _Refused(NotSane):
    """The engine answered with an error. A caller catches this where the error may be no fault."""

    def __init__(self, status: int, reply: str) -> None:
        super().__init__("engine-failed", f"HTTP {status}: {reply[:400]}")
        self.is_failure = status >= 500 and status != NOT_IMPLEMENTED


@dataclass(frozen=True)
class Greeting:
    """The outcome of the first request. It is sent only once: some builds abort on a repeated prompt."""

    text: str = ""
    refusal: _Refused | None = None  # one that is no fault, such as for a context shorter than the template


@contextmanager
def _failures_as_not_sane() -> Iterator[None]:
    try:
        yield
    except HttpError as error:
        is_nan = error.code == NOT_FINITE or NOT_A_NUMBER.search(error.message)
        raise NotSane("dtype-overflow" if is_nan else "engine-failed", error.message[:400]) from error
    except BAD_REPLY as error:  # Its repr may hold the request's headers, with the engine's key.
        raise NotSane("engine-failed", f"no valid reply: {type(error).__name__}: {error}") from error


@_failures_as_not_sane()
def find_doubts(
    upstream: Upstream, timeout: float, needs_chat: bool, greeting: Greeting | None = None
) -> list[str]:
    """What the model failed at; nothing if it is sound. Give the `greeting` if it has been sent."""
    if upstream.task != "generate":
        return find_pooling_doubts(upstream, timeout)
    greeting = greeting or greet(upstream, timeout, needs_chat)
    if upstream.is_encoder_decoder:
        return _find_doubts_in_rewriting(upstream, timeout)
    return _find_doubts(upstream, timeout, needs_chat, greeting.refusal)


@_failures_as_not_sane()
def greet(upstream: Upstream, timeout: float, needs_chat: bool, text: str = "Hello") -> Greeting:
    if upstream.task != "generate":
        return Greeting()
    try:
        return Greeting(_chat(upstream, text, 1, timeout))
    except _Refused as refusal:
        is_template = "template" in str(refusal).lower()
        if needs_chat if is_template else refusal.is_failure:
            raise NotSane("tokenizer-broken" if is_template else "engine-failed", str(refusal)) from None
        return Greeting(refusal=refusal)


def short_answer(upstream: Upstream, timeout: float, greeting: Greeting) -> str | None:
    """A greedy text that a later start can be compared by. None if there is none to be had."""
    if greeting.text.strip():
        return greeting.text
    if upstream.task == "generate":  # A first token may have no text, as the one that opens the reasoning.
        with suppress(NotSane, HttpError, *BAD_REPLY):  # The trials then say why.
            return _generate(upstream, {"prompt": "a b c d", "max_tokens": 2}, timeout).get("text")
    return None


def doubtful(message: str, doubts: list[str], **details: str) -> StokerError:
    evidence = {**details, "evidence": doubts}
    return StokerError("sanity-doubtful", message, None, ExitCode.ENGINE_FAILED, evidence, phase="start")


def _find_doubts(
    upstream: Upstream, timeout: float, needs_chat: bool, chat_refusal: _Refused | None
) -> list[str]:
    doubts: list[str] = []
    choices = []
    replies = []
    for trial in TRIALS:
        try:
            choices.append(choice := _complete(upstream, trial, timeout))
            doubt = judge(trial, choice)
        except _Refused as refusal:
            if refusal.is_failure:
                raise
            doubt = f"it could not be asked to {trial.task}: {refusal}"
        if doubt and not doubts:
            with suppress(_Refused):
                replies.append(_chat(upstream, trial.request, CHAT_TOKENS, timeout))
                doubt = None if re.search(trial.answer, replies[-1], re.I) else doubt
        doubts += [doubt] if doubt else []
    if chat_refusal and not choices:
        raise chat_refusal
    if doubts and not chat_refusal:
        later_refusal = greet(upstream, timeout, needs_chat, "Hi").refusal
        if later_refusal:
            raise NotSane("engine-failed", f"it stopped answering during the trials: {later_refusal}")
    # Without log-probabilities, NaN shows only as one and the same token, whatever the prompt.
    texts = [*(choice.get("text") or "" for choice in choices), *replies]
    if doubts and len(texts) > 1 and not any(map(_steps, choices)) and len(set("".join(texts))) <= 1:
        raise NotSane("dtype-overflow", f"it wrote only {', '.join(repr(text[:8]) for text in texts)}")
    return doubts


def _find_doubts_in_rewriting(upstream: Upstream, timeout: float) -> list[str]:
    """An encoder-decoder answers a text, and does not continue it. One right answer shows that it reads."""
    doubts = []
    for trial in REWRITING_TRIALS:
        choice = _complete(upstream, trial, timeout)
        _steps(choice)  # which refuses NaN
        if re.search(trial.answer, text := choice.get("text") or ""):
            return []
        doubts.append(f"asked to {trial.task}, it wrote {text!r}, without {trial.expected!r}")
    return doubts


def judge(trial: TextTrial, choice: Mapping[str, Any]) -> str | None:
    """What is wrong with a completion, if anything. A likely right token will do, even if it came second."""
    text = choice.get("text") or ""
    wrong = f"asked to {trial.task}, it wrote {text!r} for {trial.expected!r}"
    if probabilities := list(_probabilities(_steps(choice), _letters(trial.expected))):
        least = min(probabilities)
        return None if least >= LEAST_PROBABILITY else f"{wrong}, to which it gave {least:.1%}"
    return None if _letters(text) and _fits(text, _letters(trial.expected)) else wrong


def _probabilities(steps: list[Step], expected: str) -> Iterator[float]:
    """The probability of a right token at each step, up to the first wrong one. White space is skipped."""
    for token, logprob, alternatives in steps:
        if not expected:
            return
        if not _letters(token):
            continue
        # Tokens that differ only in their space may share one entry, so the written one is taken as given.
        logprobs = {**alternatives, token: logprob}
        yield sum(math.exp(value) for other, value in logprobs.items() if _fits(other, expected))
        if not _fits(token, expected):
            return
        expected = expected[len(_letters(token)) :]


def _fits(token: str, expected: str) -> bool:
    """Whether a token goes on as expected. Some tokenizers give the space before a digit its own token."""
    letters = _letters(token)
    if not letters:
        return token in (" ", "Ġ", "▁")
    return expected.startswith(letters) or letters.startswith(expected)


def _letters(text: str) -> str:
    return re.sub(r"[\sĠ▁]", "", text)  # Some engines show a token's space as its vocabulary spells it.


def _steps(choice: Mapping[str, Any]) -> list[Step]:
    found = choice.get("logprobs") or {}
    if any(value is None or math.isnan(value) for value in found.get("token_logprobs") or ()):
        raise NotSane("dtype-overflow", "its log-probabilities are NaN")
    columns = (found.get(key) or () for key in ("tokens", "token_logprobs", "top_logprobs"))
    return [(token, logprob, others or {}) for token, logprob, others in zip(*columns, strict=False)]


def _chat(upstream: Upstream, text: str, tokens: int, timeout: float) -> str:
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens}
    message = _generate(upstream, body, timeout).get("message") or {}
    return "".join(message.get(key) or "" for key in ("reasoning_content", "reasoning", "content"))


def _complete(upstream: Upstream, trial: TextTrial, timeout: float) -> dict[str, Any]:
    body = {"prompt": trial.prompt, "max_tokens": trial.tokens}
    if "logprobs" not in upstream.api.lacks:
        with suppress(_Refused):  # An attached engine has not said what it lacks.
            choice = _generate(upstream, {**body, "logprobs": ALTERNATIVES}, timeout)
            return {**choice, "logprobs": completion_logprobs(choice.get("logprobs") or {})}
    return _generate(upstream, body, timeout)


def _generate(upstream: Upstream, body: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    asked = Request({"temperature": 0, **body})
    status, reply = request(upstream, "POST", asked.route, upstream.request_body(asked), timeout)
    if status == 200:
        choice = dict(json.loads(reply)["choices"][0])
        if choice.get("finish_reason") not in FAILED_REASONS:
            return choice
        status = 500
    if NOT_A_NUMBER.search(reply):
        raise NotSane("dtype-overflow", f"HTTP {status}: {reply[:400]}")
    raise _Refused(min(status, upstream.api.read_error(status, reply.encode()).status), reply)
