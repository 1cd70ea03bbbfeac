"""The manifests."""

import os
import re

import pytest
import yaml
from support.commands import ROOT, eventually, run, succeed
from support.models import SEVEN_B, SEVENTY_B, write_model

IMAGE = "localhost/stoker-test:1"


def printed(model, profile, *arguments):
    result = run("k8s", model, "--profile", profile, "--image", IMAGE, *arguments)
    assert result.code == 0, result.err
    return result.out


@pytest.fixture(scope="module")
def seven(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("k8s") / "7B_Chat.v1", **SEVEN_B)


def test_the_pod_cannot_decide_otherwise(seven):
    made = succeed("k8s", seven, "--profile", "t4:4", "--image", IMAGE, "--name", "$(STOKER_API_KEY) 模型")
    deployment, service = made["manifests"]
    (server,) = deployment["spec"]["template"]["spec"]["containers"]
    assert "--backend vllm --dtype float16 --context 4096 --quantize none" in " ".join(server["args"])
    assert {"--no-install", "--strict", "$$(STOKER_API_KEY) 模型"} <= set(server["args"])
    assert server["resources"]["limits"]["nvidia.com/gpu"] == made["plan"]["devices"] == 2
    assert deployment["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", service["metadata"]["name"])
    assert "ENGINES=vllm" in made["commands"][0]


def test_a_model_too_large_for_one_node_is_spread(tmp_path):
    group = next(yaml.safe_load_all(printed(write_model(tmp_path / "big", **SEVENTY_B), "l4:2")))
    assert (group["kind"], group["spec"]["leaderWorkerTemplate"]["size"]) == ("LeaderWorkerSet", 4)


@pytest.mark.parametrize(
    "arguments",
    [
        ["cpu-16gb", "--context", "512", "--quantize", "4bit", "--name", "1e3"],
        [
            "l40s",
            "--replicas",
            "3",
            "--cache-claim",
            "models",
            "--model-claim",
            "weights",
            "--node-selector",
            "pool=y",
        ],
        ["a100-80gb", "--backend", "tgi", "--name", "Very_Long." * 9],
        ["ascend-910b:8"],
        [ROOT / "profiles/mi300x.toml"],
        ["h100", "ANOTHER"],
    ],
    ids=["cpu", "nvidia", "tgi", "ascend", "own-profile", "several"],
)
def test_a_real_api_server_accepts_them_as_restricted(cluster, seven, tiny, arguments):
    text = printed(seven, *(tiny if word == "ANOTHER" else word for word in arguments))
    checked = cluster("apply", "--dry-run=server", "--warnings-as-errors", "-f", "-", input=text)
    assert checked.returncode == 0, checked.stderr
    weakened = text.replace("runAsNonRoot: true", "runAsNonRoot: false")
    assert cluster("apply", "--dry-run=server", "--warnings-as-errors", "-f", "-", input=weakened).returncode


@pytest.mark.skipif(
    "LEADERWORKERSET_CRD" not in os.environ, reason="set LEADERWORKERSET_CRD to that project's CRD file"
)
def test_the_leader_worker_set_fits_its_crd(cluster, seven):
    cluster("create", "-f", os.environ["LEADERWORKERSET_CRD"], check=True)
    eventually(lambda: cluster("get", "leaderworkersets").returncode == 0)
    checked = cluster(
        "apply",
        "--dry-run=server",
        "--warnings-as-errors",
        "-f",
        "-",
        input=printed(seven, "h100:8", "--nodes", "2"),
    )
    assert checked.returncode == 0, checked.stderr


def test_several_models_share_a_pod_whose_files_give_the_same_plans(seven, tiny, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }} $(HOME)\n")
    made = succeed("k8s", seven, tiny, "--profile", "l4:4", "--image", IMAGE, "--chat-template", template)
    files, deployment, _ = made["manifests"]
    (server,) = deployment["spec"]["template"]["spec"]["containers"]
    assert server["resources"]["limits"]["nvidia.com/gpu"] == 2
    assert server["readinessProbe"]["httpGet"]["path"] == "/readyz?any"
    for name, text in files["data"].items():
        (tmp_path / name).write_text(text.replace("/etc/stoker", str(tmp_path)))
    in_the_pod = succeed("plan", "--config", tmp_path / "settings.toml", "--profile", "l4:2")
    for key in ("name", "backend", "context", "concurrency", "cache_tokens", "command"):
        assert [plan[key] for plan in in_the_pod["models"]] == [plan[key] for plan in made["plan"]["models"]]
