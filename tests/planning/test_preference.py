"""--prefer: when a plan gives up bits or changes its engine for speed, and what it says about that."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from launcher.backends.llamacpp.install.binary import LlamaServer
from support.commands import in_process, run, succeed
from support.gguf_files import write_drafter, write_model_file
from support.models import EIGHT_B, SEVEN_B, SEVENTY_B, write_embedder, write_model

import launcher
from launcher.backend import Environment
from launcher.config import Settings
from launcher.errors import StokerError
from launcher.facts.gather import gather_facts
from launcher.hardware.profiles import built_in, load_profile
from launcher.planning.candidate import plan_with
from launcher.planning.fit.precision import Compromise
from launcher.planning.planner import make_plan
from launcher.planning.preference import lead_worth_fewer_bits
from launcher.planning.ranking import require_known_backend
from launcher.server.remedies import Remedies
from launcher.units import GIB


def dense(layers, hidden, intermediate, heads):
    keys = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    return EIGHT_B | dict(zip(keys, (layers, hidden, intermediate, heads), strict=True))


SHAPES = {
    "0.5B": dense(16, 1024, 4096, 8),
    "1.7B": dense(24, 2048, 8192, 16),
    "3B": dense(28, 3072, 8192, 24),
    "7B": SEVEN_B,
    "8B": EIGHT_B,
    "14B": dense(40, 5120, 17408, 40),
    "24B": dense(40, 5120, 32768, 40),
    "32B": dense(64, 5120, 27648, 40),
    "70B": SEVENTY_B,
}
GGUF_FILES = {"BF16": "BF16", "Q8_0": "Q8_0", "Q6_K": "Q6_K", "Q5_K_M": "Q5_K", "Q4_1": "Q4_1"}
GGUF_FILES |= {"Q4_K_M": "Q4_K", "IQ4_XS": "IQ4_XS", "Q3_K_M": "Q3_K"}
LLAMA_CPP = LlamaServer(
    Path("llama-server"), accelerator="cuda", folder=Path(), flags=frozenset({"--kv-unified"})
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for tag, kind in GGUF_FILES.items():
        write_model_file(folder / f"gguf/model-{tag}.gguf", weights=kind, layers=32, hidden=4096)
    others = {"gguf": folder / "gguf", "embedder": write_embedder(folder / "embedder", **SHAPES["3B"])}
    return others | {name: write_model(folder / name, **shape) for name, shape in SHAPES.items()}


@pytest.fixture
def facts(models):
    def gather(name, profile, machine=(), environments=(), **flags):
        found = gather_facts(str(models[name]), Settings(profile=profile, **flags), to_run=False)
        return replace(found, machine=replace(found.machine, **dict(machine)), environments=environments)

    return gather


@pytest.fixture
def plan(facts):
    return lambda *arguments, **flags: make_plan(facts(*arguments, **flags))


def outcome(plan):
    return plan.backend_name, plan.quantization


def middle(document):
    return (document["speed"]["low"] + document["speed"]["high"]) / 2


@pytest.mark.parametrize("name", ["7B", "8B", "14B", "24B", "32B"])
def test_the_default_keeps_up_with_four_bits_on_every_personal_profile(models, name):
    defaults = succeed("plan", models[name], "--profile", "all")["profiles"]
    at_four_bits = succeed("plan", models[name], "--profile", "all", "--quantize", "4bit")["profiles"]
    compared = 0
    for default, four in zip(defaults, at_four_bits, strict=True):
        assert default["ok"] or not four["ok"], default["profile"]
        if four["ok"] and default["prefer"] == "balanced":
            compared += 1
            assert middle(default) >= middle(four) / 2, default["profile"]
            assert middle(default) >= 18 or default["command"] == four["command"], default["profile"]
        if default["profile"] == "h100":
            assert (default["prefer"], default["quantization"]) == ("quality", None)
    assert compared >= 8


def test_only_data_centre_cards_default_to_quality():
    for_servers = {
        name
        for name in built_in()
        if any(card.is_for_data_centres for card in load_profile(name).accelerators)
    }
    ascend = {name for name in built_in() if name.startswith("ascend")}
    assert for_servers - ascend == set("a10 a100-80gb b200 h100 h200 l4 l40s mi300x t4 v100".split())
    card = load_profile("l4").accelerators[0]
    names = ("NVIDIA RTX A6000", "NVIDIA T1000", "NVIDIA RTX PRO 6000 Blackwell Server Edition", "NVIDIA X9")
    assert [replace(card, name=name).is_for_data_centres for name in names] == [False, False, True, True]


@pytest.mark.parametrize(
    ("name", "profile", "prefer", "expected"),
    [
        ("8B", "rtx-3090", None, ("llamacpp", "8bit")),
        ("8B", "rtx-3090", "speed", ("llamacpp", "4bit")),
        ("8B", "rtx-3090", "quality", ("vllm", None)),
        ("8B", "rtx-3090", "throughput", ("vllm", None)),  # It does not compute in FP8.
        ("8B", "rtx-4090", "throughput", ("vllm", "8bit")),
        ("8B", "h100", "throughput", ("vllm", "8bit")),
        ("8B", "apple-m4-48gb", None, ("llamacpp", "8bit")),
        ("14B", "strix-halo", None, ("llamacpp", "5bit")),  # the first to reach 20 tokens a second
        ("32B", "apple-m4-48gb", None, ("llamacpp", "4bit")),
        ("32B", "apple-m4-48gb", "quality", ("llamacpp", "6bit")),
        ("0.5B", "cpu-16gb", None, ("transformers", None)),  # small
        ("0.5B", "cpu-16gb", "speed", ("llamacpp", "4bit")),
        ("1.7B", "rtx-4090", None, ("vllm", None)),  # fast already
        ("1.7B", "cpu-16gb", None, ("llamacpp", "8bit")),  # worth a build
        ("1.7B", "cpu-16gb", "throughput", ("llamacpp", None)),
        ("1.7B", "cpu-16gb", "quality", ("transformers", None)),
        ("embedder", "rtx-4090", "speed", ("vllm", None)),
    ],
)
def test_what_each_preference_chooses(plan, name, profile, prefer, expected):
    assert outcome(plan(name, profile, prefer=prefer)) == expected


@pytest.mark.parametrize("prefer", ["balanced", "speed", "throughput"])
@pytest.mark.parametrize(
    "flags", [{"strict": True}, {"quantize": "none"}, {"dtype": "float16"}, {"quantize": "6bit"}]
)
def test_a_precision_that_the_user_set_is_kept(plan, prefer, flags):
    made = plan("8B", "rtx-5090", prefer=prefer, **flags)
    assert made.quantization == ("6bit" if flags.get("quantize") == "6bit" else None)


def test_a_loss_for_speed_names_its_reason_and_the_flag_that_undoes_it(plan):
    def why(made):
        return next(change.why for change in made.changes if change.what == "quantization")

    assert why(plan("8B", "rtx-3090")) == "for speed; --prefer quality keeps bfloat16"
    assert why(plan("32B", "apple-m4-48gb")).endswith("slowly; --prefer quality keeps 6bit")
    assert why(plan("32B", "rtx-3090")).endswith("is free; --strict forbids this")


def test_a_choice_for_speed_is_not_explained_by_the_memory(plan):
    assert plan("8B", "rtx-3090", max_memory="18GiB").reason == "faster for one client"


def test_many_clients_get_the_engine_that_is_fastest_under_load(plan):
    assert outcome(plan("8B", "rtx-3090", concurrency=2)) == ("llamacpp", "8bit")
    assert outcome(plan("8B", "rtx-3090", concurrency=32)) == ("vllm", "8bit")
    installed = (Environment(Path("python"), {"torch": "2.10.0", "transformers": "4.57.6"}, "cuda", (12, 8)),)
    assert plan("8B", "l40s", environments=installed).backend_name == "transformers"
    assert plan("8B", "l40s", environments=installed, concurrency=64).backend_name == "vllm"


def write_vision_model(folder, model_type, architecture):
    text = EIGHT_B | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    kind = {"model_type": model_type, "architectures": [architecture]}
    return write_model(folder, **EIGHT_B | kind, text_config=text, vision_config={"hidden_size": 64})


@pytest.mark.parametrize("prefer", ["balanced", "speed"])
def test_images_are_not_given_up_for_speed(tmp_path, prefer):
    model = write_vision_model(tmp_path, "llava_next", "LlavaNextForConditionalGeneration")
    command = ("plan", model, "--profile", "rtx-3090", "--prefer", prefer)
    assert "text only" in str(in_process(*command, "--backend", "llamacpp")["changes"])
    made = in_process(*command)
    assert (made["backend"], "text only" in str(made["changes"])) == ("vllm", False)


def test_a_published_copy_without_a_projector_does_not_stand_in(hub, models, tmp_path):
    hub.repos["org/model"] = write_vision_model(tmp_path, "llava", "LlavaForConditionalGeneration")
    hub.repos["org/model-GGUF"] = models["gguf"]
    hub.tags["org/model-GGUF"] = ["base_model:quantized:org/model"]
    made = succeed("plan", "org/model", "--profile", "rtx-3090", env=hub.env)
    assert (made["model"]["name"], made["quantization"]) == ("org/model", "8bit")


def test_arguments_for_the_engine_keep_it(plan):
    assert outcome(plan("8B", "rtx-3090", engine_args=("--seed", "1"))) == ("vllm", "8bit")


@pytest.mark.parametrize("name", ["1.7B", "3B", "8B", "14B"])
@pytest.mark.parametrize("profile", ["rtx-3090", "rtx-5090", "dgx-spark"])
def test_installing_the_engine_does_not_change_the_plan(plan, name, profile):
    fresh = plan(name, profile)
    if fresh.backend_name == "llamacpp":
        installed = LLAMA_CPP
    else:
        installed = Environment(Path("python"), {"vllm": "0.35.0", "torch": "2.14.0"}, "cuda", (13, 0))
    assert plan(name, profile, environments=(installed,)).bits == fresh.bits


def test_a_chip_without_an_estimate_is_taken_as_a_usual_one(plan):
    chip = replace(load_profile("apple-m4-48gb").accelerators[0], name="Apple M99")
    made = plan("14B", "apple-m4-48gb", {"accelerators": (chip,)})
    assert (made.speed, made.quantization) == (None, "4bit")


def test_little_disk_space_keeps_more_bits_and_says_so(plan):
    made = plan("14B", "apple-m4-48gb", {"disk_free": 22 * GIB})
    assert made.quantization == "8bit"
    assert any(tip.startswith("Fewer bits would be faster, but llamacpp needs disk") for tip in made.advice)


@pytest.mark.parametrize("flag", ["no_install", "offline"])
def test_what_is_installed_serves_if_nothing_may_be_added(plan, flag):
    installed = Environment(Path("python"), {"torch": "2.13.0", "transformers": "5.27.1"})
    made = plan("1.7B", "cpu-16gb", environments=(installed,), **{flag: True})
    assert (*outcome(made), made.to_install) == ("transformers", None, ())


@pytest.mark.parametrize("flags", [{}, {"backend": "llamacpp"}])
def test_a_failed_conversion_falls_back_to_the_plan_that_keeps_its_bits(facts, flags):
    asked = facts("8B", "rtx-3090", **flags)
    failure = StokerError("conversion-failed", "Failed.", phase="prepare")
    retry = Remedies().after(failure, make_plan(asked), asked)
    assert outcome(make_plan(retry.facts)) == (flags.get("backend", "vllm"), None)


@pytest.mark.parametrize(
    ("profile", "flags", "tag"),
    [
        ("rtx-3090", {}, "Q8_0"),
        ("rtx-3090", {"prefer": "speed"}, "Q4_K_M"),
        ("rtx-3090", {"prefer": "quality"}, "BF16"),
        ("rtx-3090", {"quantize": "none"}, "BF16"),
        ("rtx-3090", {"strict": True}, "BF16"),
        ("apple-m2-16gb", {}, "Q4_K_M"),
        ("h100", {}, "BF16"),
    ],
)
def test_the_preference_picks_among_gguf_files(plan, profile, flags, tag):
    made = plan("gguf", profile, **flags)
    assert made.model.weights.files == (f"model-{tag}.gguf",)
    assert [change.after for change in made.changes if change.what == "file"] == (
        [] if tag == "BF16" else [f"model-{tag}.gguf"]
    )


@pytest.mark.slow
def test_a_published_copy_stands_in_only_if_it_serves_the_preference(hub, home, models, tmp_path):
    def served(*flags):
        made = succeed("plan", "org/model", "--profile", "rtx-3090", *flags, env=hub.env)
        return made["model"]["name"], made["quantization"]

    def publish(name, folder):
        hub.repos[name] = folder
        hub.tags[name] = ["base_model:quantized:org/model"]

    hub.repos["org/model"] = models["8B"]
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4}, "torch_dtype": "float16"}
    publish("org/model-awq", write_model(tmp_path / "awq", **EIGHT_B | awq))
    assert served() == ("org/model", "8bit")  # Four bits are fewer than it needs.
    assert served("--prefer", "speed") == ("org/model-awq", "awq")
    publish("org/model-GGUF", models["gguf"])
    assert served() == ("org/model-GGUF", "Q8_0")
    assert served("--prefer", "quality") == ("org/model", None)


@pytest.mark.parametrize(
    ("name", "profile", "prefer", "expected"),
    [
        ("8B", "h100:8", "throughput", (8, 8)),
        ("70B", "h100:8", "throughput", (8, 4)),
        ("70B", "l40s:2", "throughput", (2, 1)),
        ("70B", "h100:8", "speed", (8, 1)),
        ("7B", "rtx-3090:4", "balanced", (1, 1)),
    ],
)
def test_several_cards(plan, name, profile, prefer, expected):
    setup = plan(name, profile, prefer=prefer).setup
    assert (len(setup.devices), setup.copies) == expected


@pytest.mark.parametrize("name", ["24B", "32B"])
def test_a_third_card_does_not_slow_the_default(plan, name):
    two, three = (plan(name, f"rtx-3090:{count}") for count in (2, 3))
    assert (outcome(three), three.setup.stages, three.speed) == (outcome(two), 1, two.speed)


def test_a_thinner_margin_is_better_than_quantising_while_loading(tmp_path):
    # Falcon-7B's widths do not divide into llama.cpp's 4-bit blocks, so bitsandbytes' copy is smaller.
    shape = dense(32, 4544, 12118, 71) | {"num_key_value_heads": 1, "vocab_size": 65024}
    model = write_model(tmp_path, **shape | {"max_position_embeddings": 2048})
    command = ("plan", model, "--profile", "rtx-4060-laptop")
    assert in_process(*command, "--prefer", "quality")["backend"] == "transformers"
    assert in_process(*command)["backend"] == "llamacpp"


def test_throughput_leaves_out_a_card_that_is_full(plan):
    *free, last = load_profile("a100-80gb:4").accelerators
    cards = (*free, replace(last, memory_free=GIB))
    made = plan("32B", "a100-80gb:4", {"accelerators": cards}, prefer="throughput")
    assert (made.quantization, len(made.setup.devices)) == (None, 2)


@pytest.mark.parametrize(
    ("name", "profile", "flags"),
    [
        ("8B", "rtx-3090", ()),
        ("70B", "h100:8", ("--prefer", "throughput")),
        ("32B", "rtx-3090:4", ("--prefer", "speed")),
        ("8B", "rtx-3090", ("--prefer", "balanced")),
    ],
)
def test_a_pod_plans_as_its_manifest_did(models, name, profile, flags):
    made = in_process("k8s", models[name], "--profile", profile, "--image", "i", "--model-claim", "m", *flags)
    (pod,) = [each["spec"]["template"]["spec"] for each in made["manifests"] if each["kind"] == "Deployment"]
    _, _, *arguments = pod["containers"][0]["args"]
    arguments = [word for word in arguments if word not in ("--no-install", "--offline")]
    again = in_process("plan", models[name], "--profile", profile, *arguments)
    keys = ("prefer", "backend", "quantization", "devices", "data_parallel", "context", "cache_tokens")
    assert [again[key] for key in keys] == [made["plan"][key] for key in keys]
    assert again["prefer"] == (flags[1] if flags else "quality")


def test_each_of_several_models_follows_the_preference(models):
    made = in_process("plan", models["24B"], models["0.5B"], "--profile", "apple-m4-48gb")
    assert [each["quantization"] for each in made["models"]] == ["4bit", None]


def test_the_plan_shows_the_other_choices_as_they_would_be(models):
    printed = run("plan", models["8B"], "--profile", "rtx-3090").out
    lines = [line.strip() for line in printed.partition("Prefer ")[2].splitlines()]
    speed = in_process("plan", models["8B"], "--profile", "rtx-3090", "--prefer", "speed")["speed"]
    assert lines[0] == "balanced, the default here"
    assert lines[1].startswith("--prefer speed: llamacpp on cuda, 4bit weights")
    assert f"{speed['low']:.0f} to {speed['high']:.0f} tokens/s, first answer in " in lines[1]
    small = run("plan", models["0.5B"], "--profile", "h100", "--quantize", "none", "--backend", "vllm").out
    assert "--prefer balanced, speed or throughput: the same plan" in small


def test_the_python_api_takes_and_shows_the_preference(models):
    made = launcher.plan(models["8B"], profile="rtx-3090", prefer="speed")
    assert (made.prefer, made.quantization) == ("speed", "4bit")
    assert made.first_answer["conversion_seconds"] > 0


def test_the_time_to_a_first_answer_counts_only_what_is_left(facts):
    asked = facts("1.7B", "cpu-16gb")
    fresh = make_plan(asked)
    steps = fresh.to_json()["first_answer"]
    assert min(steps["install_seconds"], steps["build_seconds"], steps["conversion_seconds"]) > 10
    assert steps["seconds"] == pytest.approx(sum(steps.values()) - steps["seconds"], abs=3)
    server = replace(LLAMA_CPP, accelerator="cpu")
    later = make_plan(replace(asked, environments=(server,), prepared=frozenset({fresh.model_folder.name})))
    assert (later.first_answer.seconds, later.quantization) == (later.first_answer.start, "8bit")


def test_a_build_that_only_a_drafter_needs_is_pointed_out(tmp_path):
    write_model_file(tmp_path / "model-Q4_K_M.gguf", kind="qwen3")
    write_drafter(tmp_path / "eagle3-model-Q8_0.gguf", "eagle3")
    made = in_process("plan", tmp_path, "--profile", "rtx-3090")
    plain = in_process("plan", tmp_path, "--profile", "rtx-3090", "--no-speculation")
    assert made["first_answer"]["build_seconds"] > plain["first_answer"]["build_seconds"] == 0
    assert ["--no-speculation saves" in str(each["advice"]) for each in (made, plain)] == [True, False]


@pytest.mark.parametrize(
    ("name", "prefer", "rate", "bits", "lead"),
    [
        ("8B", "balanced", 10, 4, 1.05),
        ("8B", "balanced", 40, 8, 1.3),
        ("8B", "balanced", 40, 4, math.inf),
        ("8B", "balanced", 120, 8, math.inf),
        ("0.5B", "balanced", 10, 8, math.inf),
        ("0.5B", "speed", 120, 4, 1.05),
        ("8B", "quality", 1, 8, math.inf),
    ],
)
def test_the_tuner_gives_up_bits_only_for_the_lead_that_the_manual_names(
    plan, name, prefer, rate, bits, lead
):
    precise = plan(name, "rtx-3090", prefer=prefer, strict=True)
    assert lead_worth_fewer_bits(precise, rate, bits) == lead


def test_a_setup_is_estimated_once_however_many_margins_are_tried(facts, monkeypatch):
    asked = facts("8B", "rtx-3060-laptop", backend="llamacpp")
    backend = require_known_backend("llamacpp", asked)
    estimate = backend.memory
    estimated = Counter()

    def counting(job, support, setup):
        estimated[setup] += 1
        return estimate(job, support, setup)

    monkeypatch.setattr(backend, "memory", counting)
    made = plan_with(backend, asked.models[0], asked)
    assert made.compromise >= Compromise.THIN_MARGIN
    assert max(estimated.values()) <= 2  # The speed estimate asks for one of them again.
