"""What `serve k8s` prints for a real node and for each option, judged by Kubernetes' own programs."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from support.cluster import KUBERNETES
from support.commands import eventually, in_process, run, scripted
from support.models import SEVEN_B, SEVENTY_B, write_model
from support.rigs import require_rig

from launcher.hardware.profiles import load_profile

IMAGE = "localhost/stoker-test:1"
CHECK = ("apply", "--dry-run=server", "--warnings-as-errors", "-f", "-")
EVERY_OPTION = """
[kubernetes]
image = "localhost/stoker-test:1"
namespace = "test"
replicas = 2
runtime_class = "nvidia"
pull_secret = ["one", "two"]
service_account = "reader"
toleration = ["pool=llm:NoSchedule", "spot"]
device_group = 109
env_from = ["secret/tokens", "configmap/tuning"]
node_selector = { pool = "llm" }
storage_class = "shared"
model_claim = "weights"
model_path = "team/$(HOME) 模型"
network_policy = true
allow_from = ["apps", "10.0.0.0/16"]
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, shape in (("tiny", {}), ("seven", SEVEN_B), ("seventy", SEVENTY_B)):
        write_model(folder / name, **shape)
    return folder


def answer(model, profile, *arguments):
    return in_process("k8s", model, "--profile", profile, "--image", IMAGE, *arguments)


class Printed:
    def __init__(self, *arguments):
        self.answer = answer(*arguments)
        assert self.answer["ok"], self.answer
        self.objects = self.answer["manifests"]
        self.notes = " ".join(self.answer["notes"])
        self.text = yaml.safe_dump_all(self.objects)

    def __getitem__(self, kind):
        return next(each for each in self.objects if each["kind"] == kind)

    @property
    def pod(self):
        return self["Deployment"]["spec"]["template"]["spec"]

    @property
    def prepare(self):
        return self.pod["initContainers"][0]

    @property
    def server(self):
        return self.pod["containers"][0]

    def flag(self, name):
        return self.server["args"][self.server["args"].index(name) + 1]


def mebibytes(quantity):
    return int(quantity[:-2]) * {"Mi": 1, "Gi": 1024}[quantity[-2:]]


@pytest.fixture(scope="module")
def control_plane(api_server, tmp_path_factory):
    """The API server, with the real scheduler and the controllers of a Deployment. No pod ever starts."""
    require_rig(KUBERNETES / "kube-scheduler", KUBERNETES / "kube-controller-manager")
    folder = tmp_path_factory.mktemp("control-plane")
    (folder / "config").write_text(api_server("config", "view", "--raw", check=True).stdout)
    common = [f"--kubeconfig={folder}/config", "--leader-elect=false", "--secure-port=0"]
    controllers = ["--controllers=deployment,replicaset", f"--flex-volume-plugin-dir={folder}"]
    commands = [["kube-scheduler"], ["kube-controller-manager", *controllers]]
    with open(folder / "log", "w") as log:
        started = [subprocess.Popen([KUBERNETES / c[0], *c[1:], *common], stderr=log) for c in commands]
    yield api_server
    for process in started:
        process.kill()
        process.wait()


def add_node(kubectl, name, **free):
    """A node with this much left beside its system pods."""
    free |= {"pods": "110", "ephemeral-storage": "40Gi"}
    status = {"capacity": free, "allocatable": free, "conditions": [{"type": "Ready", "status": "True"}]}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": {"node": name}}}
    kubectl("create", "-f", "-", input=json.dumps({**node, "status": status}), check=True)
    kubectl("taint", "node", name, "node.kubernetes.io/not-ready-", check=True)


def scheduling_of(kubectl, name, count):
    """For each of a Deployment's pods, its node or why it has none."""

    def decided():
        found = kubectl("get", "pods", "-l", f"app.kubernetes.io/instance={name}", "-o", "json", check=True)
        outcomes = [
            pod["spec"].get("nodeName")
            or next((c["message"] for c in pod["status"].get("conditions", ())), "")
            for pod in json.loads(found.stdout)["items"]
        ]
        return outcomes if len(outcomes) == count and all(outcomes) else None

    return eventually(decided)


