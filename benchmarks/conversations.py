"""Conversations through the router and through the Service, on the tests' cluster. It needs root."""

import json
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from harness import note, publish, ratio, smollm, summary, table, verdict
from support.cluster import cluster_running
from support.commands import succeed
from support.conversations import Conversation, cached_share
from support.product_image import IMAGE, build_image
from support.rigs import podman_store

RUNS = 3
USERS = 8
DOCUMENT_TOKENS = 400
CACHE_TOKENS = 3328  # so that a replica's cache holds about half of the conversations
KEY = "a-key-for-the-benchmark"


def all_at_once(conversations):
    def talk(conversation):
        for _ in range(4):
            conversation.take_turn()

    with ThreadPoolExecutor(USERS) as pool:
        list(pool.map(talk, conversations))


def one_at_a_time(conversations):
    for _ in range(3):
        for conversation in conversations:
            conversation.take_turn()


LOADS = {
    f"{USERS} users at once, 4 turns": (all_at_once, 0.6),
    f"{USERS} users in turn, one request at a time, 3 turns": (one_at_a_time, 1.0),
}


@contextmanager
def two_replicas(folder):
    """Yields a cluster that runs the printed manifests."""
    model = shutil.copytree(smollm("135M"), folder / "smol")
    for path in (model, *model.rglob("*")):
        path.chmod(0o755)
    (folder / "node.toml").write_text('cores = 1\nmemory = "8 GiB"')
    flags = f"""--profile {folder}/node.toml --image {IMAGE} --replicas 2 --router --model-claim model
        --env-from configmap/threads --context 2048 --cache-tokens {CACHE_TOKENS}"""
    manifests = succeed("k8s", model, *flags.split())["manifests"]
    with cluster_running(folder) as node:
        node.offer_volume("model", model, "ReadOnlyMany")
        node.set_secret("smol", {"api-key": KEY})
        # The node enforces no CPU limit.
        node.kubectl("create", "configmap", "threads", "--from-literal=OMP_NUM_THREADS=1")
        node.apply(json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests}))
        for workload in ("deployment/smol", "statefulset/smol-router"):
            node.wait_for_rollout(workload)
        time.sleep(3)  # for kube-proxy to follow
        yield node


def measure(load, url):
    """The seconds that new conversations take, and their cached share."""
    conversations = [Conversation(url, KEY, DOCUMENT_TOKENS) for _ in range(USERS)]
    started = time.monotonic()
    load(conversations)
    return time.monotonic() - started, cached_share(conversations)


def row(title, urls):
    load, target = LOADS[title]
    seconds = {way: [] for way in urls}
    cached = {way: [] for way in urls}
    for _ in range(RUNS):
        for way, url in urls.items():
            taken, share = measure(load, url)
            note(title, way, round(taken, 1), round(share, 2))
            seconds[way].append(taken)
            cached[way].append(share)
    cells = [f"{summary(seconds[way])} s, {statistics.median(cached[way]):.0%} cached" for way in urls]
    return title, *cells, verdict(ratio(seconds["router"], seconds["Service"]), target, at_most=True)


def main():
    with tempfile.TemporaryDirectory() as name, podman_store(Path(name)):
        build_image(Path(name))
        with two_replicas(Path(name)) as node:
            urls = {"router": node.url("smol-router"), "Service": node.url("smol")}
            rows = [row(title, urls) for title in LOADS]
    publish("conversations", table(("Load", "Router", "Service", "Ratio of times"), *rows))


if __name__ == "__main__":
    main()
