"""Runs requests on an engine whose shared cache can overflow, so that none fails because of another.

Most replies end long before their limit, so more are admitted than could all reach it. If the cache does
overflow, each request goes again with room for its whole limit. A stream goes on from the text that it has
sent. One that could not, because it follows a grammar or calls tools, has that room from the start.
"""

import json
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from launcher.gateway.adapt import for_engine
from launcher.gateway.admission import Claim, KvAdmission
from launcher.gateway.engine_client import EngineClient
from launcher.gateway.errors import HttpError, parse_reply
from launcher.gateway.load import Load, Run
from launcher.gateway.request import PREFILL, Request
from launcher.gateway.streams import event, payloads
from launcher.gateway.tokens import Tokenizer

FEWEST_IMAGE_TOKENS = 64
# Inside a JSON string a quote is escaped, so generated text cannot match these.
ERROR_EVENT = re.compile(rb'^data: ?\{"error".*', re.M)
SENT_TEXT = re.compile(rb'"(content|text|reasoning_content)": ?"((?:[^"\\]|\\.)*)"')
UNRESUMABLE = frozenset({"logprobs", "n_probs", "echo", *PREFILL})


class SharedCache:
    """Each request that it is given has one prompt and one reply."""

    def __init__(
        self, client: EngineClient, tokenizer: Tokenizer, load: Load, tokens: int, concurrency: int
    ) -> None:
        self._client, self._tokenizer, self._upstream = client, tokenizer, client.upstream
        self._admission, self._load = KvAdmission(tokens), load
        self._context = self._upstream.context or tokens
        self._usual_reply = tokens // (2 * concurrency)

    async def ask(self, request: Request, run: Run) -> dict[str, Any]:
        body, run.prompt_tokens = for_engine(request, self._upstream), await self._count(request)
        claim = self._claim(request, run.prompt_tokens)
        try:
            async with self._admission.reserve(claim):
                self._load.send(run)
                return await self._client.ask(request.route, body, request.id)
        except HttpError as error:
            if not self._is_overflow(error):
                raise
        async with self._admission.reserve(Claim(claim.most), is_urgent=True):
            return await self._client.ask(request.route, body, request.id)

    async def stream(self, request: Request, run: Run) -> AsyncGenerator[bytes, None]:
        prompt_tokens, sent = await self._count(request), _Sent()
        claim, run.prompt_tokens = self._claim(request, prompt_tokens), prompt_tokens
        can_resume = prompt_tokens is not None and await self._can_resume(request)
        try:
            async with (
                self._admission.reserve(claim if can_resume else Claim(claim.most)),
                aclosing(self._events(request)) as batches,
            ):
                self._load.send(run)
                async for events in batches:
                    sent.add(events)
                    yield events
            return
        except HttpError as error:
            if not self._is_overflow(error) or (sent.texts and not can_resume):
                raise
        rest = sent.continuing(request)
        written = max(0, (await self._tokenizer.count(rest) or 0) - (prompt_tokens or 0))
        if "max_tokens" in rest.fields:
            rest = rest.changed(max_tokens=max(1, rest.fields["max_tokens"] - written))
        async with (
            self._admission.reserve(Claim(claim.most), is_urgent=True),
            aclosing(self._events(rest)) as batches,
        ):
            async for events in batches:
                yield sent.as_same_reply(events, prompt_tokens or 0)

    async def _events(self, request: Request) -> AsyncGenerator[bytes, None]:
        body = for_engine(request, self._upstream)
        async with aclosing(self._client.stream(request.route, body, request.id)) as batches:
            async for events in batches:
                failure = ERROR_EVENT.search(events)
                yield events[: failure.start()] if failure else events
                if failure:
                    raise HttpError.from_stream(parse_reply(failure[0][5:]))

    async def _count(self, request: Request) -> int | None:
        """The engine would unpack all images of a prompt before it found that to be too long."""
        counted = await self._tokenizer.count(request)
        fewest = FEWEST_IMAGE_TOKENS * request.media_parts if counted is None else counted
        if request.media_parts and fewest >= self._context:
            message = f"The prompt has {fewest} tokens or more, and the context holds {self._context}."
            raise HttpError(400, message, "context_length_exceeded")
        return counted

    def _claim(self, request: Request, prompt_tokens: int | None) -> Claim:
        if prompt_tokens is None:
            return Claim(self._context, self._usual_reply)
        reply = request.fields.get("max_tokens", self._context)
        most = min(self._context, prompt_tokens + reply)
        return Claim(most, min(most, prompt_tokens + self._usual_reply))

    def _is_overflow(self, error: HttpError) -> bool:
        return bool(re.search(self._upstream.api.overflow_error or "", error.message))

    async def _can_resume(self, request: Request) -> bool:
        is_plain = not (request.offers_tools or request.is_constrained or UNRESUMABLE & request.fields.keys())
        return is_plain and (not request.is_chat or await self._tokenizer.can_continue(request))


class _Sent:
    """What a stream has given its client so far."""

    def __init__(self) -> None:
        self.texts: dict[bytes, bytearray] = {}  # by their field, as JSON spells them
        self._head: dict[str, Any] = {}

    def add(self, events: bytes) -> None:
        if not self._head and (first := next(payloads(events), None)):
            self._head = {key: value for key, value in parse_reply(first).items() if key in ("id", "created")}
        for name, text in SENT_TEXT.findall(events):
            self.texts.setdefault(name, bytearray()).extend(text)

    def continuing(self, request: Request) -> Request:
        texts = {name.decode(): json.loads(b'"' + text + b'"') for name, text in self.texts.items() if text}
        if not texts:
            return request
        if request.is_chat:
            begun = {"role": "assistant", "content": "", **texts}
            return request.changed(messages=[*request.fields["messages"], begun], **PREFILL)
        prompt = request.prompts[0]  # The engine takes a list of token ids and text as one prompt.
        return request.changed(
            prompt=prompt + (texts["text"] if isinstance(prompt, str) else [texts["text"]])
        )

    def as_same_reply(self, events: bytes, prompt_tokens: int) -> bytes:
        documents = [
            parse_reply(payload) | self._head for payload in payloads(events) if payload != b"[DONE]"
        ]
        for document in documents:
            if (usage := document.get("usage")) and self.texts:
                total = usage["total_tokens"]
                counts = {"prompt_tokens": prompt_tokens, "completion_tokens": total - prompt_tokens}
                document["usage"] = {**counts, "total_tokens": total}
        return b"".join(map(event, documents))