FOUR_CORES = {"cpu": "3300m", "memory": "12750Mi"}  # about what a managed service leaves of 4 and 16 GiB


def test_a_node_of_four_cores_holds_the_pod_and_its_successor(control_plane, models):
    add_node(control_plane, "small", **FOUR_CORES)
    made = Printed(models / "tiny", "cpu-16gb", "--node-selector", "node=small")
    assert made.server["resources"]["limits"]["cpu"] == "4"
    control_plane("apply", "-f", "-", input=made.text, check=True)
    assert scheduling_of(control_plane, "tiny", 1) == ["small"]
    control_plane("rollout", "restart", "deployment/tiny", check=True)
    assert scheduling_of(control_plane, "tiny", 2) == ["small", "small"]


def test_a_plan_that_would_fill_the_memory_is_made_for_what_a_node_can_schedule(
    control_plane, models, tmp_path
):
    add_node(control_plane, "full", **FOUR_CORES)
    (idle := tmp_path / "idle.toml").write_text('cores = 4\nmemory = "16 GiB"\nmemory_free = "16 GiB"')
    flags = ("--backend", "llamacpp", "--prefer", "quality", "--concurrency", "16")
    on_a_machine = in_process("plan", models / "seven", "--profile", idle, *flags)
    made = Printed(models / "seven", idle, *flags, "--node-selector", "node=full")
    assert made.answer["plan"]["memory"]["total"] < on_a_machine["memory"]["total"]
    assert made.server["resources"]["requests"]["memory"] == made.server["resources"]["limits"]["memory"]
    control_plane("apply", "-f", "-", input=made.text, check=True)
    assert scheduling_of(control_plane, "seven", 1) == ["full"]
    assert "a rollout needs a spare node" in made.notes


def test_a_70b_on_a_claim_fills_a_node_with_a_small_disk(control_plane, models):
    add_node(control_plane, "large", cpu="31", memory="480Gi", **{"nvidia.com/gpu": "8"})
    flags = ("--model-claim", "weights", "--node-selector", "node=large")
    alone = Printed(models / "seventy", "h100:8", *flags)
    assert "--devices 0,1,2,3,4,5,6,7 gives a cache of" in alone.notes
    assert "--replicas 4 would use them" in alone.notes
    control_plane("create", "-f", "-", input=json.dumps(BOUND_CLAIM), check=True)
    control_plane(
        "patch", "pvc/weights", "--subresource=status", "-p", '{"status":{"phase":"Bound"}}', check=True
    )
    made = Printed(models / "seventy", "h100:8", *flags, "--replicas", "4")
    control_plane("apply", "-f", "-", input=made.text, check=True)
    assert scheduling_of(control_plane, "seventy", 4) == ["large"] * 4


BOUND_CLAIM = {
    "apiVersion": "v1",
    "kind": "List",
    "items": [
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": "weights"},
            "spec": {
                "capacity": {"storage": "1Ti"},
                "accessModes": ["ReadOnlyMany"],
                "hostPath": {"path": "/w"},
            },
        },
        {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": "weights", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
            "spec": {
                "accessModes": ["ReadOnlyMany"],
                "resources": {"requests": {"storage": "1Ti"}},
                "volumeName": "weights",
            },
        },
    ],
}


