"""Named API keys: their format, their rotation, and what each name can see."""

import asyncio
import itertools
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.commands import eventually, run, scripted

from launcher.config import load_settings
from launcher.errors import StokerError
from launcher.gateway.dialects.response_store import ResponseStores
from launcher.gateway.http import keyring
from launcher.report import Reporter

TEAM = '# The team\nfirst==\n\n[ann]\nann-1\nann-2  # her laptop\n#ann-0\n[ Bob B. ]\n"b=b #1"\n[left]\n'


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def keys_in(tmp_path, data):
    (file := tmp_path / "keys").write_bytes(data)
    return [(key.name, key.secret) for key in load_settings({"api_key_file": file}).api_keys()]


@pytest.mark.parametrize("key", ["sesame", "ann: x", "a=b", "# x", "[ann]", '"x"', "x # y", "密\u2028钥"])
def test_an_only_line_is_the_key_whatever_it_holds(home, tmp_path, key):
    assert keys_in(tmp_path, f"\n {key} \r\n\n".encode()) == [("default", key)]
    assert load_settings({"api_key": key}).key() == key


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \n\n\t"])
def test_named_keys_are_read_however_they_were_saved(home, tmp_path, encoding, end):
    expected = [("default", "first=="), ("ann", "ann-1"), ("ann", "ann-2"), ("Bob B.", "b=b #1")]
    assert keys_in(tmp_path, TEAM.replace("\n", end).encode(encoding)) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        *((f"one\nann{between}sesame", "Line 2 ") for between in (" ", ": ", ":", "=", " = ", ",", "\t")),
        ("[ann] sesame\n[bob] other", "Line 1 "),
        ("[ann]\n'sesame'", "Line 2 "),
        ("[ann]\nses\0ame", "Line 2 "),
        ("old\nsesame # new", "Line 2 "),
        ("[ann]\nsesame\n[bob]\nsesame", "Lines 2 and 4 "),
        ("[ann]\n#sesame", "no key"),
        (" \n", "no key"),
    ],
)
def test_an_error_names_the_line_and_never_the_key(home, tmp_path, text, words):
    with pytest.raises(StokerError, match=words) as raised:
        keys_in(tmp_path, text.encode())
    assert "ame" not in (raised.value.message + raised.value.fix).replace("name", "")


def test_two_lines_in_the_variable_both_work_or_are_refused(serve, tiny):
    server = serve(tiny, env={**scripted(), "STOKER_API_KEY": "old\r\nnew\r\n"})
    statuses = [server.request("/v1/models", headers=bearer(key)).status for key in ("old", "new", "ol")]
    assert statuses == [200, 200, 401]
    (line,) = [line[3:] for line in server.log.splitlines() if line.startswith("Try ")]
    printed = subprocess.run(["sh", "-c", f"export STOKER_API_KEY='old\r\nnew'; {line}"], capture_output=True)
    assert "choices" in json.loads(printed.stdout)
    refused = run(tiny, "--port", "0", env={**scripted(), "STOKER_API_KEY": "ann=old\nbob=new"})
    assert (refused.code, "Line 1 of STOKER_API_KEY" in refused.err) == (2, True)


class MountedSecret:
    """A file that changes as the kubelet changes one: the link to its folder is swapped."""

    def __init__(self, folder, text):
        self._folder = folder
        self._versions = itertools.count()
        self.write(text)
        self.path = folder / "api-key"
        self.path.symlink_to("..data/api-key")

    def write(self, text):
        (version := self._folder / f"..{next(self._versions)}").mkdir()
        (version / "api-key").write_text(text)
        (link := self._folder / "..data_tmp").symlink_to(version.name)
        link.replace(self._folder / "..data")


def test_a_rotation_under_load_loses_no_request(serve, tiny, tmp_path):
    secret = MountedSecret(tmp_path, "key-0")
    server = serve(tiny, "--api-key-file", secret.path, env=scripted())
    in_use = ["key-0"]
    is_over = threading.Event()

    def status(key):
        return server.request("/v1/completions", {"prompt": "a", "max_tokens": 2}, headers=bearer(key)).status

    def load():
        statuses = set()
        while not is_over.wait(0.01):
            statuses.add(status(in_use[-1]))
        return statuses

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(load) for _ in range(3)]
        try:
            for new in ("key-1", "key-2"):
                old = in_use[-1]
                secret.write(f"{old}\n{new}\n")
                in_use.append(new)
                assert status(new) == 200
                secret.write(new)
                eventually(lambda old=old: status(old) == 401)
        finally:
            is_over.set()
    assert [client.result() for client in clients] == [{200}] * 3
    assert "key-" not in server.log.replace("api-key-", "")


class Warnings(Reporter, list):
    def warn(self, text):
        self.append(text)


def while_following(file, check):
    async def both():
        ring = keyring.Keyring(load_settings({"api_key_file": file}), warnings := Warnings())
        following = asyncio.create_task(ring.follow_file(lambda: None))
        await check(ring, warnings)
        following.cancel()

    asyncio.run(both())


