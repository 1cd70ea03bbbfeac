"""What release 8506609 stored still opens, and has its effect. record.py wrote its files, which never change."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.commands import run, scripted, succeed
from support.hub import COMMIT
from support.models import overwrite
from support.stored import (
    HUB_CACHE,
    PARTIAL,
    VULKAN_MACHINE,
    pretend_installed,
    publish_large,
    publish_tiny,
    received_parts,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="the keys hold a path under /proc"),
]

RELEASE = Path(__file__).with_name("8506609")
WEIGHTS = "model.safetensors"
# `serve install llamacpp` wants these too. Their records are as they were in the release before.
CONVERTER = {
    "transformers-4c809f4d0725": "transformers-environment.json",
    "llamacpp-source-f5e6915": "llamacpp-source-environment.json",
}


@pytest.fixture(autouse=True)
def _as_when_recorded(hub, home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {**hub.env, "HF_HUB_CACHE": HUB_CACHE}.items():
        monkeypatch.setenv(name, value)


def restore(folder):
    return shutil.copytree(RELEASE / folder, Path(folder).absolute(), dirs_exist_ok=True)


def cached_weights(name):
    return Path(f"hub-cache/models--org--{name}/snapshots/{COMMIT}/{WEIGHTS}")


def test_a_measurement_shortens_the_context_on_a_saved_profile(serve, hub, tmp_path):
    publish_tiny(hub, tmp_path)

    def context():
        return serve("org/tiny", "--profile", RELEASE / "profile.toml", env=scripted()).plan["context"]

    assert context() == 8192
    restore("home/measurements")
    assert context() == 4096


def test_a_replacement_is_found_without_a_search(hub, tmp_path):
    publish_large(hub, tmp_path)
    hub.search_fault = "absent"

    def planned():
        return succeed("plan", "org/large", "--profile", "a100-80gb")["model"]["name"]

    assert planned() == "org/large"
    restore("home/replacements")
    assert planned() == "org/large-awq"


def test_a_verified_file_is_not_hashed_again(hub, tmp_path):
    """Damage that keeps a file's size and time is found only by hashing it."""
    publish_tiny(hub, tmp_path)
    succeed("prepare", "org/tiny", env=scripted())
    shutil.rmtree("home/verified")
    (record,) = restore("home/verified").iterdir()
    blob = cached_weights("tiny").resolve()
    _, verified_time = json.loads(record.read_text())["blobs"][blob.name]
    overwrite(blob, 2**19, bytes(100))

    def is_fetched_again(file_time):
        os.utime(blob, ns=(file_time, file_time))
        hub.downloaded.clear()
        succeed("prepare", "org/tiny", env=scripted())
        return WEIGHTS in hub.downloaded

    assert not is_fetched_again(verified_time)
    assert is_fetched_again(verified_time + 10**9)


def test_a_partial_download_is_resumed(hub, tmp_path):
    weights = publish_tiny(hub, tmp_path, "org/partial", mebibytes=260) / WEIGHTS
    (progress,) = restore(PARTIAL).iterdir()
    missing = weights.stat().st_size
    with open(progress.with_suffix(""), "wb") as partial:
        for offset, data in received_parts(progress, weights):
            partial.seek(offset)
            missing -= partial.write(data)
    assert [entry["name"] for entry in succeed("cache", "partial")["entries"]] == ["org--partial"]
    succeed("prepare", "org/partial", env=scripted())
    assert hub.bytes_sent == pytest.approx(missing, abs=2 * 2**20)
    assert cached_weights("partial").read_bytes() == weights.read_bytes()


def test_a_prepared_copy_keeps_its_name_and_its_checksums_are_read(hub, tmp_path):
    publish_tiny(hub, tmp_path)
    (released,) = RELEASE.glob("home/prepared/*")

    def prepare():
        path = succeed("prepare", "org/tiny", "--profile", RELEASE / "profile.toml", env=scripted())["path"]
        return Path(path), os.stat(path).st_ino

    copy, inode = prepare()
    assert copy.name == released.name
    restore("home/prepared")
    os.utime(copy / "stoker-manifest.json", (0, 0))  # Files that are newer than it are checked.
    assert prepare() == (copy, inode)

    overwrite(copy / "tokenizer_config.json", 30, b"x")
    os.utime(copy / "stoker-manifest.json", (0, 0))
    prepare()
    assert (copy / "tokenizer_config.json").read_text() == (released / "tokenizer_config.json").read_text()


def test_ended_servers_say_how_they_ended():
    records = [json.loads(path.read_text()) for path in restore("home/servers/ended").iterdir()]
    assert {record["ended"]["how"] for record in records} == {"stopped", "failed", "killed"}
    for record in records:
        found = succeed("logs", record["name"])
        for field in ("ended", "log", "engine_log"):
            assert found[field] == record[field]


def test_a_server_of_two_models_is_listed(serve, home, tiny):
    serve(tiny, env=scripted())
    (path,) = home.glob("servers/*.json")
    running = json.loads(path.read_text())
    released = json.loads(next(RELEASE.glob("home/servers/*.json")).read_text())
    path.write_text(json.dumps(released | {key: running[key] for key in ("pid", "birth", "host")}))
    (listed,) = succeed("ps")["servers"]
    assert listed["url"] == released["url"]
    for found, stored in zip(listed["models"], released["models"], strict=True):
        for field in ("name", "state", "backend", "engine_pid"):
            assert found[field] == stored[field]


def test_an_installed_engine_is_used_and_its_list_of_files_is_read(home, tmp_path):
    (folder,) = restore("home/engines").iterdir()
    (folder / "bin").mkdir()
    for name, size in json.loads((folder / "stoker-files.json").read_text())["files"].items():
        with open(folder / name, "wb") as file:
            file.truncate(size)
    (tmp_path / "vulkan.toml").write_text(VULKAN_MACHINE)

    for name, record in CONVERTER.items():
        pretend_installed(home / "engines" / name, RELEASE.with_name("075da35") / record)

    def install():
        return run(
            "install", "llamacpp", "--profile", "vulkan.toml", "--json", env={"STOKER_NO_INSTALL": "1"}
        )

    found = install().json
    assert (found["installed"], found["path"]) == (False, str(folder / "bin/llama-server"))
    (folder / "bin/llama-quantize").unlink()
    assert "bin/llama-quantize is gone" in install().err
