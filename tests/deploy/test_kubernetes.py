"""The manifests."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from support.cluster import KUBERNETES
from support.commands import ROOT, in_process, run, succeed
from support.models import SEVEN_B, SEVENTY_B, write_embedder, write_model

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
    assert deployment["spec"]["strategy"] == {"type": "Recreate"}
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
        ["ascend-910b:8"],
        [ROOT / "profiles/rx-7900xtx.toml"],
        ["h100", "ANOTHER", "--replicas", "2"],
    ],
    ids=["cpu", "nvidia", "ascend", "own-profile", "several"],
)
def test_a_real_api_server_accepts_them_as_restricted(api_server, seven, tiny, arguments):
    text = printed(seven, *(tiny if word == "ANOTHER" else word for word in arguments))
    checked = api_server("apply", "--dry-run=server", "--warnings-as-errors", "-f", "-", input=text)
    assert checked.returncode == 0, checked.stderr
    weakened = text.replace("runAsNonRoot: true", "runAsNonRoot: false")
    assert api_server(
        "apply", "--dry-run=server", "--warnings-as-errors", "-f", "-", input=weakened
    ).returncode


def test_tgi_runs_as_root_and_needs_the_baseline_level(api_server, seven):
    text = printed(seven, "a100-80gb", "--backend", "tgi", "--name", "Very_Long." * 9)
    check = ("apply", "--dry-run=server", "--warnings-as-errors", "-f", "-")
    assert "runAsUser=0" in api_server(*check, input=text).stderr
    api_server("create", "namespace", "baseline", check=True)
    api_server("label", "namespace", "baseline", "pod-security.kubernetes.io/warn=baseline", check=True)
    assert api_server("-n", "baseline", *check, input=text).returncode == 0
    assert "needs the `baseline` level" in text


@pytest.mark.skipif("CRDS" not in os.environ, reason="docs/architecture.md says which files CRDS must hold")
@pytest.mark.parametrize("arguments", [["l4"], ["h100", "ANOTHER"], ["h100:8", "--nodes", "2"]])
def test_the_custom_objects_fit_their_crds(api_server, seven, tiny, arguments):
    api_server("apply", "--server-side", "-f", Path(os.environ["CRDS"]), check=True)
    api_server("wait", "--for=condition=Established", "crd", "--all", check=True)
    arguments = [tiny if word == "ANOTHER" else word for word in arguments]
    text = printed(seven, *arguments, "--max-replicas", "4", "--monitoring", "--namespace", "test")
    check = ("apply", "--dry-run=server", "--warnings-as-errors", "-f", "-")
    checked = api_server(*check, input=text)
    assert checked.returncode == 0, checked.stderr
    for field in ("maxReplicaCount", "endpoints", "groups"):
        assert api_server(*check, input=text.replace(f"{field}:", f"{field}X:")).returncode


def objects(model, profile, *arguments):
    made = in_process("k8s", model, "--profile", profile, "--image", IMAGE, *arguments)
    return {each["kind"]: each for each in made["manifests"]}, " ".join(made["notes"])


@pytest.mark.parametrize(
    ("labels", "is_chosen"),
    [
        ({"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}, True),
        ({"cloud.google.com/gke-accelerator": "nvidia-h100-80gb"}, True),
        ({"node.kubernetes.io/instance-type": "p5.48xlarge"}, True),
        ({"node.kubernetes.io/instance-type": "Standard_ND96isr_H100_v5"}, True),
        ({"nvidia.com/gpu.product": "NVIDIA-L4", "cloud.google.com/gke-accelerator": "nvidia-l4"}, False),
        ({"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb"}, False),
    ],
)
def test_a_plan_for_an_h100_lands_only_on_one(tiny, labels, is_chosen):
    pod = objects(tiny, "h100")[0]["Deployment"]["spec"]["template"]["spec"]
    (required,) = pod["affinity"]["nodeAffinity"].values()
    terms = [term["matchExpressions"] for term in required["nodeSelectorTerms"]]
    assert any(all(labels.get(each["key"]) in each["values"] for each in term) for term in terms) == is_chosen


def test_a_node_selector_replaces_the_cards_labels_and_an_unknown_card_asks_for_one(tiny):
    pod = objects(tiny, "h100", "--node-selector", "pool=a")[0]["Deployment"]["spec"]["template"]["spec"]
    assert ("affinity" in pod, pod["nodeSelector"]) == (False, {"pool": "a"})
    assert "--node-selector" in objects(tiny, "ascend-910b")[1]


def test_replicas_are_kept_apart_and_their_download_is_named(hub, seven):
    hub.repos["org/seven"] = seven
    one, two, cached = (
        succeed("k8s", "org/seven", "--profile", "l4", "--image", IMAGE, *more, env=hub.env)
        for more in ([], ["--replicas", "2"], ["--replicas", "2", "--cache-claim", "models"])
    )
    assert [len(made["manifests"]) for made in (one, two)] == [3, 4]
    assert two["manifests"][2]["spec"]["selector"] == two["manifests"][0]["spec"]["selector"]
    assert len(two["manifests"][0]["spec"]["template"]["spec"]["topologySpreadConstraints"]) == 2
    assert ["downloads 12.3 GiB again" in str(made["notes"]) for made in (two, cached)] == [True, False]


def test_a_model_that_loads_slowly_is_scaled_slowly(seven, tiny):
    quick, slow = (objects(model, "h100", "--max-replicas", "3")[0] for model in (tiny, seven))
    assert "replicas" not in slow["Deployment"]["spec"]
    windows = [
        made["ScaledObject"]["spec"]["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]["scaleDown"]
        for made in (quick, slow)
    ]
    assert 300 <= windows[0]["stabilizationWindowSeconds"] < windows[1]["stabilizationWindowSeconds"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--replicas", "3", "--max-replicas", "3"],
        ["--replicas", "0", "--max-replicas", "2"],
        ["--prometheus", "http://prometheus:9090"],
        ["--max-replicas", "2", "--prometheus", "http://me:secret@prometheus"],
    ],
)
def test_an_autoscaler_that_cannot_work_is_refused(tiny, arguments):
    assert (
        in_process("k8s", tiny, "--profile", "l4", "--image", IMAGE, *arguments)["error"]["cause"] == "usage"
    )


def test_a_folder_is_read_by_kustomize_and_replaced_by_the_next_run(api_server, tiny, tmp_path):
    out, everything = tmp_path / "清单 dir", ("--max-replicas", "3", "--monitoring")

    def built():
        text = subprocess.check_output([KUBERNETES / "kubectl", "kustomize", out], text=True)
        return {each["kind"]: each for each in yaml.safe_load_all(text)}

    assert objects(tiny, "l4", *everything, "--out", out)[0] == built()
    (out / "secret.yaml").write_text("mine")
    assert objects(tiny, "l4", "--out", out)[0] == built()
    names = {"deployment", "service", "kustomization", "secret"}
    assert {path.stem for path in out.iterdir()} == names
    (out / "service.yaml").write_text("mine")
    refused = in_process("k8s", tiny, "--profile", "l4", "--image", IMAGE, *everything, "--out", out)
    assert (refused["error"]["cause"], {path.stem for path in out.iterdir()}) == ("output-exists", names)


def test_out_never_replaces_a_manifest_that_was_edited(tiny, tmp_path):
    def write():
        return in_process("k8s", tiny, "--profile", "l4", "--image", IMAGE, "--out", tmp_path)

    write()
    service = tmp_path / "service.yaml"
    service.write_bytes(service.read_bytes().replace(b"\n", b"\r\n"))
    assert write()["ok"]
    service.write_text(edited := service.read_text().replace("8000", "80"))
    assert ("service.yaml" in write()["error"]["message"], service.read_text()) == (True, edited)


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


def test_each_engine_of_a_shared_image_is_installed_with_options_that_it_takes(seven, tmp_path):
    embedder = write_embedder(tmp_path / "embedder")
    made = in_process("k8s", seven, embedder, "--profile", "l4", "--image", IMAGE, "--quantize", "4bit")
    assert [plan["backend"] for plan in made["plan"]["models"]] == ["llamacpp", "vllm"]
    build = dict(word.split("=", 1) for word in shlex.split(made["commands"][0]) if "=" in word)
    (loop,) = re.findall(r"for engine in .*? done", (ROOT / "Dockerfile").read_text(), re.S)
    script = f'serve() {{ echo "$@"; }}; {loop}'
    installs = subprocess.check_output(["sh", "-c", script], env={"PATH": os.defpath, **build}, text=True)
    assert installs.splitlines() == [
        "install llamacpp --quantize 4bit --profile l4",
        "install vllm --profile l4",
    ]


def test_tgi_is_passed_over_or_refused_where_the_launcher_must_own_the_engine(seven, tiny):
    def made(*more):
        return in_process("k8s", seven, *more, "--profile", "l4", "--image", IMAGE, "--quantize", "4bit")

    assert [made(*more)["plan"]["backend"] == "tgi" for more in ([], ["--idle-unload", "60"])] == [
        True,
        False,
    ]
    assert "cannot be unloaded" in made("--idle-unload", "60", "--backend", "tgi")["error"]["message"]
    assert "cannot share a pod" in made(tiny, "--backend", "tgi")["error"]["message"]


def test_an_attached_model_is_not_silently_started_in_the_pod(seven, tiny, tmp_path):
    tables = f"[[models]]\nmodel='{seven}'\n[[models]]\nmodel='{tiny}'\nattach='http://127.0.0.1:8080'"
    (settings := tmp_path / "settings.toml").write_text(tables)
    refusal = in_process("k8s", "--config", settings, "--profile", "l4", "--image", IMAGE)
    assert "is attached" in refusal["error"]["message"]
