"""What /metrics reports: one registry, in which each series has the label `model`."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, Metric, generate_latest

from launcher.backend.api import Usage
from launcher.gateway.caller import current_caller
from launcher.gateway.picker_gauges import picker_gauges

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
TOKEN_SECONDS = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)
PLAN_LABELS = ("backend", "device", "devices", "dtype", "quantization", "context", "task")
NO_MODEL = ""


class Metrics:
    """The metrics of one server."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._families: dict[str, Any] = {}
        self.requests = self.family(Counter, "requests", "Requests answered.", "route", "status")
        self.by_key = KeyMetrics(self)
        self.of = cache(partial(ModelMetrics, self))  # `of(name)` gives one model's series

    def family(self, kind: type, name: str, text: str, *labels: str, **options: Any) -> Any:
        """The metric of this name, which is registered on first use."""
        if name not in self._families:
            self._families[name] = kind(
                name, text, ("model", *labels), "stoker", registry=self._registry, **options
            )
        return self._families[name]

    def render(self, models: Collection[str], shows_names: bool, key_names: Collection[str]) -> bytes:
        return generate_latest(_Page(self._registry, models, shows_names, set(key_names)))


class KeyMetrics:
    """Usage by the API key's name, in series of their own, so that the others keep their labels."""

    def __init__(self, metrics: Metrics) -> None:
        def family(name: str, text: str, *labels: str) -> Any:
            return metrics.family(Counter, f"key_{name}", f"{text}, by the key's name.", "key", *labels)

        self._requests = family("requests", "Requests answered", "status")
        self._prompt = family("prompt_tokens", "Tokens read")
        self._cached = family("cached_prompt_tokens", "Prompt tokens that were found in the cache")
        self._generated = family("generated_tokens", "Tokens written")

    def count_request(self, model: str, key_name: str, status: int) -> None:
        self._requests.labels(model, key_name, status).inc()

    def count_usage(self, model: str, key_name: str, usage: Usage) -> None:
        self._prompt.labels(model, key_name).inc(usage.prompt)
        self._cached.labels(model, key_name).inc(usage.cached)
        self._generated.labels(model, key_name).inc(usage.generated)


class ModelMetrics:
    """The series of one model."""

    def __init__(self, metrics: Metrics, model: str) -> None:
        def series(kind: type, name: str, text: str, **options: Any) -> Any:
            return metrics.family(kind, name, text, **options).labels(model)

        seconds = partial(series, Histogram, buckets=SECONDS)
        self.duration = seconds("request_duration_seconds", "Time to answer a request.")
        self.first_token = seconds("time_to_first_token_seconds", "In streamed replies.")
        self.between_tokens = seconds(
            "time_between_tokens_seconds", "In streamed replies.", buckets=TOKEN_SECONDS
        )
        self.queue_time = seconds("time_in_queue_seconds", "Until the engine has room for a request.")
        self.restarts = series(Counter, "engine_restarts", "Times that the engine was replaced.")
        self._cached = series(Counter, "cached_prompt_tokens", "Prompt tokens that were found in the cache.")
        self._prompt = series(Counter, "prompt_tokens", "Tokens read, as the engine counts them.")
        self._generated = series(Counter, "generated_tokens", "Tokens written, as the engine counts them.")
        self._in_flight = series(Gauge, "requests_in_flight", "Requests running or queued.")
        self._waiting = series(Gauge, "requests_waiting", "Requests for which the engine has no room yet.")
        self._running = series(Gauge, "requests_running", "Requests that the engine is working on.")
        self._cache_use = series(Gauge, "cache_usage_ratio", "The part of the KV cache that they hold.")
        self._cache_size = series(Gauge, "cache_size_tokens", "What the KV cache holds; 0 if not known.")
        self._ready = series(Gauge, "ready", "1 while the model takes requests.")
        self._loaded = series(Gauge, "loaded", "1 while the model is in memory.")
        self._plan = series(Info, "plan", "What is being served, and how.")
        self._sanity = series(Info, "sanity", "The result of the sanity check: ok or doubtful.")
        stages = metrics.family(
            Gauge, "stage_duration_seconds", "How long each stage of the start took.", "stage"
        )
        self._stage = partial(stages.labels, model)
        self._count_for_key = partial(metrics.by_key.count_usage, model)

    def count_usage(self, usage: Usage) -> None:
        self._prompt.inc(usage.prompt)
        self._cached.inc(usage.cached)
        self._generated.inc(usage.generated)
        if key_name := current_caller().key_name:
            self._count_for_key(key_name, usage)

    def describe_start(self, plan: Mapping[str, Any], sanity: str) -> None:
        self._plan.info({label: str(plan.get(label) or "") for label in PLAN_LABELS})
        self._sanity.info({"sanity": sanity})
        self._cache_size.set(plan.get("cache_tokens", 0) * plan.get("data_parallel", 1))

    def describe_load(self, running: int, waiting: int, cache_use: float) -> None:
        self._running.set(running)
        self._waiting.set(waiting)
        self._cache_use.set(cache_use)

    def describe_state(self, ready: bool, loaded: bool, in_flight: int, stages: Mapping[str, float]) -> None:
        self._ready.set(ready)
        self._loaded.set(loaded)
        self._in_flight.set(in_flight)
        for stage, seconds in dict(stages).items():
            self._stage(stage).set(seconds)


@dataclass
class _Page:
    """The series of the models that are served now. Without `shows_names`, only `plan_info` has one."""

    registry: CollectorRegistry
    models: Collection[str]
    shows_names: bool
    key_names: Collection[str]  # whose usage is shown

    def collect(self) -> Iterator[Metric]:
        families = list(self.registry.collect())
        for family in families:
            shows_model = self.shows_names or family.name == "stoker_plan"
            family.samples = [each for each in family.samples if self._is_shown(each.labels)]
            for sample in family.samples:
                if sample.labels["model"] == NO_MODEL or not shows_model:
                    del sample.labels["model"]
        yield from families
        yield from picker_gauges(families)

    def _is_shown(self, labels: Mapping[str, str]) -> bool:
        is_hidden_key = "key" in labels and labels["key"] not in self.key_names
        return labels["model"] in (NO_MODEL, *self.models) and not is_hidden_key
