"""How vLLM's routes differ from OpenAI's."""

from collections.abc import Awaitable, Callable

from launcher.backend.api import EXTENSIONS, Api, EngineLoad, PoolingApi, TokenRoutes

from .constraints import SendConstraint, SendTools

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
    extensions=EXTENSIONS - {"best_of", "functions", "suffix"},
    stages=(SendConstraint, SendTools),
    token_routes=TokenRoutes(),
    pooling=PoolingApi(raw={"use_activation": False}, normalized={"use_activation": True}),
    owner="vllm",
)
