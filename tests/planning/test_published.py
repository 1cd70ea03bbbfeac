"""Published quantisations, on a Hub on loopback."""

import json
import shlex
from dataclasses import replace

import pytest
from support.commands import run, succeed
from support.models import EIGHT_B, SEVENTY_B, write_model

from launcher.hardware.detect import detect
from launcher.hardware.profiles import to_toml
from launcher.units import size

pytestmark = pytest.mark.slow

AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4}, "torch_dtype": "float16"}


@pytest.fixture
def publish(hub, home, tmp_path):
    def add(repo, config, base=None, tags=()):
        hub.repos[repo] = write_model(tmp_path / repo, **config)
        hub.tags[repo] = [f"base_model:quantized:{base}", *tags]

    add("org/large", SEVENTY_B)
    add("org/medium", EIGHT_B)
    return add


def plan(hub, model, profile, *flags):
    return run("plan", model, "--profile", profile, *flags, "--json", env=hub.env).json


def test_the_owners_copy_is_taken_as_a_listed_change(hub, publish):
    publish("fan/large-awq", SEVENTY_B | AWQ, "org/large")
    publish("org/large-awq", SEVENTY_B | AWQ, "org/large")
    made = plan(hub, "org/large", "a100-80gb")
    change = made["changes"][0]
    assert (change["what"], change["from"], change["to"]) == ("model", "org/large", "org/large-awq")
    assert (made["quantization"], made["download_bytes"] < 40 * 2**30) == ("awq", True)
    assert made["command"][made["command"].index("--served-model-name") + 1] == "org/large"


@pytest.mark.parametrize(
    "flags",
    [
        ("--revision", "main"),
        ("--quantize", "4bit"),
        ("--dtype", "bfloat16", "--backend", "vllm"),
        ("--strict",),
    ],
)
def test_it_is_only_offered_if_the_user_was_exact(hub, publish, flags):
    publish("org/large-awq", SEVENTY_B | AWQ, "org/large")
    made = plan(hub, "org/large", "a100-80gb", *flags)
    assert made["model"]["name"] == "org/large"
    assert "serve plan org/large-awq " in str(made["advice"] if made["ok"] else made["error"]["commands"])


def test_anyone_elses_is_only_offered_and_the_command_plans(hub, publish, tmp_path):
    publish("fan/large-awq", SEVENTY_B | AWQ, "org/large")
    publish("fan/large-mlx", SEVENTY_B | AWQ, "org/large", ["mlx"])
    publish("org/large-impostor", EIGHT_B | AWQ, "org/large")
    made = plan(hub, "org/large", "a100-80gb", "--trust-remote-code")
    assert made["model"]["name"] == "org/large"
    assert made["advice"][-1].endswith(": serve plan fan/large-awq --profile a100-80gb")
    commands = plan(hub, "org/large", "l40s", "--backend", "vllm")["error"]["commands"]
    (offer,) = [command for command in commands if "org/large " not in command]
    assert succeed(*shlex.split(offer)[1:], env=hub.env)["model"]["name"] == "fan/large-awq"


def test_a_trusted_publishers_copy_is_taken_as_the_tip_says(hub, publish):
    for number in range(4):  # They are more popular, and would fill a search that names no publisher.
        publish(f"crowd{number}/large-awq", EIGHT_B | AWQ, "org/large")
    publish("Fan/large-awq", SEVENTY_B | AWQ, "org/large")
    made = plan(hub, "org/large", "a100-80gb", "--trusted-publishers", "other,fan")
    (change, *_) = made["changes"]
    assert (change["to"], "a trusted publisher's" in change["why"]) == ("Fan/large-awq", True)
    assert (
        plan(hub, "org/large", "a100-80gb", "--trusted-publishers", "fan", "--strict")["model"]["name"]
        == "org/large"
    )

    hub.tags = {"Fan/large-awq": hub.tags["Fan/large-awq"]}
    original = plan(hub, "org/large", "a100-80gb", "--trusted-publishers", "other")
    saved = size(original["download_bytes"] - made["download_bytes"])
    assert original["model"]["name"] == "org/large"
    assert (
        f"saves {saved} of download. --trusted-publishers other,Fan would take it" in original["advice"][-1]
    )