@pytest.mark.parametrize("how", [[], ["--server-side"]], ids=["client-side", "server-side"])
def test_one_gpu_replica_is_not_available_without_a_pod(control_plane, models, how):
    name = f"gpu-{len(how)}"
    for flags in (["--surge"], []):  # The second replaces the strategy of the first.
        made = Printed(models / "seven", "l4", "--deployment-name", name, *flags)
        assert ("each restart is an outage" in made.notes) == (not flags)
        control_plane("apply", *how, "-f", "-", input=made.text, check=True)
    control_plane("wait", "--for=jsonpath={.status.observedGeneration}=2", f"deployment/{name}", check=True)
    control_plane("wait", "--for=condition=Available=False", f"deployment/{name}", check=True)
    assert made.answer["after_apply"] == [f"kubectl rollout status deployment/{name}"]


@pytest.mark.parametrize(
    "profile", ["t4:4", "l4", "jetson-orin-8gb", "dgx-spark", "gtx-1080", "ascend-910b:8"]
)
def test_a_pod_leaves_room_for_the_nodes_own_pods(models, profile):
    pod = Printed(models / "seven", profile, "--context", "2k", "--prefer", "balanced").pod
    machine = load_profile(profile)
    for containers in (pod["initContainers"], pod["containers"]):
        requests = [each["resources"]["requests"] for each in containers]
        assert 0 < sum(float(each["cpu"].replace("m", "e-3")) for each in requests) <= machine.cores - 1
        assert sum(mebibytes(each["memory"]) for each in requests) < machine.memory_total / 2**20 - 2048


@pytest.mark.parametrize(
    "flags",
    [["tiny"], ["seven"], ["seven", "--backend", "llamacpp"], ["tiny", "--backend", "llamacpp"]],
    ids=" ".join,
)
def test_the_pinned_plan_fits_within_the_pods_own_memory_limit(models, flags, tmp_path):
    made = Printed(models / flags[0], "cpu-16gb", *flags[1:])
    limit = mebibytes(made.server["resources"]["limits"]["memory"])
    (tmp_path / "pod.toml").write_text(
        f'cores = 4\nmemory = "{limit} MiB"\nmemory_free = "{limit - 200} MiB"'
    )
    pinned = made.server["args"][1 : made.server["args"].index("--no-install")]
    in_the_pod = in_process("plan", *pinned, "--profile", tmp_path / "pod.toml")
    for key in ("backend", "context", "concurrency", "cache_tokens", "quantization"):
        assert in_the_pod.get(key) == made.answer["plan"][key], in_the_pod.get("error")


def test_the_times_come_from_the_plan(models):
    small = Printed(models / "tiny", "cpu-16gb", "--backend", "llamacpp")
    large = Printed(models / "seventy", "h100:8")
    deadlines = [made["Deployment"]["spec"]["progressDeadlineSeconds"] for made in (small, large)]
    assert deadlines[0] < 600 < deadlines[1] < 3600
    assert 600 <= int(small.flag("--drain-timeout")) < int(large.flag("--drain-timeout"))
    given = Printed(models / "seventy", "h100:8", "--drain-timeout", "30")
    for made in (small, large, given):
        assert 10 <= made.pod["terminationGracePeriodSeconds"] - float(made.flag("--drain-timeout")) < 60
    assert float(given.flag("--drain-timeout")) == 30


def test_the_key_is_a_file_that_the_kubelet_updates_and_only_the_server_has(models):
    made = Printed(models / "seven", "l4", "--secret", "keys", "--backend", "tgi")
    (volume,) = (each for each in made.pod["volumes"] if "secret" in each)
    mounts = [
        mount
        for container in (*made.pod["initContainers"], *made.pod["containers"])
        for mount in container["volumeMounts"]
        if mount["name"] == volume["name"]
    ]
    (mount,), (item,) = mounts, volume["secret"]["items"]
    assert (volume["secret"]["secretName"], item["key"], "subPath" in mount) == ("keys", "api-key", False)
    assert made.flag("--api-key-file") == f"{mount['mountPath']}/{item['path']}"
    assert "api-key" not in Printed(models / "seven", "l4", "--no-auth").text


