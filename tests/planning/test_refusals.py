"""Which reason a refusal leads with, and the commands that it offers."""

import json
import shlex
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import in_process, run
from support.models import EIGHT_B, SEVEN_B, SEVENTY_B, write_gguf, write_model

from launcher.flags import options
from launcher.hardware.profiles import built_in, load_profile, to_toml

MODELS = {
    "tiny": {},
    "a 7B": SEVEN_B,
    "8B": EIGHT_B,
    "70B": SEVENTY_B,
    "awq": {**SEVEN_B, "quantization_config": {"quant_method": "awq", "bits": 4}},
    "with-code": {
        "model_type": "new",
        "architectures": ["NewForCausalLM"],
        "auto_map": {"AutoModel": "new.New"},
    },
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = {name: write_model(root / name, **config) for name, config in MODELS.items()}
    return {**folders, "gguf": write_gguf(root / "large.gguf", 80)}


def maybe(*choices):
    return st.sampled_from([None] * 2 * len(choices) + list(choices))


FLAGS = st.fixed_dictionaries(
    {
        "profile": st.sampled_from([*sorted(built_in()), "t4:4", "h100:2"]),
        "backend": maybe("vllm", "transformers", "llamacpp", "mii", "tgi", "mindie"),
        "dtype": maybe("bfloat16", "float32"),
        "context": maybe(4096, 10**6),
        "concurrency": maybe(1, 1024),
        "quantize": maybe("8bit", "4bit", "none"),
        "devices": maybe((0,), (0, 1, 2)),
        "nodes": maybe(2),
        **dict.fromkeys(("strict", "force", "no_install"), maybe(True)),
    }
)


@pytest.mark.slow
def test_every_command_that_is_offered_plans(models):
    offered = []

    @settings(max_examples=80)
    @given(st.sampled_from(sorted(models)), FLAGS, st.sampled_from([(), ("--", "--extra", "a b")]))
    def check(model, flags, engine_args):
        error = in_process("plan", models[model], *options(**flags), *engine_args).get("error")
        for command in error["commands"] if error else ():
            words = shlex.split(command)
            assert in_process(*words[1:])["ok"], command
            kept = ("force", "nodes")
            assert command.endswith(shlex.join(engine_args))
            assert all(shlex.join(options(**{name: flags[name]})) in command for name in kept)
            offered.append(command)

    check()
    assert len(offered) > 20


def test_the_real_fix_stays_beside_the_command(models, tmp_path):
    (tmp_path / "bare.toml").write_text(to_toml(replace(load_profile("a10"), compiler=False)))
    flags = ("--concurrency", "4", "--profile", str(tmp_path / "bare.toml"))
    error = in_process("plan", models["tiny"], "--backend", "vllm", *flags)["error"]
    assert error["commands"] == [shlex.join(["serve", "plan", str(models["tiny"]), *flags])]
    assert error["fix"] == f"Run `sudo apt install g++ python3-dev`. This would work: {error['commands'][0]}"


def test_a_command_does_not_drop_what_a_variable_or_file_would_set_again(models, tmp_path, monkeypatch):
    (tmp_path / "strict.toml").write_text("strict = true")
    arguments = (models["8B"], "--profile", "t4")
    from_file = in_process("plan", *arguments, "--config", tmp_path / "strict.toml")["error"]["commands"]
    monkeypatch.setenv("STOKER_STRICT", "1")
    from_variable = in_process("plan", *arguments)["error"]["commands"]
    for commands in (from_file, from_variable):
        assert [command.partition("--quantize ")[2][:4] for command in commands] == ["8bit", "4bit"]
    assert all("--config" in command for command in from_file)


def test_a_command_for_serving_keeps_the_serving_flags(home, models):
    error = in_process("run", models["tiny"], "--context", "99999", "--port", "0", "--drain-timeout", "5")[
        "error"
    ]
    assert error["commands"] == [f"serve {models['tiny']} --port 0 --drain-timeout 5.0"]


def test_a_command_hides_secrets_and_warns_of_another_engine(models):
    flags = ("--profile", "t4", "--backend", "vllm", "--quantize", "4bit")
    secrets = ("--api-key", "open sesame", "--hf-token=sesame", "--max-tokens", "5")
    error = in_process("plan", models["8B"], *flags, "--", *secrets)["error"]
    assert "sesame" not in json.dumps(error)
    assert error["commands"][-1].endswith(" -- --api-key SECRET --hf-token=SECRET --max-tokens 5")
    assert "llamacpp takes the arguments after" in error["fix"]


def test_the_engine_that_came_closest_leads(tmp_path):
    experts = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_experts": 128}
    experts["norm_topk_prob"] = True
    model = write_model(
        tmp_path, **{**SEVENTY_B, **experts, "num_hidden_layers": 34, "transformers_version": "5.0"}
    )
    refusal = in_process("plan", model, "--profile", "rtx-3090", "--quantize", "8bit", "--strict")
    needs = {
        r["backend"]: float(r["why"].split()[2]) for r in refusal["rejected"] if r["cause"] == "out-of-memory"
    }
    closest = min(needs, key=needs.get)
    assert needs[closest] < max(needs.values())
    assert refusal["error"]["message"].startswith(f"No engine can run this model here. {closest} needs")


@pytest.mark.parametrize("flags", [(), ("--strict",)])
def test_a_gguf_is_refused_with_the_reason_of_the_engine_that_reads_it(models, flags):
    error = in_process("plan", models["gguf"], "--profile", "rtx-3090", *flags)["error"]
    assert (error["cause"], "here. llamacpp " in error["message"]) == ("out-of-memory", True)


def test_engines_for_other_devices_share_a_line(models):
    printed = run("plan", models["tiny"], "--profile", "cpu-16gb", "-v").out
    lines = printed.partition("Rejected ")[2].splitlines()
    assert [line.strip() for line in lines[:2]] == [
        "llamacpp is not installed, and takes minutes to build.",
        "For other kinds of device: mindie, vllm, lmdeploy, tgi, mii.",
    ]


def test_a_refusal_to_install_names_the_install_that_quantises(tmp_path):
    model = write_model(tmp_path / "model", **SEVEN_B)
    flags = ("--profile", "t4", "--backend", "transformers", "--quantize", "4bit", "--no-install")
    assert "`serve install transformers --quantize 4bit`" in in_process("plan", model, *flags)["error"]["fix"]