def test_trust_in_a_publisher_does_not_run_their_code(hub, publish):
    publish("fan/large-awq", SEVENTY_B | AWQ, "org/large")
    folder = hub.repos["fan/large-awq"]
    code = {"tokenizer_class": "Theirs", "auto_map": {"AutoTokenizer": ["theirs.Theirs", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(code))
    (folder / "tokenizer.json").rename(folder / "tokenizer.model")
    (folder / "theirs.py").touch()
    assert plan(hub, "fan/large-awq", "a100-80gb", "--trust-remote-code").get("error") is None
    made = plan(hub, "org/large", "a100-80gb", "--trusted-publishers", "fan", "--trust-remote-code")
    assert made["model"]["name"] == "org/large"


def test_a_model_is_no_publisher(hub):
    error = plan(hub, "org/large", "a100-80gb", "--trusted-publishers", "fan/large-awq")["error"]
    assert (error["cause"], "before the slash" in f"{error['message']} {error['fix']}") == ("usage", True)


@pytest.mark.parametrize("fault", ["absent", "hangs"])
def test_a_hub_that_cannot_search_changes_nothing(hub, publish, fault):
    expected = plan(hub, "org/large", "a100-80gb")
    publish("org/large-awq", SEVENTY_B | AWQ, "org/large")
    hub.search_fault = fault
    assert plan(hub, "org/large", "a100-80gb") == expected


def test_a_model_that_fits_causes_no_search(hub, publish):
    assert (plan(hub, "org/medium", "a100-80gb")["ok"], hub.searches) == (True, 0)
    assert (plan(hub, "org/large", "a100-80gb")["ok"], hub.searches) == (True, 2)


def test_the_copy_is_served_and_later_found_without_the_hub(serve, hub, llama_server, smollm, tmp_path):
    env = {**hub.env, "STOKER_SHARED_HOME": str(llama_server.parents[3])}
    repo = hub.repos["fan/smol-GGUF"] = tmp_path / "repo"
    repo.mkdir()
    prepared = succeed("prepare", smollm, "--quantize", "4bit", env=env)["path"]
    (repo / "smol-Q4_K_M.gguf").symlink_to(f"{prepared}/model.gguf")
    hub.repos["org/smol"], hub.tags["fan/smol-GGUF"] = smollm, ["base_model:quantized:org/smol"]
    here = replace(detect(tmp_path, tmp_path), accelerators=(), memory_free=330 * 2**20)
    (tmp_path / "small.toml").write_text(to_toml(here))
    flags = ("org/smol", "--profile", tmp_path / "small.toml", "--trusted-publishers", "fan")
    server = serve(*flags, env=env)
    assert ("Paris" in server.answer(), server.chat().json["model"]) == (True, "org/smol")
    assert (server.plan["changes"][0]["to"], hub.downloaded) == ("fan/smol-GGUF", ["smol-Q4_K_M.gguf"])
    server.close()
    assert serve(*flags, "--offline", env=env).chat().json["model"] == "org/smol"
    assert run("plan", *flags[:3], "--offline", "--json", env=env).error["cause"] == "hub-unreachable"


def test_an_original_that_is_cached_is_kept(hub, llama_server, smollm, home, tmp_path):
    env = {**hub.env, "STOKER_SHARED_HOME": str(llama_server.parents[3])}
    hub.repos["org/smol"] = smollm
    succeed("prepare", "org/smol", "--backend", "transformers", env=env)
    made = succeed("plan", "org/smol", "--backend", "llamacpp", "--quantize", "4bit", env=env)
    assert (made["model"]["name"], hub.searches) == ("org/smol", 0)