def test_every_option_comes_from_the_settings_file_and_is_accepted(api_server, models, tmp_path):
    (settings := tmp_path / "settings.toml").write_text(EVERY_OPTION)
    command = ("k8s", models / "seven", "--profile", "l4", "--config", settings, "--replicas", "3")
    text = run(*command).out
    assert run(*command, env={"PYTHONHASHSEED": "7"}).out == text
    checked = api_server(*CHECK, "-o", "json", input=text)
    assert checked.returncode == 0, checked.stderr
    stored = {each["kind"]: each["spec"] for each in json.loads(checked.stdout)["items"]}
    pod = stored["Deployment"]["template"]["spec"]
    assert stored["Deployment"]["replicas"] == 3
    assert (pod["runtimeClassName"], pod["serviceAccountName"]) == ("nvidia", "reader")
    assert (pod["securityContext"]["supplementalGroups"], pod["nodeSelector"]) == ([109], {"pool": "llm"})
    assert pod["imagePullSecrets"] == [{"name": "one"}, {"name": "two"}]
    assert pod["tolerations"][1:] == [
        {"key": "pool", "operator": "Equal", "value": "llm", "effect": "NoSchedule"},
        {"key": "spot", "operator": "Exists"},
    ]
    for container in (*pod["initContainers"], *pod["containers"]):
        assert container["envFrom"] == [
            {"secretRef": {"name": "tokens"}},
            {"configMapRef": {"name": "tuning"}},
        ]
        assert container["args"][1] == "/models/team/$$(HOME) 模型"
    claim = stored["PersistentVolumeClaim"]
    assert (claim["accessModes"], claim["storageClassName"]) == (["ReadWriteMany"], "shared")
    assert {"ipBlock": {"cidr": "10.0.0.0/16"}} in stored["NetworkPolicy"]["ingress"][0]["from"]


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("replica = 2", "Did you mean replicas"),
        ("replicas = 'many'", "[kubernetes]"),
        ("toleration = 'a=b:Never'", "KEY[=VALUE][:EFFECT]"),
        ("device_group = 'render'", "device_group"),
        ("env_from = 'tokens'", "secret/NAME"),
        ('runtime_class = "a\\nkind: Pod"', "lower-case"),
        ("deployment_name = '7b'", "a letter first"),
        ("model_path = 'llama'", "--model-claim"),
        ("model_claim = 'w'\nmodel_path = '../etc'", "without `..`"),
        ("hostname = 'llm.example.com'", "--gateway"),
        ("network_policy = true\nallow_from = '10.0.0.1/8'", "range of addresses"),
        ("cache_size = 100", "with its unit"),
        ("cpus = nan", "cpus"),
        ("patch = [1]", "patch"),
        ("patch = 'absent.yaml'", "absent.yaml"),
    ],
)
def test_a_wrong_option_is_explained(models, tmp_path, table, said):
    (settings := tmp_path / "settings.toml").write_text(f"[kubernetes]\n{table}")
    error = answer(models / "tiny", "l4", "--config", settings)["error"]
    assert (error["cause"], said in f"{error['message']} {error['fix']}") == ("usage", True), error


def test_the_settings_of_unloading_reach_the_pod(models):
    plain = Printed(models / "tiny", "cpu-16gb")
    made = Printed(models / "tiny", "cpu-16gb", "--idle-unload", "60", "--pin", "--state-memory", "1GiB")
    assert ("--pin" in made.server["args"], made.flag("--state-memory")) == (True, "1GiB")
    memory = [mebibytes(each.server["resources"]["limits"]["memory"]) for each in (plain, made)]
    assert memory[1] >= memory[0] + 1024
    assert "/cache/conversations" in answer(models / "tiny", "l4", "--state-folder", "/srv/x")["error"]["fix"]
    kept = Printed(models / "tiny", "l4", "--state-folder", "/cache/x", "--state-folder-size", "40GiB")
    assert mebibytes(kept.prepare["resources"]["requests"]["ephemeral-storage"]) == 41 * 1024


