"""Hub models, through the real command and the real Hub client."""

import json
from pathlib import Path

import pytest
from support.commands import run, scripted, succeed
from support.hub import COMMIT
from support.models import SEVENTY_B, write_model, write_safetensors

slow = pytest.mark.slow


@pytest.mark.slow
def test_a_huge_sharded_model_is_planned_from_a_few_megabytes(hub, tmp_path):
    folder = hub.repos["org/huge"] = write_model(tmp_path / "huge", **SEVENTY_B)
    (folder / "model.safetensors").unlink()
    names = [f"model-{number:05}-of-00160.safetensors" for number in range(1, 161)]
    for name in names:
        write_safetensors(
            folder / name, {f"layers.{name}.experts.{n}.weight": ("BF16", [1024, 512]) for n in range(600)}
        )
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": dict(enumerate(names))}) + " " * 8_000_000
    )
    plan = succeed("plan", "org/huge", "--profile", "h100:8", env=hub.env)
    assert plan["model"]["weight_bytes"] == pytest.approx(160 * 600 * 1024 * 512 * 2, rel=0.001)
    assert hub.bytes_sent < 5_000_000
    assert not Path(hub.env["HF_HUB_CACHE"]).exists()


@slow
@pytest.mark.parametrize("has_ranges", [True, False])
def test_only_what_is_needed_is_downloaded_and_then_no_network_is(hub, serve, tmp_path, has_ranges):
    folder = hub.repos["org/tiny"] = write_model(tmp_path / "tiny")
    for extra in (
        "pytorch_model.bin",
        "tf_model.h5",
        "flax_model.msgpack",
        "model.onnx",
        "consolidated.safetensors",
        "photo.png",
    ):
        (folder / extra).write_text("not needed")
    hub.has_ranges, env = has_ranges, hub.env | scripted()
    assert succeed("prepare", "org/tiny", env=env)["path"].endswith(COMMIT)
    assert sorted(hub.downloaded) == [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    hub.go_away()
    assert serve(f"{hub.url}/org/tiny", env=env).ready["name"] == "org/tiny"
    assert (
        succeed("plan", "org/tiny", "--revision", COMMIT, env={**env, "HF_HUB_OFFLINE": "1"})[
            "download_bytes"
        ]
        == 0
    )


@slow
def test_a_slow_download_is_not_a_stalled_one(hub, home, tmp_path):
    hub.repos["org/slow"], hub.pause = write_model(tmp_path / "slow", vocab_size=10_000), 0.15
    assert succeed("prepare", "org/slow", "--stall-timeout", "2", env=hub.env | scripted())["ok"]


@slow
def test_a_gated_model_opens_with_its_token(hub, tmp_path):
    hub.repos["org/gated"], hub.tokens["org/gated"] = write_model(tmp_path / "gated"), "hf_key"
    error = run("plan", "org/gated", "--json", env=hub.env).error
    assert (error["cause"], "HF_TOKEN" in error["fix"]) == ("model-gated", True)
    assert "hf_key" not in json.dumps(succeed("plan", "org/gated", env={**hub.env, "HF_TOKEN": "hf_key"}))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["org/tyni"], "model-not-found"),
        pytest.param(["org/tiny", "--revision", "v9"], "model-not-found", marks=slow),
        pytest.param(["org/tiny", "--offline"], "hub-unreachable", marks=slow),
    ],
)
def test_what_is_not_there(hub, tiny, arguments, cause):
    hub.repos["org/tiny"] = tiny
    result = run("plan", *arguments, "--json", env=hub.env)
    assert (result.code, result.error["cause"]) == (3, cause)


def test_an_unreachable_hub(hub):
    hub.go_away()
    assert run("org/tiny", "--port", "0", "--json", env=hub.env).error["cause"] == "hub-unreachable"
