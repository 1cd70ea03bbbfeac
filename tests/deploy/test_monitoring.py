"""A real Prometheus scrapes a loaded server, and answers the queries that we ship."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest
import yaml
from support.commands import ROOT, eventually, in_process, request
from support.engines import WITH_ENGINES
from support.rigs import require_rig, sh

from launcher.server.site import free_port

pytestmark = pytest.mark.slow

SLOTS, CLIENTS, CACHE = 2, 5, 2048
SIZES = ("--concurrency", SLOTS, "--context", 1024, "--cache-tokens", CACHE, "--name", "small")
PROMPT = "Count on: " + " ".join(["one two three four"] * 50)  # 200 tokens and a few
DASHBOARD = json.loads((ROOT / "examples/grafana-dashboard.json").read_text())


def printed(model, *arguments):
    more = (
        "--profile",
        "cpu-16gb",
        "--image",
        "x",
        "--namespace",
        "team",
        "--max-replicas",
        9,
        "--monitoring",
    )
    return {each["kind"]: each["spec"] for each in in_process("k8s", model, *arguments, *more)["manifests"]}


@pytest.fixture
def prometheus(spawn, tmp_path):
    """Scrapes with the labels that the operator gives the pods of a Service."""
    require_rig("prometheus")

    def start(server):
        port, labels = free_port(), {"namespace": "team", "service": "small"}
        targets = [{"targets": [server.url.removeprefix("http://")], "labels": labels}]
        job = {"job_name": "small", "scrape_interval": "200ms", "static_configs": targets}
        (tmp_path / "prometheus.yml").write_text(yaml.dump({"scrape_configs": [job]}))
        flags = (f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data")
        spawn("prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}", stderr=subprocess.DEVNULL)

        def query(text):
            try:
                reply = request(f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': text})}")
            except OSError:
                return []
            assert reply.status in (200, 503), reply.text
            return (
                [float(each["value"][1]) for each in reply.json["data"]["result"]]
                if reply.status == 200
                else []
            )

        eventually(lambda: query("stoker_ready"))
        return query

    return start


@pytest.mark.parametrize("engine", ["llamacpp", "transformers"])
def test_the_queries_return_what_the_load_implies(serve, prometheus, smollm, smollm_gguf, engine):
    server = serve(
        smollm_gguf if engine == "llamacpp" else smollm, "--backend", engine, *SIZES, env=WITH_ENGINES
    )
    query, objects = prometheus(server), printed(smollm, *SIZES)
    demand, cache = (trigger["metadata"] for trigger in objects["ScaledObject"]["triggers"])

    def ask(tokens):
        fields = {
            "max_tokens": tokens,
            "stream": True,
            "ignore_eos": True,
            "temperature": 0,
        }
        return server.client.completions.create(model="m", prompt=PROMPT, stream=True, extra_body=fields)

    def now(trigger):
        return query(trigger["query"].replace("[1m]", "[1s]"))

    def panel(title):
        (found,) = [each for each in DASHBOARD["panels"] if each["title"] == title]
        return [value for target in found["targets"] for value in query(filled(target["expr"]))]

    def filled(text):
        return text.replace("$job", ".*").replace("$__rate_interval", "5m")

    assert (now(demand), now(cache)) == ([0], [0])
    with ThreadPoolExecutor(CLIENTS) as pool:
        streams = [pool.submit(ask, 700) for _ in range(CLIENTS)]
        eventually(lambda: now(demand) == [CLIENTS] and sum(each.done() for each in streams) == SLOTS)
        waiting_since = time.monotonic()
        assert float(demand["threshold"]) == SLOTS  # so it asks for three replicas
        assert panel("Requests running and waiting") == [SLOTS, CLIENTS - SLOTS]
        for_the_picker = [server.metric(f"vllm:num_requests_{state}") for state in ("running", "waiting")]
        assert for_the_picker == [SLOTS, CLIENTS - SLOTS]
        assert SLOTS * 100 <= server.metric("vllm:kv_cache_usage_perc") * CACHE <= SLOTS * 910
        assert query(f'vllm:cache_config_info{{num_gpu_blocks="{CACHE // 16}"}}') == [1]
        waited = time.monotonic() - waiting_since
        eventually(lambda: now(cache)[0] * CACHE >= SLOTS * 200)  # It is an average over time.
        assert SLOTS * 200 <= now(cache)[0] * CACHE <= SLOTS * 910
        assert panel("Replicas that are ready") == [1]
        firing = [
            rule["alert"] for rule in objects["PrometheusRule"]["groups"][0]["rules"] if query(rule["expr"])
        ]
        assert firing == ["StokerRequestsWait"]
        while streams:
            stream = eventually(lambda: next((each for each in streams if each.done()), None))
            stream.result().close()
            streams.remove(stream)
    for _ in range(2):
        assert len(list(ask(8))) >= 8
        eventually(
            lambda: query("stoker_generated_tokens_total") == [server.metric("stoker_generated_tokens_total")]
        )
    eventually(lambda: (now(demand), now(cache)) == ([0], [0]))

    assert panel("Prompt tokens found in the cache")[0] > 0.9
    assert query("stoker_time_in_queue_seconds_count") == [CLIENTS + 2]
    assert query("stoker_time_in_queue_seconds_sum")[0] >= (CLIENTS - SLOTS) * waited
    generated, read = panel("Tokens a second")
    assert read / generated == pytest.approx(200 / 8, rel=0.1)
    for each in DASHBOARD["panels"]:
        values = panel(each["title"])
        assert values, each["title"]
        assert all(value > 0 for value in values) or each["fieldConfig"]["defaults"]["unit"] != "s"
    lines = server.request("/metrics").text.splitlines(keepends=True)
    sh("promtool", "check", "metrics", input="".join(line for line in lines if "vllm:" not in line))


def test_promtool_accepts_the_rules_and_they_fire_when_they_should(tiny, tmp_path):
    require_rig("promtool")
    (tmp_path / "rules.yml").write_text(yaml.dump(printed(tiny, "--name", "small")["PrometheusRule"]))
    sh("promtool", "check", "rules", tmp_path / "rules.yml")
    ours = 'namespace="team",service="small"'
    troubles = {
        None: {},
        "StokerNotReady": {"stoker_ready{%s}": "0x40"},
        "StokerRequestsFail": {'stoker_requests_total{%s,status="503"}': "0+10x40"},
        "StokerEngineRestarts": {"stoker_engine_restarts_total{%s}": "0+1x40"},
        "StokerRequestsWait": {"stoker_requests_waiting{%s}": "3x40"},
        "StokerDoubtful": {'stoker_sanity_info{%s,sanity="doubtful"}': "1x40"},
    }
    healthy = {"stoker_ready{%s}": "1x40", 'stoker_requests_total{%s,status="200"}': "0+100x40"}
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": name % ours, "values": values} for name, values in (healthy | series).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "35m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
                }
            ],
        }
        for alert, series in troubles.items()
    ]
    (tmp_path / "tests.yml").write_text(yaml.dump({"rule_files": ["rules.yml"], "tests": tests}))
    sh("promtool", "test", "rules", tmp_path / "tests.yml")