@pytest.mark.parametrize(
    ("profile", "flag"),
    [("l4", "--runtime-class"), ("mi300x", "--device-group"), ("arc-b580", "--device-group")],
)
def test_a_card_that_may_need_an_option_says_so(models, profile, flag):
    assert flag in Printed(models / "seven", profile).notes
    assert flag not in Printed(models / "seven", profile, flag, "109").notes


@pytest.fixture
def on_the_hub(hub, nobody, models, monkeypatch):
    hub.repos |= {f"{owner}/smol": models / "tiny" for owner in ("acme", "other")}
    hub.repos["acme/seven"] = models / "seven"

    def printed(model, *arguments, **variables):
        for name, value in (hub.env | variables).items():
            monkeypatch.setenv(name, value)
        return Printed(model, "l4", *arguments).answer

    return printed


def pod_in(made):
    return made["manifests"][0]["spec"]["template"]["spec"]


def test_another_owners_model_does_not_take_the_name(api_server, on_the_hub, tmp_path):
    first, other = on_the_hub("acme/smol"), on_the_hub("other/smol")
    assert first["manifests"][0]["metadata"]["name"] == "smol"
    for _ in range(2):
        api_server("apply", "-f", "-", input=yaml.safe_dump_all(first["manifests"]), check=True)
    refused = api_server(*CHECK, input=yaml.safe_dump_all(other["manifests"]))
    assert (refused.returncode, "smol-name-owner" in refused.stderr) == (1, True)
    (wanted,) = (each["configMap"] for each in pod_in(other)["volumes"] if "configMap" in each)
    stored = json.loads(api_server("get", "configmap", wanted["name"], "-o", "json").stdout)
    assert wanted["items"][0]["key"] not in stored["data"]
    for name in ("other-smol", "smol"):  # beside it, and in its place
        chosen = on_the_hub("other/smol", "--deployment-name", name)
        assert api_server(*CHECK, input=yaml.safe_dump_all(chosen["manifests"])).returncode == 0


