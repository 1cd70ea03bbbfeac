"""How vLLM's routes differ from OpenAI's."""

from launcher.backend import EXTENSIONS, Api, PoolingApi, TokenRoutes

API = Api(
    extensions=EXTENSIONS - {"best_of", "functions"},
    token_routes=TokenRoutes(),
    owner="vllm",
    pooling=PoolingApi(raw={"use_activation": False}, normalized={"use_activation": True}),
    load_gauges={"waiting": "vllm:num_requests_waiting", "cache_use": "vllm:kv_cache_usage_perc"},
)
