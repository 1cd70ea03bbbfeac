"""Models that the user already has: GGUF files of any name, Ollama's store, and the Hub cache."""

import os
import shutil

import pytest
from support.commands import in_process, run, succeed
from support.engines import WITH_ENGINES
from support.models import SEVEN_B, fingerprint, write_gguf, write_model
from support.ollama import create_with_ollama, write_stored_model

LAPTOP = ("--profile", "cpu-16gb")
LIBRARY = "registry.ollama.ai/library"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "模型 store"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "模型 store"


def option(plan, name):
    return plan["command"][plan["command"].index(name) + 1]


@pytest.mark.parametrize(("file", "name"), [("llama-3.1", "llama-3.1"), ("Weights.BIN", "Weights")])
def test_a_gguf_file_is_known_by_its_content(tmp_path, file, name):
    path = write_gguf(tmp_path / file, 0.1)
    (tmp_path / "notes").write_text("not a model")
    for reference in (path, tmp_path):
        plan = in_process("plan", reference, *LAPTOP)
        assert (option(plan, "--model"), option(plan, "--alias")) == (str(path), name)
    assert "is a file" in in_process("plan", tmp_path / "notes")["error"]["message"]


def test_a_pipe_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert run("plan", tmp_path / "pipe", "--json", timeout=30).error["cause"] == "model-not-found"


@pytest.mark.parametrize(
    ("place", "written", "name"),
    [
        (f"{LIBRARY}/llama3/latest", "ollama://llama3", "llama3:latest"),
        (f"{LIBRARY}/llama3/8b-Q4", "OLLAMA://library/LLaMA3:8b-q4", "llama3:8b-Q4"),
        ("registry.ollama.ai/me/tuned/v2", "ollama://me/tuned:v2", "me/tuned:v2"),
        ("hf.co/org/Repo-GGUF/Q4_K_M", "ollama://hf.co/org/Repo-GGUF:Q4_K_M", "hf.co/org/Repo-GGUF:Q4_K_M"),
    ],
)
def test_ollamas_names_are_read_as_ollama_reads_them(store, place, written, name):
    blob = write_stored_model(store, place)
    plan = in_process("plan", written, *LAPTOP)
    assert (option(plan, "--model"), option(plan, "--alias")) == (str(blob), name)


def test_an_unknown_name_says_what_the_store_has(store):
    assert "ollama pull llama3:latest" in in_process("plan", "ollama://llama3")["error"]["fix"]
    write_stored_model(store, f"{LIBRARY}/llama3/8b")
    write_stored_model(store, f"{LIBRARY}/phi/latest")
    error = in_process("plan", "ollama://llama3")["error"]
    assert error["message"].endswith("It has: llama3:8b, phi:latest.")
    assert error["fix"].startswith("Did you mean llama3:8b?")


@pytest.mark.parametrize(
    ("stored", "words"),
    [({"layers": {"adapter": ""}}, "ADAPTER"), ({"vision.block_count": 27}, "only Ollama's engine")],
)
def test_what_would_be_served_wrongly_is_refused(store, stored, words):
    write_stored_model(store, f"{LIBRARY}/odd/latest", **stored)
    assert words in in_process("plan", "ollama://odd", *LAPTOP)["error"]["message"]


@pytest.mark.parametrize(
    "manifest", ["", "[]", '{"layers": [3]}', '{"layers": [{"digest": "../../a", "mediaType": "model"}]}']
)
def test_a_damaged_manifest_is_named(store, manifest):
    write_stored_model(store, f"{LIBRARY}/odd/latest")
    (store / "manifests" / LIBRARY / "odd/latest").write_text(manifest)
    assert "is not a valid manifest" in in_process("plan", "ollama://odd")["error"]["message"]


def test_a_missing_blob_is_named(store):
    (blob := write_stored_model(store, f"{LIBRARY}/odd/latest")).unlink()
    error = in_process("plan", "ollama://odd")["error"]
    assert blob.name in error["message"]
    assert "ollama rm odd:latest" in error["fix"]


def test_the_list_says_whether_each_model_fits(store, tmp_path):
    def cache(repo, commit, is_main=True, **config):
        storage = tmp_path / "hub" / f"models--{repo.replace('/', '--')}"
        (storage / "refs").mkdir(parents=True)
        if is_main:
            (storage / "refs/main").write_text(commit)
        return write_model(storage / "snapshots" / commit, **config)

    assert "No models" in run("list").out
    cache("org/small", "a" * 40)
    cache("org/pinned", "b" * 40, is_main=False)
    cache("org/large", "c" * 40, **{**SEVEN_B, "num_hidden_layers": 400})
    (cache("org/partial", "d" * 40) / "model.safetensors").unlink()
    write_stored_model(store, f"{LIBRARY}/phi/latest", 2)
    listed = {entry.pop("reference"): entry for entry in in_process("list", *LAPTOP)["models"]}
    fitting = [name for name, entry in listed.items() if entry["fits"]]
    assert fitting == ["org/pinned", "org/small", "ollama://phi:latest"]
    assert listed["org/pinned"]["revision"] == "b" * 40
    assert listed["org/large"]["bytes"] > 100 * 2**30
    assert "memory" in listed["org/large"]["plan"]["error"]["cause"]
    assert listed["ollama://phi:latest"]["plan"] == in_process("plan", "ollama://phi:latest", *LAPTOP)
    lines = run("list", *LAPTOP).out.splitlines()
    assert "only some of its files" in lines[2]
    assert "yes: llamacpp on cpu" in lines[5]


def test_pull_prepares(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "tiny")
    assert succeed("pull", folder, *LAPTOP) == succeed("prepare", folder, *LAPTOP)


def test_a_model_that_the_real_ollama_imported_is_served(llama_server, smollm_gguf, serve, tmp_path):
    store = create_with_ollama(tmp_path, "smol:135m", f"FROM {smollm_gguf}\nSYSTEM Be brief.\n")
    before = [fingerprint(folder) for folder in (store / "blobs", *store.glob("manifests/*/*/*"))]
    server = serve("ollama://smol:135m", env={**WITH_ENGINES, "OLLAMA_MODELS": str(store)})
    assert "Paris" in server.answer()
    assert server.ready["name"] == "smol:135m"
    assert option(server.ready["plan"], "--model").startswith(str(store))
    server.stop()
    assert before == [fingerprint(folder) for folder in (store / "blobs", *store.glob("manifests/*/*/*"))]