def test_the_caches_claim_is_sized_by_the_plan_and_never_has_to_change(api_server, on_the_hub):
    names = set()
    for model, flags, least in (("smol", [], 1), ("seven", [], 25), ("seven", ["--replicas", "2"], 25)):
        made = on_the_hub(f"acme/{model}", "--keep-cache", "--deployment-name", "kept", *flags)
        (claim,) = (each for each in made["manifests"] if each["kind"] == "PersistentVolumeClaim")
        assert least <= mebibytes(claim["spec"]["resources"]["requests"]["storage"]) / 1024 <= least + 8
        assert pod_in(made)["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
        api_server("apply", "-f", "-", input=json.dumps(claim), check=True)
        names.add(claim["metadata"]["name"])
    assert len(names) == 3


def test_a_claim_of_the_users_is_not_printed_and_a_new_pod_goes_to_its_node(models):
    own = Printed(models / "tiny", "cpu-16gb", "--cache-claim", "mine", "--model-claim", "mine")
    assert [each["kind"] for each in own.objects] == ["Deployment", "Service"]
    assert own.text.count("claimName") == 1
    assert "podAffinity" in own.pod["affinity"]
    # A node has no room for two of these, and the claim cannot be on two nodes.
    assert Printed(models / "seven", "cpu-16gb", "--keep-cache")["Deployment"]["spec"]["strategy"] == {
        "type": "Recreate"
    }


def test_a_copy_on_a_claim_is_planned_from_the_hub_and_read_without_it(on_the_hub, models, tmp_path):
    flags = ("--model-claim", "weights", "--model-path", "team/smol", "--backend", "transformers")
    (prepare,) = pod_in(on_the_hub("acme/smol", *flags))["initContainers"]
    assert {"name": "model", "mountPath": "/models", "readOnly": True} in prepare["volumeMounts"]
    (tmp_path / "team").mkdir()
    (tmp_path / "team/smol").symlink_to(models / "tiny")
    prepared = in_process(*(word.replace("/models", str(tmp_path)) for word in prepare["args"]))
    assert prepared["name"] == "acme/smol", prepared


def test_only_downloads_take_the_nodes_disk(on_the_hub):
    def disk(*flags):
        requests = pod_in(on_the_hub("acme/seven", *flags))["initContainers"][0]["resources"]["requests"]
        return mebibytes(requests["ephemeral-storage"]) // 1024

    assert (disk(), disk("--model-claim", "w", "--model-path", "7b")) == (13, 1)


def test_several_models_lie_side_by_side_on_the_claim(models):
    made = Printed(models / "seven", "l4:2", models / "tiny", "--model-claim", "w", "--model-path", "llm")
    settings = made["ConfigMap"]["data"]["settings.toml"]
    assert ('"/models/llm/seven"' in settings, '"/models/llm/tiny"' in settings) == (True, True)
    assert str(models) not in made.text


def test_the_mirror_and_the_proxy_are_carried_over_and_a_login_is_not(on_the_hub, hub):
    # The stand-in hub is reached directly, so no proxy is ever asked.
    shell = {
        "https_proxy": "http://me:sesame@proxy.invalid:3128",
        "HTTP_PROXY": "http://proxy.invalid:3128",
        "ALL_PROXY": "socks5://127.0.0.1:7890",
        "no_proxy": "127.0.0.1,localhost, .corp",
    }
    made = on_the_hub("acme/smol", **shell)
    pod = pod_in(made)
    env = {each["name"]: each.get("value") or each["valueFrom"] for each in pod["initContainers"][0]["env"]}
    assert (env["HF_ENDPOINT"], env["HTTP_PROXY"]) == (hub.url, shell["HTTP_PROXY"])
    assert env["https_proxy"]["secretKeyRef"]["key"] == "https-proxy"
    assert {".corp", ".svc"} <= set(env["NO_PROXY"].split(","))
    assert ("ALL_PROXY" in env, "ALL_PROXY is left out" in str(made["notes"])) == (False, True)
    assert ('https-proxy=<(printf %s "$https_proxy")' in made["commands"][-1], "sesame" in str(made)) == (
        True,
        False,
    )
    assert "proxy" not in str(pod["containers"]).lower()


def test_the_policy_admits_the_gateway_and_prometheus_and_lets_a_download_out(on_the_hub, models):
    def namespaces(policy):
        peers = policy["spec"]["ingress"][0]["from"]
        return [next(iter(peer["namespaceSelector"]["matchLabels"].values())) for peer in peers[1:]]

    flags = ("--network-policy", "--gateway", "edge/public", "--monitoring")
    local = Printed(models / "tiny", "l4", *flags)["NetworkPolicy"]
    assert namespaces(local) == ["edge", "monitoring"]
    assert {port["port"] for rule in local["spec"]["egress"] for port in rule["ports"]} == {53}
    (remote,) = (
        each for each in on_the_hub("acme/smol", *flags)["manifests"] if each["kind"] == "NetworkPolicy"
    )
    assert remote["spec"]["egress"] == [{}]
    spread = Printed(models / "seventy", "l4:2", "--network-policy")
    group = [{"podSelector": spread["NetworkPolicy"]["spec"]["podSelector"]}]
    assert {"from": group} in spread["NetworkPolicy"]["spec"]["ingress"]
    assert {"to": group} in spread["NetworkPolicy"]["spec"]["egress"]


def test_the_route_and_the_policies_lead_through_the_router(api_server, models):
    made = Printed(
        models / "tiny", "l4", "--replicas", "2", "--router", "--gateway", "public", "--network-policy"
    )
    (backend,) = made["HTTPRoute"]["spec"]["rules"][0]["backendRefs"]
    by_name = {(each["kind"], each["metadata"]["name"]): each.get("spec") for each in made.objects}
    service, policy = by_name["Service", backend["name"]], by_name["NetworkPolicy", backend["name"]]
    routers = made["StatefulSet"]["spec"]["template"]
    assert service["selector"] == policy["podSelector"]["matchLabels"] == routers["metadata"]["labels"]
    ports = {port["name"]: port["containerPort"] for port in routers["spec"]["containers"][0]["ports"]}
    clients, peers = policy["ingress"]
    assert backend["port"] == service["ports"][0]["port"]
    assert [port["port"] for port in clients["ports"]] == [ports["http"], ports["status"]]
    assert peers == {"from": [{"podSelector": policy["podSelector"]}]}
    built_in = yaml.safe_dump_all(each for each in made.objects if each["kind"] != "HTTPRoute")
    assert api_server(*CHECK, input=built_in).returncode == 0


@pytest.mark.slow
def test_an_engines_own_container_stops_only_after_the_server(models, serve):
    require_rig("curl")
    sidecar = Printed(models / "seven", "l4", "--backend", "tgi").pod["containers"][1]
    server = serve(models / "tiny", env=scripted())
    hook = sidecar["lifecycle"]["preStop"]["exec"]["command"]
    with subprocess.Popen([word.replace("http://127.0.0.1:8000", server.url) for word in hook]) as waiting:
        try:
            with pytest.raises(subprocess.TimeoutExpired):
                waiting.wait(2)
            server.stop()
            assert waiting.wait(60) == 0
        finally:
            waiting.kill()


@pytest.mark.skipif("CRDS" not in os.environ, reason="docs/architecture.md says which files CRDS must hold")
def test_the_route_and_a_patched_group_fit_their_crds(api_server, models, patched):
    api_server("apply", "--server-side", "-f", Path(os.environ["CRDS"]), check=True)
    api_server("wait", "--for=condition=Established", "crd", "--all", check=True)
    flags = ("--gateway", "edge/public", "--hostname", "*.example.com", "--network-policy", "--surge")
    made = Printed(models / "seventy", "l4:2", *flags, "--patch", patched(GROUP_PATCH))
    checked = api_server(*CHECK, input=made.text)
    assert checked.returncode == 0, checked.stderr
    assert (
        made["HTTPRoute"]["spec"]["rules"][0]["backendRefs"][0]["name"] == made["Service"]["metadata"]["name"]
    )
    assert api_server(*CHECK, input=made.text.replace("request: 0s", "request: never")).returncode


PATCHES = """
spec:
  template:
    spec:
      priorityClassName: high
      containers:
      - name: server
        env: [{name: NOTE, value: "on: 1e3 模型"}]
        lifecycle: null
---
apiVersion: v1
kind: Service
metadata: {name: tiny, annotations: {since: "2026-01-01"}}
spec: {type: NodePort}
---
target: {kind: Deployment}
patch: |-
  - {op: add, path: /spec/minReadySeconds, value: 7}
---
kind: PodDisruptionBudget
$patch: delete
"""
GROUP_PATCH = """
spec:
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    workerTemplate:
      spec:
        containers:
        - {name: server, env: [{name: NCCL_DEBUG, value: INFO}]}
"""


@pytest.fixture
def patched(tmp_path, monkeypatch):
    require_rig(KUBERNETES / "kubectl")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/kubectl").symlink_to(KUBERNETES / "kubectl")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")

    def write(text):
        (tmp_path / "patch.yaml").write_text(text)
        return tmp_path / "patch.yaml"

    return write


