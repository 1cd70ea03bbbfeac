"""Two real servers are replaced under load, as the manifest's probes and times would have Kubernetes do it."""

import http.client
import itertools
import json
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.commands import QUESTION, eventually, in_process, scripted

from launcher.server.site import free_port

pytestmark = pytest.mark.slow

ENDPOINT_DELAY = 2  # seconds for which a Service still sends new connections to a pod that is being deleted


def roll(start, pod, fields):
    """Returns how each request ended. Like a Service, this balances connections, and not requests."""
    (container,) = pod["containers"]
    endpoints, outcomes, done = [], Counter(), threading.Event()

    def add():
        server, probe = start(port := free_port()), container["startupProbe"]
        for _ in range(probe["failureThreshold"]):
            if server.status(probe["httpGet"]["path"]) == 200:
                break
            time.sleep(probe["periodSeconds"])
        assert server.status(container["readinessProbe"]["httpGet"]["path"]) == 200
        endpoints.append(port)
        return server, port

    def delete(server, port):
        pause = container["lifecycle"]["preStop"]["sleep"]["seconds"]
        threading.Timer(ENDPOINT_DELAY, endpoints.remove, [port]).start()
        time.sleep(pause)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(pod["terminationGracePeriodSeconds"] - pause) == 0

    def client(number):
        """It never retries. Every second one keeps its connection for as long as the server allows."""
        choose, connection = random.Random(number).choice, None
        for streams in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle([True, False])):
            if connection is None or connection.sock is None or number % 2:
                connection = http.client.HTTPConnection("127.0.0.1", choose(endpoints), timeout=120)
            body = json.dumps({"messages": QUESTION, "stream": streams, **fields})
            try:
                connection.request("POST", "/v1/chat/completions", body)
                reply = connection.getresponse()
                is_whole = reply.read().endswith(b"[DONE]\n\n" if streams else b"}")
                outcomes["ok" if reply.status == 200 and is_whole else f"status {reply.status}"] += 1
            except (OSError, http.client.HTTPException) as error:
                outcomes[repr(error)] += 1
                connection = None

    with ThreadPoolExecutor(8) as pool:
        old = [future.result() for future in [pool.submit(add) for _ in range(2)]]
        clients = [pool.submit(client, number) for number in range(6)]
        try:
            for replica in old:
                add()
                delete(*replica)
            before = outcomes["ok"]
            eventually(lambda: outcomes["ok"] > before + len(clients))
        finally:
            done.set()
    assert [each.result() for each in clients] == [None] * len(clients)
    return outcomes


def test_no_request_is_lost(serve, tiny):
    made = in_process("k8s", tiny, "--profile", "cpu-16gb", "--image", "x", "--replicas", "2")
    deployment = made["manifests"][0]["spec"]
    assert deployment["strategy"]["rollingUpdate"] == {"maxSurge": 1, "maxUnavailable": 0}

    def start(port):
        return serve(tiny, env=scripted(), port=port, wait=False)

    assert set(roll(start, deployment["template"]["spec"], {"max_tokens": 10, "pause": 0.05})) == {"ok"}
