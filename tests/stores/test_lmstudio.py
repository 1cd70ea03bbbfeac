"""LM Studio's folder, laid out as its manual describes it."""

import json

import pytest
from support.commands import in_process
from support.models import fingerprint, write_gguf

NAME = "lmstudio-community/Tiny-1B-GGUF"


def fill(models, name=NAME):
    (folder := models / name).mkdir(parents=True)
    write_gguf(folder / "Tiny-1B-F16.gguf", 0.001)
    write_gguf(folder / "Tiny-1B-BF16.gguf", 0.002)
    return folder


@pytest.mark.parametrize("place", ["default", "older", "pointer", "variable", "chosen"])
def test_its_folder_is_found_and_listed(nobody, tmp_path, monkeypatch, place):
    models = {"default": nobody / ".lmstudio/models", "older": nobody / ".cache/lm-studio/models"}.get(place)
    models = models or tmp_path / "large disk/models"
    if place == "pointer":
        (nobody / ".lmstudio-home-pointer").write_text(f"{models.parent}\n")
    elif place == "variable":
        monkeypatch.setenv("LMSTUDIO_HOME", str(models.parent))
    elif place == "chosen":
        (nobody / ".lmstudio").mkdir()
        (nobody / ".lmstudio/settings.json").write_text(json.dumps({"downloadsFolder": str(models)}))
    fill(models)
    (unfinished := models / "org/other-GGUF").mkdir(parents=True)
    (unfinished / "downloading_other-Q8_0.gguf.part").touch()
    (listed,) = in_process("list")["models"]
    assert (listed["reference"], listed["store"], listed["fits"]) == (f"lmstudio://{NAME}", "lmstudio", True)


@pytest.mark.parametrize("name", [f"{NAME}:F16", "tiny-1b@f16", f"{NAME.lower()}/Tiny-1B-F16.gguf"])
def test_a_file_is_read_in_place(nobody, name):
    folder = fill(nobody / ".lmstudio/models")
    plan = in_process("plan", f"lmstudio://{name}")
    assert (plan["model"]["name"], plan["download_bytes"]) == ("Tiny-1B-F16", 0)
    assert str(folder) in str(
        in_process("k8s", f"lmstudio://{name}", "--profile", "l4", "--image", "stoker:1")
    )
    assert f"lmstudio://{name}" in in_process("service", f"lmstudio://{name}")["text"]


@pytest.mark.parametrize("name", ["maker/tiny", "Maker/Tiny@f16", "tiny"])
def test_a_name_from_its_catalog_leads_to_the_gguf_download(nobody, name):
    folder = fill(nobody / ".lmstudio/models")
    (mlx := folder.with_name("Tiny-1B-MLX-4bit")).mkdir()
    (mlx / "model.safetensors").touch()
    repositories = (mlx.name, folder.name, "Tiny-1B-MLX-8bit")
    dependencies = [{"sources": [{"user": "lmstudio-community", "repo": each}]} for each in repositories]
    (entry := nobody / ".lmstudio/hub/models/maker/tiny").mkdir(parents=True)
    (entry / "manifest.json").write_text(json.dumps({"dependencies": dependencies}))
    assert str(folder) in str(in_process("plan", f"lmstudio://{name}")["command"])
    (entry / "manifest.json").write_text("[")
    assert in_process("plan", f"lmstudio://{name}")["error"]["cause"] == "model-not-found"


def test_a_wrong_or_ambiguous_name_gets_the_right_ones(nobody):
    assert "has no models in" in in_process("plan", "lmstudio://tiny")["error"]["message"]
    fill(nobody / ".lmstudio/models")
    (nobody / ".lmstudio/settings.json").write_text("{")
    assert in_process("plan", f"lmstudio://{NAME[:-1]}")["error"]["fix"] == f"Did you mean {NAME}?"
    assert in_process("plan", "lmstudio://../../..")["error"]["cause"] == "model-not-found"
    fill(nobody / ".lmstudio/models", "unsloth/Tiny-1B-GGUF")
    assert f"{NAME}, unsloth/Tiny-1B-GGUF" in in_process("plan", "lmstudio://tiny-1b")["error"]["fix"]
    assert in_process("plan", "lmstudio://unsloth/tiny-1b")["ok"]


def test_a_real_model_is_served_and_its_folder_is_not_changed(smollm_gguf, llama_server, nobody, serve):
    (folder := nobody / ".lmstudio/models/org/SmolLM2-GGUF").mkdir(parents=True)
    (folder / "SmolLM2-F16.gguf").symlink_to(smollm_gguf)
    before = fingerprint(folder)
    server = serve("lmstudio://smollm2", env={"STOKER_SHARED_HOME": str(llama_server.parents[3])})
    assert ("Paris" in server.answer(), fingerprint(folder)) == (True, before)
