"""A store that is one module and one line of the table keeps every promise that the Hub's does."""

import shutil
from pathlib import Path

import pytest
from support.commands import ROOT, in_process
from support.models import overwrite, with_random_weights, write_model
from support.shelf_store import ShelfStore

from launcher.stores.table import STORES

MODEL = "shelf://org/tiny"
WEIGHTS = "model.safetensors"
ONE_ENGINE = ("--backend", "transformers")


@pytest.fixture
def shelf(home, tmp_path, monkeypatch):
    folder = tmp_path / "shelf"
    with_random_weights(write_model(folder / "org/tiny/v1"), 4)
    monkeypatch.setenv("SHELF", str(folder))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))  # The download is a child process.
    STORES.insert(0, ShelfStore())
    yield folder
    del STORES[0]


def bytes_sent(shelf):
    return sum(map(int, (shelf / "sent").read_text().split()))


def prepare(*flags):
    answer = in_process("prepare", MODEL, *ONE_ENGINE, *flags)
    assert answer["ok"], answer
    return Path(answer["path"])


def assert_same_files(folder, original):
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == {
        file.name: file.read_bytes() for file in original.iterdir()
    }


def test_it_is_planned_from_headers_at_a_pinned_revision(shelf):
    shutil.copytree(shelf / "org/tiny/v1", shelf / "org/tiny/v2")
    assert in_process("plan", MODEL, *ONE_ENGINE)["model"]["revision"] == "v2"
    assert in_process("plan", MODEL, *ONE_ENGINE, "--revision", "v1")["model"]["revision"] == "v1"
    assert bytes_sent(shelf) < 2**18


def test_a_download_resumes_and_then_needs_no_network(shelf, home, monkeypatch):
    monkeypatch.setenv("SHELF_CUT_AFTER", str(3 * 2**19))
    folder = prepare()
    assert folder.is_relative_to(home / "stores/shelf")
    assert_same_files(folder, shelf / "org/tiny/v1")
    assert bytes_sent(shelf) < 4 * 2**20 + 2**18

    shutil.rmtree(shelf)
    assert prepare() == folder
    (listed,) = in_process("list", *ONE_ENGINE)["models"]
    assert (listed["reference"], listed["store"], listed["fits"]) == (MODEL, "shelf", True)
    refusal = in_process("plan", "shelf://org/other")["error"]
    assert refusal["message"] == f"Cannot reach the shelf at {shelf}: it is gone."


def test_a_damaged_file_is_fetched_again(shelf):
    folder = prepare()
    overwrite(folder / WEIGHTS, 2**20, b"damage")
    assert_same_files(prepare(), shelf / "org/tiny/v1")


def test_an_unfinished_download_is_listed_and_removed(shelf, monkeypatch):
    monkeypatch.setenv("SHELF_CUT_AFTER", str(2**20))
    monkeypatch.setenv("SHELF_RETRY", "never")
    failure = in_process("prepare", MODEL, *ONE_ENGINE)["error"]
    assert (failure["cause"], failure["phase"]) == ("hub-unreachable", "download")
    (entry,) = in_process("cache", "partial", "--clean")["entries"]
    assert (entry["name"], entry["removed"], Path(entry["path"]).exists()) == ("org--tiny", True, False)


def test_a_pod_is_given_its_address_revision_and_token(shelf):
    answer = in_process("k8s", MODEL, *ONE_ENGINE, "--profile", "a100-80gb", "--image", "stoker:1")
    deployment = next(each for each in answer["manifests"] if each["kind"] == "Deployment")
    (container,) = deployment["spec"]["template"]["spec"]["initContainers"]
    assert container["args"][:4] == ["prepare", MODEL, "--revision", "v1"]
    assert "SHELF_TOKEN" in [variable["name"] for variable in container["env"]]
