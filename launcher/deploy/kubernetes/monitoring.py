"""The Prometheus operator's objects: a ServiceMonitor, and alert rules."""

from launcher.deploy.kubernetes.rollout import load_seconds
from launcher.deploy.kubernetes.target import Json, Target

SCRAPE_INTERVAL = "15s"


def service_monitor(target: Target) -> Json:
    endpoint = {"port": "http", "path": "/metrics", "interval": SCRAPE_INTERVAL}
    spec = {"selector": {"matchLabels": target.labels}, "endpoints": [endpoint]}
    return target.resource("monitoring.coreos.com/v1", "ServiceMonitor", {"spec": spec})


def alert_rules(target: Target) -> Json:
    ours = target.selector()
    failed = target.selector(also='status=~"5.."')
    doubtful = target.selector(also='sanity="doubtful"')
    each = "by (namespace, service, model)"

    def rule(name: str, severity: str, seconds: int, query: str, summary: str) -> Json:
        return {
            "alert": f"Stoker{name}",
            "expr": query,
            "for": f"{seconds}s",
            "labels": {"severity": severity},
            "annotations": {"summary": f"{target.name}: {summary}"},
        }

    rules = [
        rule(
            "NotReady",
            "critical",
            2 * load_seconds(target),  # A rollout with one replica takes one such time.
            f"max {each} (stoker_ready{ours}) == 0 or absent(stoker_ready{ours})",
            "no replica takes requests.",
        ),
        rule(
            "RequestsFail",
            "critical",
            300,
            f"sum {each} (rate(stoker_requests_total{failed}[5m]))"
            f" / sum {each} (rate(stoker_requests_total{ours}[5m])) > 0.05",
            "more than 5% of the requests fail.",
        ),
        rule(
            "EngineRestarts",
            "warning",
            0,
            f"increase(stoker_engine_restarts_total{ours}[30m]) > 2",
            "an engine keeps dying. The pod's log has the cause.",
        ),
        rule(
            "RequestsWait",
            "warning",
            max(600, 2 * load_seconds(target)),  # The autoscaler has had its chance by then.
            f"sum {each} (stoker_requests_waiting{ours}) > 0",
            "requests keep waiting, so it needs more replicas.",
        ),
        rule(
            "Doubtful",
            "warning",
            0,
            f"stoker_sanity_info{doubtful} == 1",
            "the model failed its sanity check, and may write nonsense.",
        ),
    ]
    spec = {"groups": [{"name": f"stoker-{target.name}", "rules": rules}]}
    return target.resource("monitoring.coreos.com/v1", "PrometheusRule", {"spec": spec})
