"""What /metrics reports."""

import time
from collections.abc import Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, generate_latest

from launcher.gateway.upstream import Traffic

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
PLAN_LABELS = ("backend", "device", "devices", "dtype", "quantization", "context")


class Metrics:
    def __init__(self, traffic: Traffic) -> None:
        self._registry = CollectorRegistry()
        ours: dict[str, Any] = {"namespace": "stoker", "registry": self._registry}
        self.requests = Counter("requests", "Requests answered.", ("route", "status"), **ours)
        self.duration = Histogram(
            "request_duration_seconds", "Time to answer a generation.", buckets=SECONDS, **ours
        )
        self.restarts = Counter("engine_restarts", "Times that the engine was replaced.", **ours)
        self._first_token = Histogram(
            "time_to_first_token_seconds", "In streamed replies.", buckets=SECONDS, **ours
        )
        self._prompt = Counter("prompt_tokens", "Tokens read, as the engine counts them.", **ours)
        self._generated = Counter("generated_tokens", "Tokens written, as the engine counts them.", **ours)
        self._ready = Gauge("ready", "1 while the engine generates.", **ours)
        self._stages = Gauge(
            "stage_duration_seconds", "How long each stage of the start took.", ("stage",), **ours
        )
        self._plan = Info("plan", "What is being served, and how.", **ours)
        self.sanity = Info("sanity", "The result of the sanity check: ok or doubtful.", **ours)
        Gauge("requests_in_flight", "Generations running or queued.", **ours).set_function(
            lambda: traffic.in_flight
        )

    def first_token(self, started: float) -> None:
        self._first_token.observe(time.monotonic() - started)

    def count_usage(self, usage: Any) -> None:
        counts = usage if isinstance(usage, dict) else {}
        for counter, name in ((self._prompt, "prompt_tokens"), (self._generated, "completion_tokens")):
            if isinstance(count := counts.get(name), int) and count > 0:
                counter.inc(count)

    def describe_plan(self, name: str, plan: Mapping[str, Any]) -> None:
        self._plan.info({"model": name, **{label: str(plan.get(label) or "") for label in PLAN_LABELS}})

    def render(self, is_ready: bool, durations: Mapping[str, float]) -> bytes:
        self._ready.set(is_ready)
        for stage, seconds in dict(durations).items():
            self._stages.labels(stage).set(seconds)
        return generate_latest(self._registry)