@pytest.mark.parametrize(
    "damage", [None, b"", b"# Team\n", b"[an", b"[ann]\n", b"# Team\n[ann]\nses", b"[ann]\na b", b"\xff\xfe["]
)
def test_a_damaged_file_keeps_the_last_good_keys_and_warns_once(home, tmp_path, monkeypatch, damage):
    async def check(ring, warnings):
        file.unlink()
        if damage is not None:
            file.write_bytes(damage)
        for _ in range(3):
            await ring.catch_up()
        assert ([key.secret for key in ring.keys], len(warnings)) == (["sesame"], 1)
        file.write_text("[bob]\nother")
        await ring.catch_up()
        assert (ring.name_of(["sesame"]), ring.name_of(["other"])) == (None, "bob")

    monkeypatch.setattr(keyring, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(keyring, "LEAST_SECONDS_BETWEEN_READS", 0)
    (file := tmp_path / "keys").write_text("# Team\n[ann]\nsesame\n")
    while_following(file, check)


def test_a_file_that_is_being_written_is_used_only_when_it_is_whole(home, tmp_path, monkeypatch):
    async def check(ring, warnings):
        await asyncio.gather(*(ring.catch_up() for _ in range(1000)))  # They share one read.
        assert ([key.secret for key in ring.keys], warnings, len(texts)) == (["a", "b-whole"], [], 1)

    texts = ["", "[ann]\na\n", "[ann]\na\n[bob]\nb-", *["[ann]\na\n[bob]\nb-whole\n"] * 3]
    monkeypatch.setattr(keyring, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(keyring, "read_user_text", lambda *_: texts.pop(0))
    (file := tmp_path / "keys").write_text("old")
    while_following(file, check)


@pytest.fixture
def team(serve, tiny, tmp_path):
    """A server for two names, and a function that replaces its key file and waits until that is read."""

    def change(text):
        reads = server.log.count(str(file))
        file.write_text(text)
        eventually(lambda: server.log.count(str(file)) > reads)

    (file := tmp_path / "keys").write_text("[ann]\nsecret-a\n[bob]\nsecret-b\n")
    server = serve(tiny, "--api-key-file", file, "--log-format", "json", env=scripted())
    return server, change


def by_key(server, name, key=None):
    page = server.request("/metrics", headers=bearer(key) if key else {}).text
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    return {
        sample.labels["key"]: sample.value for sample in samples if sample.name == f"stoker_key_{name}_total"
    }


def test_usage_is_counted_and_logged_by_name(team):
    server, change = team
    for key, tokens in (("secret-a", 2), ("secret-a", 3), ("secret-b", 4), ("wrong", 5)):
        server.request(
            "/api/generate", {"prompt": "a", "options": {"num_predict": tokens}}, headers=bearer(key)
        )
    assert by_key(server, "requests") == {"ann": 2, "bob": 1}
    assert by_key(server, "prompt_tokens") == {"ann": 6, "bob": 3}
    assert by_key(server, "generated_tokens") == {"ann": 5, "bob": 4}
    assert (server.metric("stoker_generated_tokens_total"), server.metric("stoker_requests_total")) == (9, 4)
    events = [json.loads(line) for line in server.log.splitlines()]
    assert [event.get("key") for event in events if event["event"] == "request"] == [
        "ann",
        "ann",
        "bob",
        None,
    ]
    assert "secret-" not in server.log + server.request("/metrics").text
    assert "cannot divide the prefix cache of scripted" in server.log

    change("[ann]\nsecret-a\n[bob]\nsecret-b\n[metrics]\nscraper")
    seen = [sorted(by_key(server, "requests", key)) for key in (None, "secret-b", "scraper")]
    assert seen == [[], ["bob"], ["ann", "bob"]]
    assert server.metric("stoker_ready") == 1
    assert server.request("/v1/models", headers=bearer("scraper")).status == 401
    change("[ann]\nnewer")
    assert by_key(server, "requests") == {"ann": 2}


def test_a_revoked_key_finishes_its_stream_and_a_dropped_stream_is_counted(team):
    def stream(key, tokens):
        body = json.dumps({"prompt": "a" * 400, "max_tokens": tokens, "stream": True}).encode()
        return urlopen(Request(f"{server.url}/v1/completions", body, bearer(key)))

    server, change = team
    with stream("secret-a", 10**6) as dropped:
        dropped.read(10_000)
    assert eventually(lambda: by_key(server, "generated_tokens"))["ann"] > 10
    assert by_key(server, "prompt_tokens") == {"ann": 100}
    with stream("secret-b", 100_000) as running:  # more than the sockets hold
        change("[ann]\nsecret-a\n")
        assert server.request("/v1/models", headers=bearer("secret-b")).status == 401
        assert server.metric("stoker_requests_in_flight") == 1
        assert running.read().endswith(b"data: [DONE]\n\n")


def test_stored_responses_belong_to_the_name_and_outlive_its_key(team):
    def statuses(key):
        reference = [{"type": "item_reference", "id": stored["output"][0]["id"]}]
        continued = {"input": "Go on.", "previous_response_id": stored["id"]}
        return [
            server.request(route, body, headers=bearer(key), method=method).status
            for method, route, body in (
                ("GET", f"/v1/responses/{stored['id']}", None),
                ("POST", "/v1/responses", continued),
                ("POST", "/v1/responses", {"input": reference}),
                ("DELETE", f"/v1/responses/{stored['id']}", None),
            )
        ]

    server, change = team
    stored = server.request("/v1/responses", {"input": "Hello"}, headers=bearer("secret-a")).json
    assert statuses("secret-b") == [404, 400, 404, 404]
    change("[ann]\nnewer\n[bob]\nsecret-b\n")
    assert statuses("newer") == [200] * 4


def test_a_flood_of_responses_pushes_out_only_its_own():
    def add(name, number):
        stores.add(name, {"id": f"{name}-{number}", "previous_response_id": None, "output": [1]}, ["x" * 100])

    stores = ResponseStores(capacity=2000)
    add("ann", 0)
    for number in range(100):
        add("bob", number)
    kept = [stores.of(each[:3]).output(each) for each in ("ann-0", "bob-0", "bob-99")]
    assert kept == [[1], [], [1]]
