"""How llama-server's routes differ from OpenAI's."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from launcher.backend import GgufTask, Job, PromptTemplate, api
from launcher.backend.api import Ask, HttpError, Json, TokenLayout

from .. import common
from . import drafting
from .admission import Claim, KvAdmission
from .answers.build import RunningBuild
from .answers.chat_template import wrapped_chat
from .answers.drafted_tokens import JoinScoredStreams, RescoreDrafts, SkipDrafts
from .answers.logprobs import ShapeLogprobs
from .answers.prompts import DropEcho, SendPrompt
from .answers.sampling import SampleAndStop, defaults_to_send
from .constraints import SendConstraint, SendTools, with_constraint
from .install.binary import LlamaServer
from .overflow import DEFAULT_SLOTS, AdmitAndRetry
from .pooling_models import BATCH_TOKENS
from .server_flags import UserFlags
from .slot_owners import SlotOwners, UseOwnSlot, separation_for

# It answers these mistakes of the client, or of the model, with the status 500.
CLIENT_ERRORS = re.compile(
    rb"(?i)failed to parse|json\.exception|jinja|template|_M_range_check|grammar"
    rb"|not supported|unsupported|invalid (?!input batch)|too large to process"
    rb"|output that does not match"
)


def _rewrite(body: Json) -> Json:
    if "repetition_penalty" in body:
        body["repeat_penalty"] = body.pop("repetition_penalty")
    return with_constraint(body)


class LlamaCppTokenRoutes(api.TokenRoutes):
    _has_count_route = True  # Old builds lack it.

    async def encode(self, ask: Ask, text: str, add_special_tokens: bool) -> list[int]:
        return list(await ask("/tokenize", {"content": text, "add_special": add_special_tokens}, "tokens"))

    async def decode(self, ask: Ask, tokens: list[int]) -> str:
        return str(await ask("/detokenize", {"tokens": tokens}, "content"))

    async def encode_chat(self, ask: Ask, chat: Json) -> list[int]:
        return await self.encode(ask, await self.render_chat(ask, chat), add_special_tokens=True)

    async def count_chat(self, ask: Ask, chat: Json, has_media: bool) -> int | None:
        if self._has_count_route:
            try:
                return int(await ask("/v1/chat/completions/input_tokens", chat, "input_tokens"))
            except HttpError as error:
                if error.status != 404:
                    raise
                self._has_count_route = False
        if has_media:  # A rendered image is only a marker.
            return None
        return len(await self.encode_chat(ask, chat))

    async def render_chat(self, ask: Ask, chat: Json) -> str:
        return str(await ask("/apply-template", chat, "prompt"))


@dataclass
class WrapperTokenRoutes(LlamaCppTokenRoutes):
    """For an engine whose template prints our prompt. It is asked only about chats with images."""

    template: PromptTemplate

    async def count_chat(self, ask: Ask, chat: Json, has_media: bool) -> int | None:
        return await super().count_chat(ask, await self._wrapped(chat), has_media)

    async def render_chat(self, ask: Ask, chat: Json) -> str:
        return await super().render_chat(ask, await self._wrapped(chat))

    async def _wrapped(self, chat: Json) -> Json:
        with api.refusing_messages():
            return chat | await asyncio.to_thread(wrapped_chat, self.template, chat)


class TokenBatcher(api.Batcher):
    """Keeps at most BATCH_TOKENS in flight, or one longer input. The engine may fail with more."""

    def __init__(self) -> None:
        self._admission = KvAdmission(BATCH_TOKENS)

    async def batches(self, lengths: Sequence[int]) -> AsyncGenerator[slice, None]:
        start = 0
        while start < len(lengths):
            end = start + 1
            tokens = lengths[start]
            while end < min(len(lengths), start + api.BATCH_INPUTS) and tokens + lengths[end] <= BATCH_TOKENS:
                tokens += lengths[end]
                end += 1
            async with self._admission.reserve(Claim(tokens)):
                yield slice(start, end)
            start = end


class LlamaCppPoolingApi(api.PoolingApi):
    def tokenizer_file(self) -> str:
        return GgufTask.TOKENIZER

    def batcher(self) -> api.Batcher:
        return TokenBatcher()

    def pair_layout(self, tokenizer: Any) -> TokenLayout:
        """The engine has no token types, so our conversion gives each type its own copy of the vocabulary."""
        sample = tokenizer.encode("a", "a")
        gaps: list[list[int]] = [[]]
        shifts = []
        was_special = True
        for token, kind, is_special in zip(
            sample.ids, sample.type_ids, sample.special_tokens_mask, strict=True
        ):
            shift = kind * tokenizer.get_vocab_size()
            if is_special:
                gaps[-1].append(token + shift)
            elif was_special:
                gaps.append([])
                shifts.append(shift)
            was_special = is_special
        return TokenLayout(gaps, shifts)


class LlamaCppApi(api.Api):
    def read_error(self, status: int, body: bytes) -> HttpError:
        is_clients_fault = status == 500 and CLIENT_ERRORS.search(body)
        return super().read_error(400 if is_clients_fault else status, body)

    def default_concurrency(self) -> int:
        return DEFAULT_SLOTS


API = LlamaCppApi(
    extra_routes=frozenset({"/v1/embeddings"}),
    lacks=frozenset({"echo"}),
    extensions=frozenset(
        """guided_choice guided_regex guided_grammar constrained_completions chat_template_kwargs
        continue_final_message ignore_eos add_special_tokens cache_prompt""".split()
    ),
    gets_rendered_chats=True,
    reads_named_tool=False,
    forces_calls=False,
    gives_several_replies=False,  # Each is admitted, and recovers from an overflow, on its own.
    rewrite=_rewrite,
    stages=(SendConstraint, AdmitAndRetry, ShapeLogprobs, DropEcho),
    token_routes=LlamaCppTokenRoutes(),
    pooling=LlamaCppPoolingApi(raw={"embd_normalize": -1}, normalized={"embd_normalize": 2}),
    owner="llamacpp",
)


def api_for(job: Job, server: LlamaServer) -> api.Api:
    flags = UserFlags(job.settings.engine_args)
    has_own_template = flags.has("--chat-template", "--chat-template-file")
    lacks = API.lacks
    extensions = {*(API.extensions or ()), "stop_token_ids"}
    if server.is_patched:
        extensions.add("repeat_last_n")
    else:  # Upstream's penalties count the prompt. A bias can undo only that of frequency, without a window.
        lacks |= {"presence_penalty"}
    planned = replace(
        API,
        lacks=lacks,
        extensions=frozenset(extensions),
        sampling=defaults_to_send(flags),
        separates_caches=separation_for(job, server),
    )
    return common.with_tools_if(planned, has_own_template or job.model.shows_tools)


def running_api(
    job: Job,
    server: LlamaServer,
    template: PromptTemplate | None,
    build: RunningBuild,
    has_parsers: bool,
    owners: SlotOwners | None,
) -> api.Api:
    """The routes of an engine that we start, which is told what the model's files say."""
    planned = api_for(job, server)
    _, *middle, echo = planned.stages
    constrain = partial(SendConstraint, has_plain_replies=bool(template) and not build.parses_replies)
    tools = (SendTools,) if template else ()  # Otherwise the prompt would show what that makes of them.
    prompt = partial(SendPrompt, build=build)
    sample = partial(SampleAndStop, build=build)
    stages: tuple[Callable[[api.Stage, api.RunningEngine], api.Stage], ...]
    stages = (constrain, *middle, prompt, *tools, echo, sample)
    if owners:
        stages = (*stages, partial(UseOwnSlot, owners=owners))
    if build.speculates and drafting.is_by_request(server):
        stages = (*stages, SkipDrafts)
    elif build.speculates and not server.has_flag(drafting.SINCE):
        stages = (JoinScoredStreams, *stages, RescoreDrafts)
    return replace(
        common.with_tools_if(planned, has_parsers),
        strict_tools="plain" if template else "none",
        stages=stages,
        token_routes=WrapperTokenRoutes(template) if template else planned.token_routes,
    )
