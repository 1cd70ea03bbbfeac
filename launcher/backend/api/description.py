"""How an engine's HTTP routes differ from OpenAI's."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from launcher.backend.api.http_error import HttpError
from launcher.backend.api.pooling_api import PoolingApi
from launcher.backend.api.request import Json, Request
from launcher.backend.api.stages import RunningEngine, Stage
from launcher.backend.api.token_routes import TokenRoutes
from launcher.models.answer_rules import NEUTRAL_SAMPLING

# Ways to shape a reply that only some engines have. The others would ignore them, and answer with a 200.
EXTENSIONS = frozenset(
    """guided_choice guided_regex guided_grammar guided_options constrained_completions
    chat_template_kwargs continue_final_message prompt_logprobs ignore_eos min_tokens bad_words
    allowed_token_ids stop_token_ids include_stop_str_in_output truncate_prompt_tokens use_beam_search
    best_of suffix functions add_special_tokens cache_salt""".split()
)
ALL_SAMPLING = frozenset(NEUTRAL_SAMPLING)
SeparatesCaches = Literal["always", "if told", "never"]


@dataclass(frozen=True)
class EngineLoad:
    """What an engine reports of its own load. The gateway estimates what is left out."""

    waiting: int = 0  # requests
    cache_use: float | None = None  # from 0 to 1


@dataclass(frozen=True)
class Api:
    """How an engine's routes differ from OpenAI's. For what no field says, add a stage or subclass this."""

    extra_routes: frozenset[str] = frozenset()  # /v1/embeddings, if it has that for a model that generates
    lacks: frozenset[str] = frozenset()  # request fields that it cannot honour
    extensions: frozenset[str] | None = None  # beyond OpenAI's fields; None: any field is passed on to it
    # The sampling fields in which it is sent the model's defaults, where a request leaves them out.
    sampling: frozenset[str] = frozenset({"temperature", "top_p"})
    finish_reasons: Mapping[str, str] = field(default_factory=dict)  # from its words to OpenAI's
    reads_token_ids: bool = True  # False: a prompt must be text
    reads_named_tool: bool = True  # False: it is offered only the named tool, and required to call it
    forces_calls: bool = True  # False: the model first replies freely, and is forced only if it does not call
    joins_tools_and_schema: bool = False  # True: a reply under a schema can still be a tool call
    # The strict tools whose calls it holds: all, or those with a plain schema. The gateway corrects others.
    strict_tools: Literal["none", "plain", "all"] = "none"
    gives_several_replies: bool = True  # False: `n` and a list of prompts are sent as one request each
    rewrite: Callable[[Json], Json] | None = None  # changes a request's JSON just before it is sent
    # Its own pipeline stages, each a `BackendStage` or what makes one. The last is nearest to the engine.
    stages: tuple[Callable[[Stage, RunningEngine], Stage], ...] = ()
    gets_rendered_chats: bool = False  # True: a stage sends it the prompt of `RunningEngine.render`
    token_routes: TokenRoutes | None = None  # None: the gateway reads the model's tokenizer.json
    pooling: PoolingApi | None = None  # None: it truncates, normalises and activates as the model says
    owner: str | None = None  # `owned_by` in its list of models, by which --attach recognises it
    # Whether one API key's cached prompts are kept from another's. "always": it takes `cache_salt`, or has
    # no prefix cache. "if told": `launch` sees to it when `Site.has_several_key_names`.
    separates_caches: SeparatesCaches = "never"

    @cached_property
    def missing(self) -> frozenset[str]:
        """All the features that the gateway refuses for this engine."""
        missing = self.lacks
        if self.extensions is not None:
            missing |= EXTENSIONS - self.extensions
        if not self.reads_token_ids:
            missing |= {"token_prompts"}
        return missing

    def is_known_to_have(self, feature: str) -> bool:
        if feature in EXTENSIONS:
            return feature in (self.extensions or ())
        return feature not in self.missing

    def check(self, request: Request) -> None:
        """Raise `HttpError` for a request that the engine cannot honour, although it lacks no field."""

    def request_body(self, request: Request, model: str) -> Json:
        """The JSON that the engine is sent. `model` is the engine's own name for the model."""
        body = {**request.fields, "model": model}
        if request.named_tool and not self.reads_named_tool:
            body |= {**request.only_named_tool, "tool_choice": "required"}
        if request.streams:
            body["stream_options"] = {**body.get("stream_options", {}), "include_usage": True}
        return self.rewrite(body) if self.rewrite else body

    def read_error(self, status: int, body: bytes) -> HttpError:
        """The client's error for a reply of the engine whose status is not 200."""
        return HttpError.from_engine(status, body)

    async def read_load(self, get: Callable[[str], Awaitable[str]]) -> EngineLoad:
        """Ask the engine for its load, for /metrics. `get` gives the page at a route, or "" on failure."""
        return EngineLoad()

    def default_concurrency(self) -> int | None:
        """The concurrency to assume for an attached engine, if the user has not given it."""
        return None
