"""The printed manifests, unedited, on a real cluster of one node, with a real model and engine."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta, timezone

import psutil
import pytest
from support.cluster import KUBERNETES, NODE_ADDRESS
from support.cluster_load import ask, kept_connection, under_load
from support.commands import QUESTION, ROOT, eventually, request, run
from support.conversations import Conversation, cached_share
from support.object_servers import KEY_ID, PRIVATE, SECRET_KEY, seaweedfs_running, upload_from_a_child
from support.product_image import IMAGE

from launcher.config import Settings
from launcher.deploy.kubernetes.pod import PROBE_PERIOD, USER
from launcher.deploy.kubernetes.rollout import ENDPOINT_REMOVAL

KEY = "the-first-key"
S3_LOGIN = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
PAST_THE_USUAL_DRAIN = ENDPOINT_REMOVAL + Settings.model_fields["drain_timeout"].default + 3
A_FEW_SECONDS = PROBE_PERIOD + 5  # for the probe to fail, and for the Service to follow


def printed(*arguments, env=None):
    result = run("k8s", *arguments, "--image", IMAGE, env=env)
    assert result.code == 0, result.err
    return result.out


@contextmanager
def applied(node, name, manifests, secrets=None):
    node.set_secret(name, {"api-key": KEY, **(secrets or {})})
    node.apply(manifests)
    try:
        yield
    finally:
        node.kubectl("delete", "--wait=false", "-f", "-", input=manifests)
        node.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")


def pods_of(node, name):
    return {
        pod["metadata"]["name"]: pod
        for pod in node.get(
            "pods", f"--selector=app.kubernetes.io/name=stoker,app.kubernetes.io/instance={name}"
        )
    }


def url_of(pod):
    return f"http://{pod['status']['podIP']}:8000"


def status_of(url, key=KEY):
    with suppress(OSError):
        return request(f"{url}/v1/models", headers={"x-api-key": key}).status
    return None


def answer(url):
    eventually(lambda: status_of(url) == 200)  # kube-proxy follows a pod's readiness after a moment.
    body = {"messages": QUESTION, "temperature": 0, "max_tokens": 12}
    reply = request(f"{url}/v1/chat/completions", body, {"x-api-key": KEY})
    assert reply.status == 200, reply.text
    return reply.json["choices"][0]["message"]["content"]


def last_words(node, name, statuses):
    """What `kubectl describe pod` shows of a container that has failed."""

    def message():
        for pod in pods_of(node, name).values():
            for status in pod["status"].get(statuses, []):
                ended = status["state"].get("terminated") or status["lastState"].get("terminated")
                if ended and ended["exitCode"]:
                    return ended["message"]
        return time.sleep(1)

    return eventually(message, timeout=180)


@pytest.fixture(scope="module")
def one_core(node, tmp_path_factory):
    """Flags for replicas that share the machine. The rig enforces no CPU limit, so a variable sets the threads."""
    profile = tmp_path_factory.mktemp("profile") / "node.toml"
    profile.write_text('cores = 1\nmemory = "8 GiB"')
    node.kubectl("create", "configmap", "threads", "--from-literal=OMP_NUM_THREADS=1")
    return "--profile", profile, "--env-from", "configmap/threads"


@pytest.fixture(scope="module")
def models(smollm, node, tmp_path_factory):
    """A folder of several models. It is the claim `models`, and its team/older is the claim `older`."""
    folder = tmp_path_factory.mktemp("claim")
    shutil.copytree(smollm, folder / "team/older")
    (folder / "another").mkdir()
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    node.offer_volume("models", folder, "ReadOnlyMany")
    node.offer_volume("older", folder / "team/older", "ReadOnlyMany")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="class")
def cache(node, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    os.chown(folder, USER, USER)  # The kubelet applies no fsGroup to a folder of the node.
    node.offer_volume("cache", folder, "ReadWriteMany", with_claim=False)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="class")
def urls(smollm, node, one_core, cache, tmp_path_factory):
    """Two replicas of a private model in S3, behind the router. Yields the Service's and the router's address."""
    folder = tmp_path_factory.mktemp("s3")
    with seaweedfs_running(folder, NODE_ADDRESS) as s3:
        upload_from_a_child(s3, smollm, "team/smol")
        shell = S3_LOGIN | {"AWS_ENDPOINT_URL": s3["endpoint"], "NO_PROXY": "*"}
        flags = ("--replicas", "2", "--router", "--keep-cache", "--context", "4096", *one_core)
        manifests = printed(f"s3://{PRIVATE}/team/smol", *flags, env=shell)
        assert SECRET_KEY not in manifests
        login = {name.lower().replace("_", "-"): value for name, value in S3_LOGIN.items()}
        with applied(node, "smol", manifests, login):
            node.wait_for_rollout("deployment/smol")
            node.wait_for_rollout("statefulset/smol-router")
            addresses = [node.url("smol"), node.url("smol-router")]
            eventually(lambda: all(status_of(url) == 200 for url in addresses))
            yield addresses
    shutil.rmtree(folder)


class TestTwoReplicasBehindTheRouter:
    def test_a_model_from_s3_answers_through_the_service_and_the_router(self, urls):
        for url in urls:
            assert "Paris" in answer(url)
            assert status_of(url, "another-key") == 401

    def test_a_rolling_restart_loses_no_request_and_downloads_nothing(self, node, urls, cache):
        def weights():
            large = [path for path in cache.rglob("*") if path.lstat().st_size > 10**8]
            return {(path.stat().st_ino, path.stat().st_mtime_ns) for path in large}

        def long_stream(url, has_begun):
            """On a slow machine 3,000 tokens take many minutes, so its client may leave first."""
            with kept_connection() as client:
                return ask(client, url, KEY, 3000, on_line=lambda: has_begun.set() or is_enough.is_set())

        old_pods = set(pods_of(node, "smol"))
        downloaded = weights()
        is_enough = threading.Event()
        beginnings = [threading.Event() for _ in urls]
        with under_load(urls, KEY) as load, ThreadPoolExecutor() as pool:
            streams = pool.map(long_stream, urls, beginnings)
            try:
                assert all(each.wait(120) for each in beginnings)
                node.kubectl("rollout", "restart", "deployment/smol")
                node.wait_for_rollout("deployment/smol")
                time.sleep(PAST_THE_USUAL_DRAIN)
            finally:
                is_enough.set()
            assert [stream.failure for stream in streams] == [None, None]
            # An old pod leaves with its last request, minutes before its grace period ends.
            eventually(lambda: old_pods.isdisjoint(pods_of(node, "smol")) or time.sleep(1))
        assert load.lost == []
        assert len({outcome.replica for outcome in load.outcomes}) == 4
        assert len(downloaded) == 1
        assert weights() == downloaded

    def test_a_restart_of_the_routers_loses_no_request_and_moves_no_conversation(self, node, urls):
        _, router = urls
        conversations = [Conversation(router, KEY, document_tokens=100) for _ in range(5)]
        for conversation in conversations:
            conversation.take_turn()
        with under_load([router], KEY) as load:
            node.kubectl("rollout", "restart", "statefulset/smol-router")
            node.wait_for_rollout("statefulset/smol-router")
        for conversation in conversations * 2:
            conversation.take_turn()
        assert load.lost == []
        assert [len(conversation.replicas) for conversation in conversations] == [1] * 5
        assert len(set.union(*(conversation.replicas for conversation in conversations))) == 2
        assert cached_share(conversations) > 0.5

    def test_a_key_rotation_loses_no_request_and_needs_no_restart(self, node, urls):
        pods = pods_of(node, "smol")

        def set_keys(text, key, status):
            node.kubectl("patch", "secret/smol", "--patch", json.dumps({"stringData": {"api-key": text}}))
            for pod in map(url_of, pods.values()):
                eventually(lambda pod=pod: status_of(pod, key) == status or time.sleep(0.5))

        with under_load(urls, KEY) as load:
            set_keys(f"{KEY}\nthe-second-key\n", "the-second-key", 200)
            load.key = "the-second-key"
            load.wait_for_more()
            set_keys("the-second-key\n", KEY, 401)
        set_keys(KEY, KEY, 200)
        assert load.lost == []
        after = pods_of(node, "smol")
        assert {
            name: pod["status"]["containerStatuses"][0]["restartCount"] for name, pod in after.items()
        } == (dict.fromkeys(pods, 0))

    def test_a_killed_engine_loses_only_the_requests_of_a_few_seconds(self, node, urls):
        def engine(command=None):
            with suppress(psutil.Error):
                for process in node.processes(victim):
                    if "keeper" in process.cmdline():
                        children = [
                            each for each in process.children() if command in (None, each.cmdline()[:2])
                        ]
                        if children:
                            return children[0]
            return time.sleep(0.2)

        with kept_connection() as idle:
            replica = ask(idle, urls[0], KEY).replica
            pods = pods_of(node, "smol")
            (victim,) = [
                n for n in pods if request(f"{url_of(pods[n])}/livez").headers["X-Replica"] == replica
            ]
            with under_load(urls, KEY) as load:
                first = engine()
                command = first.cmdline()[:2]
                killed_at = time.monotonic()
                first.kill()
                eventually(lambda: not first.is_running())
                second = eventually(lambda: engine(command))
                second.suspend()  # The replica stays down, as it would while a large model loads.
                try:
                    time.sleep(max(0, killed_at + A_FEW_SECONDS - time.monotonic()))
                    load.wait_for_more()
                    assert ask(idle, urls[0], KEY).failure is None
                finally:
                    second.resume()
        for lost in load.lost:
            assert lost.replica in (replica, None), lost
            assert killed_at < lost.ended, lost
            assert lost.began < killed_at + A_FEW_SECONDS, lost
        print(*(f"{each.url} {each.began - killed_at:+.1f} s {each.failure}" for each in load.lost), sep="\n")
        node.kubectl("wait", "--for=condition=Ready", f"pod/{victim}", "--timeout=180s")
        assert "Paris" in answer(url_of(pods[victim]))


def test_the_manifests_of_8506609_run_on_this_image_and_new_ones_apply_over_them(node, one_core, models):
    def identities():
        objects = node.get(
            "deployments,services,poddisruptionbudgets", "--field-selector=metadata.name=older"
        )
        return {each["kind"]: each["metadata"]["uid"] for each in objects}

    flags = ("--replicas", "2", "--model-claim", "older", "--context", "2048", *one_core)
    with applied(node, "older", (ROOT / "tests/release/8506609/manifests.yaml").read_text()):
        node.wait_for_rollout("deployment/older")
        url = node.url("older")
        assert "Paris" in answer(url)
        before = identities()
        old_pods = set(pods_of(node, "older"))
        with under_load([url], KEY) as load:
            node.apply(printed(models / "team/older", *flags))
            node.wait_for_rollout("deployment/older")
            eventually(lambda: old_pods.isdisjoint(pods_of(node, "older")) or time.sleep(1))
        assert load.lost == []
        assert len(before) == 3
        assert identities() == before
        assert "Paris" in answer(url)


def test_cpu_16gb_runs_on_four_cores_from_one_folder_of_a_claim(smollm, node, models):
    """The model lies elsewhere on the machine that prints."""
    flags = ("--model-claim", "models", "--model-path", "team/older", "--name", "part")
    with applied(node, "part", printed(smollm, "--profile", "cpu-16gb", *flags)):
        node.wait_for_rollout("deployment/part")
        assert "Paris" in answer(node.url("part"))


def test_an_image_without_the_engine_fails_in_the_init_container(node, one_core, models):
    flags = ("--backend", "llamacpp", "--model-claim", "older", "--name", "lacking", *one_core)
    with applied(node, "lacking", printed(models / "team/older", *flags)):
        message = last_words(node, "lacking", "initContainerStatuses")
    assert message.startswith("engine-not-installed"), message
    assert "llamacpp" in message


def test_with_no_pod_it_is_not_available_and_the_rollout_fails_within_a_quarter_of_an_hour(node, models):
    """No node has a GPU. The controller counts from the last progress, which the test moves into the past."""
    flags = ("--profile", "l4", "--model-claim", "older", "--name", "nowhere")
    with applied(node, "nowhere", printed(models / "team/older", *flags)):
        node.kubectl("wait", "--for=condition=Available=false", "deployment/nowhere", "--timeout=60s")
        node.kubectl("wait", "--for=jsonpath={.status.replicas}=1", "deployment/nowhere", "--timeout=60s")
        earlier = datetime.now(timezone.utc) - timedelta(minutes=15)
        condition = {"type": "Progressing", "lastUpdateTime": earlier.strftime("%Y-%m-%dT%H:%M:%SZ")}
        patch = json.dumps({"status": {"conditions": [condition]}})
        node.kubectl("patch", "deployment/nowhere", "--subresource=status", "--patch", patch)
        waited = node.run("rollout", "status", "deployment/nowhere", "--timeout=60s")
    assert "exceeded its progress deadline" in waited.stderr


def test_a_pod_that_sees_no_gpu_names_the_usual_causes(node, models, tmp_path):
    """The node only claims a GPU. The image has no engine for one, so a patch leaves out the init container."""
    node.kubectl("label", "node/node", "nvidia.com/gpu.product=NVIDIA-L4")
    gpu = {"nvidia.com/gpu": "1"}
    status = json.dumps({"status": {"capacity": gpu, "allocatable": gpu}})
    node.kubectl("patch", "node/node", "--subresource=status", "--patch", status)
    (tmp_path / "patch.yaml").write_text("spec: {template: {spec: {initContainers: null}}}")
    flags = (
        "--profile",
        "l4",
        "--model-claim",
        "older",
        "--name",
        "blind",
        "--patch",
        tmp_path / "patch.yaml",
    )
    manifests = printed(models / "team/older", *flags, env={"PATH": f"{KUBERNETES}:{os.environ['PATH']}"})
    try:
        with applied(node, "blind", manifests):
            message = last_words(node, "blind", "containerStatuses")
    finally:
        node.kubectl("label", "node/node", "nvidia.com/gpu.product-")
    for advice in ("--runtime-class", "device plugin", "--device-group"):
        assert advice in message
    assert "--devices" not in message.replace("--devices 0", "")
