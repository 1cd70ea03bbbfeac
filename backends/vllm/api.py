"""How vLLM's routes differ from OpenAI's."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from launcher.backend import Job
from launcher.backend.api import ALL_SAMPLING, EXTENSIONS, Api, EngineLoad, TokenRoutes

from .. import common
from . import parsers, prompts
from .constraints import SendConstraint, SendTools
from .pooler_config import VllmPoolingApi
from .reply_end import DropEndLogprob, LimitToContext

WAITING = "vllm:num_requests_waiting"
CACHE_USE = "vllm:kv_cache_usage_perc"


class VllmApi(Api):
    async def read_load(self, get: Callable[[str], Awaitable[str]]) -> EngineLoad:
        """Each gauge has one sample for each copy of the model."""
        from prometheus_client.parser import text_string_to_metric_families as parse

        # Parsing the whole page would hold up every stream.
        lines = [
            line for line in (await get("/metrics")).splitlines() if line.startswith((WAITING, CACHE_USE))
        ]
        try:
            samples = [sample for family in parse("\n".join(lines)) for sample in family.samples]
        except ValueError:
            return EngineLoad()
        waiting = sum(sample.value for sample in samples if sample.name == WAITING)
        cache_use = max((sample.value for sample in samples if sample.name == CACHE_USE), default=None)
        return EngineLoad(round(waiting), cache_use)


API = VllmApi(
    extensions=(EXTENSIONS - {"best_of", "functions", "suffix"}) | {"priority"},
    stages=(SendConstraint, SendTools, common.SendEndTokens, DropEndLogprob, LimitToContext),
    gets_rendered_chats=True,
    token_routes=TokenRoutes(),
    pooling=VllmPoolingApi(raw={"use_activation": False}, normalized={"use_activation": True}),
    owner="vllm",
    separates_caches="always",
)


def api_for(job: Job) -> Api:
    api = replace(API, sampling=_defaults_to_send(job), gets_rendered_chats=prompts.gets_rendered_chats(job))
    if api.gets_rendered_chats:
        api = replace(api, stages=(prompts.SendRenderedChat, *api.stages))
    if prompts.has_mistral_files(job.model):
        api = replace(api, stages=(prompts.SendMistralChat, *api.stages))
    is_parsed = job.arguments.has("--tool-call-parser") or bool(parsers.for_tools(job))
    return common.with_tools_if(api, parsers.shows_tools(job) and is_parsed)


def _defaults_to_send(job: Job) -> frozenset[str]:
    """The sampling fields for which the user has not given vLLM a default."""
    if job.arguments.has("--generation-config"):
        return frozenset()
    words = " ".join(job.arguments.words).replace("-", "_")
    _, _, overrides = words.partition("__override_generation_config")  # JSON, or a flag for each key
    return frozenset(name for name in ALL_SAMPLING if name not in overrides)
