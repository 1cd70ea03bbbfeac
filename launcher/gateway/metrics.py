"""What /metrics reports."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, Metric, generate_latest

from launcher.gateway.traffic import Traffic
from launcher.gateway.usage import read_usage

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
TOKEN_SECONDS = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)
PLAN_LABELS = ("backend", "device", "devices", "dtype", "quantization", "context", "task")


class RequestCounts:
    """All that is known of requests that reach no model."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._ours: dict[str, Any] = {"namespace": "stoker", "registry": self.registry}
        self.requests = Counter("requests", "Requests answered.", ("route", "status"), **self._ours)


class Metrics(RequestCounts):
    """Of one model."""

    def __init__(self, traffic: Traffic) -> None:
        super().__init__()
        ours = self._ours
        self.duration = Histogram(
            "request_duration_seconds", "Time to answer a request.", buckets=SECONDS, **ours
        )
        self.restarts = Counter("engine_restarts", "Times that the engine was replaced.", **ours)
        self._first_token = Histogram(
            "time_to_first_token_seconds", "In streamed replies.", buckets=SECONDS, **ours
        )
        self.between_tokens = Histogram(
            "time_between_tokens_seconds", "In streamed replies.", buckets=TOKEN_SECONDS, **ours
        )
        self.queue_time = Histogram(
            "time_in_queue_seconds", "Until the engine has room for a request.", buckets=SECONDS, **ours
        )
        self._waiting = Gauge("requests_waiting", "Requests for which the engine has no room yet.", **ours)
        self._running = Gauge("requests_running", "Requests that the engine is working on.", **ours)
        self._cache_use = Gauge("cache_usage_ratio", "The part of the KV cache that they hold.", **ours)
        self._cached = Counter("cached_prompt_tokens", "Prompt tokens that were found in the cache.", **ours)
        self._prompt = Counter("prompt_tokens", "Tokens read, as the engine counts them.", **ours)
        self._generated = Counter("generated_tokens", "Tokens written, as the engine counts them.", **ours)
        self._ready = Gauge("ready", "1 while the model takes requests.", **ours)
        self._loaded = Gauge("loaded", "1 while the model is in memory.", **ours)
        self._stages = Gauge(
            "stage_duration_seconds", "How long each stage of the start took.", ("stage",), **ours
        )
        self._plan = Info("plan", "What is being served, and how.", **ours)
        self.sanity = Info("sanity", "The result of the sanity check: ok or doubtful.", **ours)
        Gauge("requests_in_flight", "Requests running or queued.", **ours).set_function(
            lambda: traffic.in_flight
        )

    def first_token(self, started: float) -> None:
        self._first_token.observe(time.monotonic() - started)

    def count_usage(self, usage: Any) -> None:
        counts = read_usage(usage)
        self._prompt.inc(counts.prompt)
        self._cached.inc(counts.cached)
        self._generated.inc(counts.generated)

    def describe_plan(self, name: str, plan: Mapping[str, Any]) -> None:
        self._plan.info({"model": name, **{label: str(plan.get(label) or "") for label in PLAN_LABELS}})

    def describe_load(self, running: int, waiting: int, cache_use: float) -> None:
        self._running.set(running)
        self._waiting.set(waiting)
        self._cache_use.set(cache_use)

    def describe_state(self, is_ready: bool, is_loaded: bool, durations: Mapping[str, float]) -> None:
        self._ready.set(is_ready)
        self._loaded.set(is_loaded)
        for stage, seconds in dict(durations).items():
            self._stages.labels(stage).set(seconds)


@dataclass
class _Merged:
    """Prometheus wants all the samples of a metric together, whichever model they are of."""

    parts: Iterable[tuple[Mapping[str, str], RequestCounts]]

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for labels, metrics in self.parts:
            for family in metrics.registry.collect():
                samples = [each._replace(labels={**each.labels, **labels}) for each in family.samples]
                family.samples = []
                families.setdefault(family.name, family).samples += samples
        return iter(families.values())


def render(parts: Iterable[tuple[Mapping[str, str], RequestCounts]]) -> bytes:
    """Each part comes with the labels that tell it from the others."""
    return generate_latest(_Merged(parts))
