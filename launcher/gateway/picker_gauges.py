"""The gauges that the endpoint picker of the Gateway API's inference extension reads.

They have vLLM's names, which the picker expects unless told otherwise. It reads only one series of each, so
that one is for the whole server.
"""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

BLOCK_TOKENS = 16  # The picker compares prompts in blocks of this size.


def picker_gauges(families: Sequence[Metric]) -> Iterator[Metric]:
    """Sum up the series of the server's models."""
    values = {family.name: [sample.value for sample in family.samples] for family in families}
    waiting = sum(values.get("stoker_requests_waiting", ()))
    running = sum(values.get("stoker_requests_running", ()))
    cache_use = max(values.get("stoker_cache_usage_ratio", ()), default=0)
    blocks = int(sum(values.get("stoker_cache_size_tokens", ()))) // BLOCK_TOKENS
    yield GaugeMetricFamily("vllm:num_requests_waiting", "Requests that wait, for all models.", waiting)
    yield GaugeMetricFamily("vllm:num_requests_running", "Requests that run, for all models.", running)
    yield GaugeMetricFamily("vllm:kv_cache_usage_perc", "The fullest KV cache, from 0 to 1.", cache_use)
    yield _info(
        "vllm:cache_config_info",
        "The size of the KV caches; 0 if it is not known.",
        block_size=str(BLOCK_TOKENS),
        num_gpu_blocks=str(blocks),
    )
    # Without it, the picker reports each of its scrapes as failed.
    yield _info(
        "vllm:lora_requests_info",
        "Adapters are merged into the model, so none is loaded for a request.",
        max_lora="0",
        running_lora_adapters="",
        waiting_lora_adapters="",
    )


def _info(name: str, text: str, **labels: str) -> Metric:
    family = GaugeMetricFamily(name, text, labels=list(labels))
    family.add_metric(list(labels.values()), 1)
    return family