def test_a_patch_file_changes_what_is_printed_and_what_is_written(api_server, models, patched, tmp_path):
    plain = Printed(models / "tiny", "l4", "--replicas", "2")
    made = Printed(
        models / "tiny", "l4", "--replicas", "2", "--patch", patched(PATCHES), "--out", tmp_path / "out"
    )
    assert [each["kind"] for each in made.objects] == ["Deployment", "Service"]
    assert (made["Deployment"]["spec"]["minReadySeconds"], made.pod["priorityClassName"]) == (7, "high")
    del plain.server["lifecycle"]
    assert list(made.server.items()) == [
        *plain.server.items(),
        ("env", [{"name": "NOTE", "value": "on: 1e3 模型"}]),
    ]
    checked = api_server(
        "apply", "--dry-run=server", "--warnings-as-errors", "-k", tmp_path / "out", "-o", "json"
    )
    assert checked.returncode == 0, checked.stderr
    (service,) = (each for each in json.loads(checked.stdout)["items"] if each["kind"] == "Service")
    assert (service["spec"]["type"], service["metadata"]["annotations"]["since"]) == (
        "NodePort",
        "2026-01-01",
    )


def test_a_patch_merges_into_the_containers_of_several_nodes_too(api_server, models, patched):
    group = Printed(models / "seventy", "l4:2", "--patch", patched(GROUP_PATCH))["LeaderWorkerSet"]["spec"]
    (server,) = group["leaderWorkerTemplate"]["workerTemplate"]["spec"]["containers"]
    assert (server["image"], server["env"][0]["name"], group["startupPolicy"]) == (
        IMAGE,
        "NCCL_DEBUG",
        "LeaderCreated",
    )


