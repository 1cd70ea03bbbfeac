"""The stage that refuses a constraint that cannot be held, and fails a finished reply that breaks one."""

from collections import defaultdict
from contextlib import aclosing
from dataclasses import dataclass, field

from launcher.backend.api import Delta, Events, HttpError, Json, Request, Stage, expand
from launcher.backend.api.constraints import on_schema_thread
from launcher.chat_formats.tool_parser import join_calls
from launcher.gateway.checks.constraints import Constraints, read_constraints
from launcher.gateway.tokens import Tokenizer
from launcher.gateway.upstream import Upstream

FINISHED = ("stop", "tool_calls")


@dataclass
class _Reply:
    texts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def fault(self, constraints: Constraints, echoed: int) -> str | None:
        if self.calls:
            return next(filter(None, map(constraints.fault_in_call, join_calls(self.calls))), None)
        return constraints.fault_in_answer("".join(self.texts)[echoed:])


@dataclass
class CheckReply:
    inner: Stage
    upstream: Upstream
    tokenizer: Tokenizer

    def __call__(self, request: Request) -> Events:
        return (
            self._checked(request)
            if request.has_constraint or request.strict_functions
            else self.inner(request)
        )

    async def _checked(self, request: Request) -> Events:
        """A stream's text passes at once. Only its end waits for the check."""
        constraints = await on_schema_thread(read_constraints, request)
        replies: dict[int, _Reply] = defaultdict(_Reply)
        async with aclosing(self.inner(request)) as events:
            async for event in events:
                for delta in expand(event):
                    if not isinstance(delta, Delta):
                        continue
                    reply = replies[delta.index]
                    reply.texts.append(delta.text)
                    reply.calls += delta.calls
                    if delta.finish_reason in FINISHED:
                        echoed = await self._echoed(request, delta.index)
                        if fault := await on_schema_thread(reply.fault, constraints, echoed):
                            raise self._failure(request, fault)
                yield event

    async def _echoed(self, request: Request, index: int) -> int:
        """The characters of the prompt with which a reply begins."""
        if not request.fields.get("echo"):
            return 0
        prompt = request.prompts[index // request.fields.get("n", 1)]
        return len(prompt if isinstance(prompt, str) else await self.tokenizer.decode(prompt))

    def _failure(self, request: Request, fault: str) -> HttpError:
        stops = set(request.fields.get("stop", ())) - set(self.upstream.chat_stops)
        if stops or request.fields.get("stop_token_ids"):
            message = f"The reply ended before it kept its schema, choice or regex: {fault}. Leave out stop."
            return HttpError(400, message, "invalid_reply", "stop")
        message = f"{self.upstream.backend} wrote a reply that breaks its schema, choice or regex: {fault}."
        return HttpError(502, f"{message} Try again.", "invalid_reply")
