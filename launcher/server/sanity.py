"""The sanity check: an engine must do what any working language model can, before it gets a client's request.

The trials are plain text, so they need no chat tuning, knowledge or particular language. Repeating a line
shows that attention and positions work. Counting shows that the tokens mean what the model learned.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from launcher.causes import ExitCode
from launcher.errors import StokerError
from launcher.gateway.normalizer import normalize_completion
from launcher.gateway.upstream import Upstream
from launcher.server.readiness import BAD_REPLY, request

# For each right token. Sound models of 70M parameters at 4 bits give over 0.2; damaged ones under 0.03.
LEAST_PROBABILITY = 0.08
ALTERNATIVES = 5
NOT_A_NUMBER = re.compile(r"\bnan\b", re.I)
GREETING = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


@dataclass(frozen=True)
class Trial:
    task: str
    prompt: str
    expected: str
    tokens: int


LINE = "lamp river seven cloud stone bread window tiger"
TRIALS = (
    Trial("repeat a line", f"{LINE}\n{LINE}\nlamp river", " seven cloud stone", tokens=4),
    Trial("count to 7", "1, 2, 3, 4, 5, 6,", " 7", tokens=2),
)


class NotSane(Exception):
    """The engine cannot be served at all."""

    def __init__(self, cause: str, what: str) -> None:
        super().__init__(what)
        self.cause = cause


class _Refused(Exception):
    def __init__(self, status: int, reply: str) -> None:
        super().__init__(f"HTTP {status}: {reply[:400]}")
        self.status = status


def find_doubts(upstream: Upstream, timeout: float, needs_chat: bool) -> list[str]:
    """What the model failed at; nothing if it is sound."""
    try:
        return _find_doubts(upstream, timeout, needs_chat)
    except BAD_REPLY as error:
        raise NotSane("engine-failed", f"no valid reply: {error!r}") from error


def doubtful(message: str, doubts: list[str], **details: str) -> StokerError:
    evidence = {**details, "evidence": doubts}
    return StokerError("sanity-doubtful", message, None, ExitCode.ENGINE_FAILED, evidence, phase="start")


def _find_doubts(upstream: Upstream, timeout: float, needs_chat: bool) -> list[str]:
    doubts, refusals, choices = [], [], []
    try:
        _generate(upstream, "/v1/chat/completions", GREETING, timeout)
    except _Refused as refusal:
        is_template = "template" in str(refusal).lower()
        if is_template and not needs_chat:
            doubts.append(f"it cannot chat: {refusal}")
        elif is_template or refusal.status >= 500:
            raise NotSane("chat-template-broken" if is_template else "engine-failed", str(refusal)) from None
        refusals.append(refusal)  # Or the context is too short for the template.
    for trial in TRIALS:
        try:
            choices.append(choice := _complete(upstream, trial, timeout))
        except _Refused as refusal:
            refusals.append(refusal)
            doubts.append(f"it could not be asked to {trial.task}: {refusal}")
        else:
            doubts += filter(None, [judge(trial, choice)])
    if len(refusals) > len(TRIALS):
        raise NotSane("engine-failed", str(refusals[0]))
    # Without log-probabilities, NaN shows only as one and the same token, whatever the prompt.
    texts = [choice.get("text") or "" for choice in choices]
    if len(texts) == len(TRIALS) and not any(map(_steps, choices)) and len(set("".join(texts))) <= 1:
        raise NotSane("dtype-overflow", f"it wrote only {', '.join(map(repr, texts))}")
    return doubts


def judge(trial: Trial, choice: Mapping[str, Any]) -> str | None:
    """A right token that came second will do, so a weak model is not judged by one close call."""
    text = choice.get("text") or ""
    wrong = f"asked to {trial.task}, it wrote {text!r} for {trial.expected!r}"
    if probabilities := list(_probabilities(_steps(choice), _letters(trial.expected))):
        least = min(probabilities)
        return None if least >= LEAST_PROBABILITY else f"{wrong}, to which it gave {least:.1%}"
    written, expected = _letters(text), _letters(trial.expected)
    return None if written and (written.startswith(expected) or expected.startswith(written)) else wrong


def _probabilities(steps: list[tuple[str, Mapping[str, float]]], expected: str) -> Iterator[float]:
    """Of going on rightly, at each step up to the first wrong one. White space is passed over."""
    for token, alternatives in steps:
        if not expected:
            return
        if token.isspace():
            continue
        yield sum(math.exp(value) for other, value in alternatives.items() if _fits(other, expected))
        if not _fits(token, expected):
            return
        expected = expected[len(_letters(token)) :]


def _fits(token: str, expected: str) -> bool:
    """Some tokenizers write the space before a digit as a token of its own."""
    letters = _letters(token)
    return (expected.startswith(letters) or letters.startswith(expected)) if letters else token == " "


def _letters(text: str) -> str:
    return re.sub(r"[\sĠ▁]", "", text)  # Some engines show a token's space as its vocabulary spells it.


def _steps(choice: Mapping[str, Any]) -> list[tuple[str, Mapping[str, float]]]:
    """Each token that was written, with the likeliest ones and their log-probabilities."""
    found = choice.get("logprobs") or {}
    if any(value is None or math.isnan(value) for value in found.get("token_logprobs") or ()):
        raise NotSane("dtype-overflow", "its log-probabilities are NaN")
    steps = zip(found.get("tokens") or (), found.get("top_logprobs") or (), strict=False)
    return [(token, alternatives) for token, alternatives in steps if alternatives]


def _complete(upstream: Upstream, trial: Trial, timeout: float) -> dict[str, Any]:
    body = {"prompt": trial.prompt, "max_tokens": trial.tokens}
    if "logprobs" not in upstream.api.lacks:
        try:
            choice = _generate(upstream, "/v1/completions", {**body, "logprobs": ALTERNATIVES}, timeout)
            normalize_completion(choice, None)
            return choice
        except _Refused:
            pass  # An attached engine has not said what it lacks.
    return _generate(upstream, "/v1/completions", body, timeout)


def _generate(upstream: Upstream, route: str, body: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    status, reply = request(
        upstream, "POST", route, {"model": upstream.model_name, "temperature": 0, **body}, timeout
    )
    if status == 200:
        return dict(json.loads(reply)["choices"][0])
    if NOT_A_NUMBER.search(reply):
        raise NotSane("dtype-overflow", f"HTTP {status}: {reply[:400]}")
    raise _Refused(status, reply)