@pytest.mark.parametrize(
    ("patch", "said"),
    [
        (
            "kind: Deployment\nmetadata: {name: other}\nspec: {paused: true}",
            "The objects are Deployment/tiny",
        ),
        ("kind: Ingress\nspec: {}", "is not printed"),
        ("spec: {template: {spec: {containers: [{name: sever, tty: true}]}}}", "The pod has prepare, server"),
        ("spec: {template: {spec: {containers: [{tty: true}]}}}", "does not apply"),
        ("- {op: remove, path: /spec/absent}", "does not apply"),
        ("- {op: replace, path: /metadata/name, value: x}", "kind or name"),
        ("target: {labelSelector: a=b}\npatch: []", "not a kind and a name"),
        ("just words", "neither a table"),
        ("a: [", "is not YAML"),
        ("# nothing", "is empty"),
    ],
)
def test_a_patch_that_matches_nothing_is_refused(api_server, models, patched, patch, said):
    error = answer(models / "tiny", "l4", "--patch", patched(patch))["error"]
    assert (error["cause"], said in f"{error['message']} {error['fix']}") == ("usage", True), error


def test_a_patch_without_kubectl_says_so(models, tmp_path, monkeypatch):
    (tmp_path / "patch.yaml").write_text(PATCHES)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (
        "needs kubectl"
        in answer(models / "tiny", "l4", "--patch", tmp_path / "patch.yaml")["error"]["message"]
    )


def test_a_pod_without_its_card_is_told_what_a_pod_needs(models):
    command = ("plan", models / "tiny", "--devices", "0", "--json")
    error = run(*command, env={"KUBERNETES_SERVICE_HOST": "set", "CUDA_VISIBLE_DEVICES": ""}).json["error"]
    assert (error["cause"], "--runtime-class" in error["fix"]) == ("device-not-visible", True)
    assert "--devices" not in error["message"]


def test_an_image_without_the_engine_is_refused_before_the_download(on_the_hub, hub, tmp_path):
    (prepare,) = pod_in(on_the_hub("acme/smol", "--backend", "vllm"))["initContainers"]
    in_an_image = hub.env | {"STOKER_SHARED_HOME": str(tmp_path)}
    error = run(*prepare["args"], "--json", env=in_an_image).json["error"]
    assert (error["cause"], "ENGINES=vllm" in error["fix"]) == ("engine-not-installed", True)
    assert not list(Path(hub.env["HF_HUB_CACHE"]).rglob("*.safetensors"))
    assert run("prepare", "acme/smol", "--no-install", env=scripted() | in_an_image).code == 0
