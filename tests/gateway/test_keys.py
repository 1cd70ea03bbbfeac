"""Named API keys: their format, their rotation, and what each name can see."""

import asyncio
import itertools
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.commands import eventually, run, scripted

from launcher.config import load_settings
from launcher.errors import StokerError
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
        following = asyncio.create_task(ring.follow_file())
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
