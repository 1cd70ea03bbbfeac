"""The memory that plans leave free on a personal machine, the size of their cache, and --max-memory."""

import shlex
from dataclasses import replace

import pytest
from support.commands import in_process
from support.models import EIGHT_B, OPT_1_3B, SEVEN_B, SEVENTY_B, write_embedder, write_gguf, write_model

from launcher.config import Settings
from launcher.facts import gather
from launcher.hardware.profiles import load_profile
from launcher.planning.planner import make_plan
from launcher.planning.together import share_out
from launcher.units import GIB, MIB

SHAPES = {
    "1B": OPT_1_3B,
    "7B": SEVEN_B,
    "7B-again": SEVEN_B,
    "7B-awq": {**SEVEN_B, "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}},
    "3B": {**EIGHT_B, "num_hidden_layers": 10},
    "8B": EIGHT_B,
    "14B": {**EIGHT_B, "num_hidden_layers": 60},
    "32B": {**SEVENTY_B, "num_hidden_layers": 35},
    "70B": SEVENTY_B,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("margins")
    for name, shape in SHAPES.items():
        write_model(root / name, **shape)
    write_embedder(root / "embedder")
    return root


@pytest.fixture
def plan(models, monkeypatch):
    monkeypatch.chdir(models)
    return lambda line: in_process("plan", *shlex.split(line))


def left(made):
    return made["memory"]["available"] - made["memory"]["total"]


def desktop(folder, free_mebibytes):
    """A 12 GiB card, whose margin is 1 GiB."""
    card = f'kind = "vulkan"\nname = "Arc B580"\nmemory = "12 GiB"\nmemory_free = "{free_mebibytes} MiB"'
    (folder / "desktop.toml").write_text(f'cores = 8\nmemory = "64 GiB"\n[[accelerator]]\n{card}')
    return folder / "desktop.toml"


@pytest.mark.parametrize(
    ("line", "margin"),
    [
        ("32B --profile rtx-3090", 2 * GIB),  # a shortened context
        ("70B --profile rtx-3090", 2 * GIB),  # layers on the CPU
        ("70B --profile rtx-3090:3", 2 * GIB),
        ("14B --profile rtx-3090 --draft 3B --backend llamacpp", 2 * GIB),
        ("8B --profile rtx-3090 --prefer throughput", 2 * GIB),
        ("3B --profile rtx-4060-laptop", 2 * GIB - MIB),
        ("32B --profile apple-m4-48gb --prefer quality", 9 * GIB),
        ("8B --profile cpu-16gb", 4 * GIB),
    ],
)
def test_every_path_of_fitting_keeps_the_margin(plan, line, margin):
    made = plan(line)
    assert left(made) >= margin
    assert "stays free" not in str(made["warnings"])


def test_a_servers_card_gives_no_bits_or_context_for_a_margin(plan):
    made = plan("14B --profile l4 --backend llamacpp")
    assert (made["quantization"], left(made) < GIB // 4) == ("8bit", True)


def test_the_margin_shrinks_before_the_context_is_cramped_or_layers_are_offloaded(plan, tmp_path):
    plans = [plan(f"8B --profile {desktop(tmp_path, free)}") for free in range(7400, 5600, -150)]
    for made in plans:
        assert left(made) >= (GIB // 4 if made["context"] >= 8192 else GIB // 8)
        assert bool(made["warnings"]) == (left(made) < GIB)
        if made["context"] < 8192 or made["cpu_layers"]:
            assert made["memory"]["available"] < 6400 * MIB
    assert any(made["warnings"] and made["context"] >= 8192 and not made["cpu_layers"] for made in plans)


def test_the_margin_shrinks_to_an_eighth_for_a_context_of_4096_tokens(plan, tmp_path):
    smallest = "--context 4096 --cache-tokens 4096 --quantize 4bit --cache-bits 8"
    needed = plan(f"8B --profile {desktop(tmp_path, 12000)} {smallest}")
    free = needed["memory"]["total"] // MIB + 160
    made = plan(f"8B --profile {desktop(tmp_path, free)}")
    assert (made["context"] >= 4096, made["cpu_layers"]) == (True, 0)
    assert 128 * MIB <= left(made) < 256 * MIB


def test_the_margin_never_causes_a_refusal_or_changes_what_was_asked_for(plan, tmp_path):
    asked = "8B --strict --quantize 8bit --context 16384"
    needed = plan(f"{asked} --cache-tokens 16384 --profile {desktop(tmp_path, 12000)}")["memory"]["total"]
    for force in ("", "--force --backend llamacpp"):
        made = plan(f"{asked} {force} --profile {desktop(tmp_path, needed // MIB + 8)}")
        assert (made["context"], made["quantization"], made["cpu_layers"]) == (16384, "8bit", 0)
        assert "stays free" in made["warnings"][0]
    share = plan("8B --profile rtx-3090 --backend vllm --quantize none -- --gpu-memory-utilization 0.95")
    assert share["memory"]["total"] == pytest.approx(0.95 * 24 * GIB, rel=0.01)


def test_a_smaller_file_is_taken_before_the_margin_shrinks(plan, tmp_path):
    (folder := tmp_path / "files").mkdir()
    for kind, gibibytes in {"Q8_0": 8, "Q4_K_M": 4.6}.items():
        write_gguf(folder / f"model-{kind}.gguf", gibibytes, **{"attention.head_count_kv": 8})
    taken = [
        plan(f"{folder} --prefer quality --profile {desktop(tmp_path, free)}") for free in (11200, 10100)
    ]
    assert [(made["quantization"], left(made) >= GIB) for made in taken] == [("Q8_0", True), ("Q4_K_M", True)]


def test_several_models_keep_one_margin_between_them(plan):
    card = plan("7B 7B-again 1B embedder --profile rtx-3090 --prefer quality")["memory"][0]
    assert 2 * GIB <= card["available"] - card["total"] < 4 * GIB


@pytest.mark.parametrize("model", ["3B", "7B-awq", "8B"])
def test_one_person_gets_a_small_cache_and_many_clients_a_large_one(plan, model):
    own = plan(f"{model} --profile rtx-5090")
    assert (own["concurrency"], own["memory"]["kv_cache"] < 4.5 * GIB) == (8, True)
    for flag in ("--prefer throughput", "--concurrency 32"):
        assert plan(f"{model} --profile rtx-5090 {flag}")["cache_tokens"] > 2 * own["cache_tokens"]


def test_a_pod_on_a_desktops_card_is_for_many_clients(models):
    text = str(in_process("k8s", models / "3B", "--profile", "rtx-4090", "--image", "stoker:1"))
    assert "'--concurrency', '64'" in text


@pytest.mark.parametrize("backend", ["vllm", "lmdeploy", "tgi", "llamacpp", "transformers"])
def test_max_memory_limits_each_card(plan, backend):
    made = plan(f"8B --profile h100:4 --backend {backend} --max-memory 12GiB")
    assert (made["devices"] > 1, made["memory"]["total"] <= 12 * GIB) == (True, True)
    assert any("--max-memory 12GiB" in change["why"] for change in made["changes"])
    if backend == "tgi":
        share = float(made["command"][made["command"].index("--cuda-memory-fraction") + 1])
        assert share * load_profile("h100").accelerators[0].memory_total <= 12 * GIB


def test_the_margin_is_not_taken_from_the_limit_and_a_high_limit_changes_nothing(plan):
    assert 0 <= left(plan("8B --profile rtx-3090 --prefer quality --max-memory 10GiB")) < 100 * MIB
    assert plan("32B --profile rtx-3090 --max-memory 1TiB") == plan("32B --profile rtx-3090")


@pytest.mark.parametrize("profile", ["cpu-16gb", "apple-m4-48gb", "strix-halo"])
def test_max_memory_limits_main_memory_with_room_for_stoker_itself(plan, profile):
    memory = plan(f"7B --profile {profile} --max-memory 7GiB")["memory"]
    assert 5 * GIB < memory["total"] + memory["host"] < 7 * GIB - 100 * MIB


@pytest.mark.parametrize("profile", ["rtx-3090", "h100", "cpu-16gb", "apple-m4-48gb"])
def test_max_memory_is_for_all_the_models_together(plan, profile):
    made = plan(f"7B 1B embedder --profile {profile} --max-memory 12GiB")
    assert 6 * GIB < made["memory"][0]["total"] <= 12 * GIB
    if profile == "apple-m4-48gb":
        assert made["memory"][-1]["total"] <= 12 * GIB


def test_a_table_limits_its_own_model(plan, tmp_path):
    tables = '[[models]]\nmodel = "7B"\nmax_memory = "16GiB"\n[[models]]\nmodel = "7B-again"'
    (tmp_path / "settings.toml").write_text(tables)
    first, second = plan(f"--config {tmp_path}/settings.toml --profile h100")["models"]
    assert first["memory"]["total"] <= 16 * GIB < second["memory"]["total"] / 2


def test_restarts_stay_within_the_limit_when_more_memory_is_free(models, monkeypatch):
    settings = Settings(profile="h100", max_memory="40GiB")
    every = [gather.gather_facts(str(models / name), settings, to_run=False) for name in ("7B", "7B-again")]
    machine = every[0].machine
    (card,) = machine.accelerators
    emptier = replace(machine, accelerators=(replace(card, memory_free=card.memory_total),))
    monkeypatch.setattr(gather, "find_machine", lambda _: emptier)
    for started in (every[:1], share_out(every, settings)):
        total = sum(make_plan(gather.refresh_facts(facts)).memory.total for facts in started)
        assert 38 * GIB < total <= 40 * GIB


@pytest.mark.parametrize(
    "line",
    [
        "7B --profile cpu-16gb --max-memory 1GiB",
        "8B --profile rtx-3090 --strict --max-memory 8GB",
        "8B --profile h100 --backend vllm --max-memory 30GiB -- --gpu-memory-utilization 0.9",
        "7B 7B-again --profile apple-m4-48gb --max-memory 7GiB",
    ],
)
def test_a_limit_that_is_too_low_is_refused_with_one_that_works(plan, line):
    error = plan(line)["error"]
    assert "--max-memory" in error["message"] + error["fix"].partition("This would work")[0]
    assert "--max-memory" in error["commands"][0]
    assert all(plan(command.removeprefix("serve plan"))["ok"] for command in error["commands"])


@pytest.mark.parametrize("value", ["12", "0", "-1GiB", "lots", "50%", "nanGB"])
def test_a_value_that_is_no_size_is_refused(plan, value):
    error = plan(f"1B --max-memory={value}")["error"]
    assert (error["cause"], "12GiB" in error["fix"]) == ("usage", True)


def test_a_pod_and_a_service_keep_the_limit(models):
    limit = ("--profile", "l4", "--max-memory", "10GiB")
    pod = str(in_process("k8s", models / "1B", *limit, "--image", "stoker:1"))
    assert "'--max-memory', '10GiB'" in pod
    assert "--max-memory 10GiB" in in_process("service", models / "1B", *limit)["text"]
