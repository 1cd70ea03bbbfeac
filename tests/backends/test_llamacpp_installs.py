"""Which llama.cpp a GPU gets, and conda-forge's real packages."""

from dataclasses import replace

import pytest
from launcher.backends.llamacpp import LlamaCpp
from launcher.backends.llamacpp.install import binary
from support.commands import run, succeed
from support.models import EIGHT_B, SEVENTY_B, write_model
from support.vulkan import WITH_LAVAPIPE, software_gpu

from launcher.backend import GIB, EngineArguments, Job, StokerError, conda
from launcher.config import load_settings
from launcher.facts.gather import gather_facts
from launcher.hardware.profiles import load_profile
from launcher.planning.planner import make_plan
from launcher.server.remedies import Remedies

FETCHED = "with conda-forge's compiler"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    new = {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]}
    sizes = {"small": {}, "new": new, "8B": EIGHT_B, "70B": SEVENTY_B}
    return {name: write_model(root / name, **config) for name, config in sizes.items()}


def plan(model, profile, environments=(), flags=None, **changes):
    settings = load_settings({"profile": profile, "backend": "llamacpp", **(flags or {})})
    facts = gather_facts(str(model), settings, to_run=False)
    return make_plan(replace(facts, machine=replace(facts.machine, **changes), environments=environments))


@pytest.mark.parametrize(
    ("model", "profile", "changes", "expected"),
    [
        ("small", "rtx-3090", {}, "conda-forge's llama.cpp for CUDA"),
        ("small", "rtx-5090", {}, "conda-forge's llama.cpp for CUDA"),
        ("small", "gtx-1080", {}, "conda-forge's llama.cpp for CUDA"),
        ("small", "h100", {}, "conda-forge's llama.cpp for CUDA"),
        ("small", "dgx-spark", {}, "conda-forge's llama.cpp for CUDA"),
        ("small", "rx-7900xtx", {}, "conda-forge's llama.cpp for Vulkan"),
        ("small", "arc-b580", {}, "conda-forge's llama.cpp for Vulkan"),
        ("small", "apple-m2-16gb", {}, "conda-forge's llama.cpp for Metal"),
        ("new", "rtx-3090", {}, f"for CUDA 13.0 {FETCHED}"),
        ("new", "arc-b580", {}, f"for Vulkan {FETCHED}"),
        ("70B", "rtx-3090", {}, f"for CUDA 13.0 {FETCHED}"),  # It spills.
        ("70B", "rtx-3090", {"cuda_toolkit": (12, 6)}, "for CUDA 12.6 ("),
        ("70B", "rtx-3090", {"cuda_toolkit": (12, 6), "compiler": False}, f"for CUDA 13.0 {FETCHED}"),
        ("small", "rtx-3060-laptop", {}, f"for CUDA 12.4 {FETCHED}"),
        ("new", "gtx-1080", {"cuda_toolkit": (13, 0)}, f"for CUDA 12.9 {FETCHED}"),
        ("new", "t4", {"driver_cuda": (12, 7)}, f"for CUDA 12.6 {FETCHED}"),
        ("new", "b200", {"driver_cuda": (12, 8), "cuda_toolkit": (12, 4)}, f"for CUDA 12.8 {FETCHED}"),
        ("new", "dgx-spark", {"cuda_toolkit": ()}, f"for CUDA 13.0 {FETCHED}"),
        ("small", "jetson-orin-8gb", {}, "for CUDA 12.6 ("),
        ("small", "cpu-16gb", {"compiler": False}, f"for this CPU {FETCHED}"),
    ],
)
def test_the_plan_says_what_is_installed_and_how_long_that_takes(models, model, profile, changes, expected):
    made = plan(models[model], profile, **changes)
    assert expected in made.to_install[0].summary
    assert "minute" in made.to_install[0].summary
    assert (made.setup.device.kind == "cpu") == (profile == "cpu-16gb")


@pytest.mark.parametrize(
    ("profile", "changes", "cause"),
    [
        ("jetson-orin-8gb", {"cuda_toolkit": ()}, "toolkit-mismatch"),
        ("t4", {"driver_cuda": (11, 8)}, "driver-too-old"),
    ],
)
def test_a_card_that_no_toolchain_suits(models, profile, changes, cause):
    with pytest.raises(StokerError) as refusal:
        plan(models["small"], profile, flags={"strict": True}, **changes)
    assert refusal.value.cause == cause


def test_a_mac_without_a_compiler_gets_the_ready_build(models):
    made = plan(models["small"], "apple-m2-16gb", compiler=False)
    assert "conda-forge's llama.cpp for Metal" in made.to_install[0].summary
    with pytest.raises(StokerError) as refusal:
        plan(models["new"], "apple-m2-16gb", compiler=False)
    assert refusal.value.cause == "compiler-missing"


def listing(folder, *devices):
    """A llama-server that does nothing but list these devices."""
    script = folder / "llama-server"
    script.write_text("#!/bin/sh\ncat <<END\n--ctx-size --device\n" + "\n".join(devices) + "\nEND\n")
    script.chmod(0o755)
    return script


@pytest.mark.parametrize(
    ("profile", "device", "is_taken"),
    [
        ("rx-7900xtx", "  ROCm0: AMD Radeon RX 7900 XTX (24560 MiB, 24000 MiB free)", True),
        ("arc-b580", "  SYCL0: Intel(R) Arc(TM) B580 Graphics (11605 MiB, 11605 MiB free)", True),
        ("rtx-3090", "  Vulkan0: NVIDIA GeForce RTX 3090 (24576 MiB, 24000 MiB free)", True),
        ("rtx-3090", "  Vulkan0: Intel(R) UHD Graphics (24576 MiB, 24000 MiB free)", False),
        ("rtx-3090", "  BLAS: MKL (0 MiB, 0 MiB free)", False),
    ],
)
def test_the_users_build_is_taken_if_it_lists_the_device(models, tmp_path, profile, device, is_taken):
    own = binary.examine(listing(tmp_path, device), load_profile(profile))
    assert (plan(models["small"], profile, (own,)).environment == own) == is_taken


def test_vulkans_own_numbers_are_found_for_the_planned_cards(tmp_path):
    card = "AMD Radeon RX 7900 XTX (RADV NAVI31) (24560 MiB, 24000 MiB free)"
    others = (
        "  Vulkan0: Intel(R) UHD (24560 MiB, 1 MiB free)",
        "  Vulkan1: AMD Radeon (RADV) (16000 MiB, 1 MiB free)",
    )
    machine = load_profile("rx-7900xtx:2")
    server = binary.examine(listing(tmp_path, *others, f"  Vulkan2: {card}", f"  Vulkan3: {card}"), machine)
    assert binary.device_ids(server, machine.accelerators[::-1], machine) == ("Vulkan3", "Vulkan2")
    second = machine.accelerators[1:]  # as with HIP_VISIBLE_DEVICES=1
    assert binary.device_ids(server, second, replace(machine, accelerators=second)) == ("Vulkan3",)


def test_a_build_with_cuda_and_vulkan_gets_only_the_planned_cards(models, tmp_path):
    card = "NVIDIA GeForce RTX 3090 (24576 MiB, 24000 MiB free)"
    devices = [f"  {api}{number}: {card}" for api in ("CUDA", "Vulkan") for number in (0, 1)]
    own = binary.examine(listing(tmp_path, *devices), load_profile("rtx-3090:2"))
    for installed in ((own,), ()):
        for chosen, ids in (((1,), "CUDA0"), ((0, 1), "CUDA0,CUDA1")):
            launch = plan(models["8B"], "rtx-3090:2", installed, {"devices": chosen}).preview()
            assert (EngineArguments(launch.command).text("--device"), launch.env["GGML_DISABLE_VULKAN"]) == (
                ids,
                "1",
            )
    assert "GGML_DISABLE_VULKAN" not in plan(models["8B"], "rx-7900xtx").preview().env


def test_an_instinct_card_needs_the_users_hip_build(models, tmp_path):
    with pytest.raises(StokerError, match="HIP build on PATH") as refusal:
        plan(models["small"], "mi300x", flags={"strict": True})
    assert "GGML_HIP" in refusal.value.fix
    own = binary.examine(
        listing(tmp_path, "  ROCm0: AMD Instinct MI300X (196592 MiB, 1 MiB free)"), load_profile("mi300x")
    )
    assert "ROCm0" in plan(models["small"], "mi300x", (own,)).preview().command


def test_without_a_vulkan_driver_the_plan_says_so_and_takes_the_cpu(models):
    made = plan(models["small"], "arc-b580", vulkan_driver=False)
    assert (made.setup.device.kind, "mesa-vulkan-drivers" in made.changes[0].why) == ("cpu", True)


def retried(model, profile, cause):
    facts = gather_facts(str(model), load_settings({"profile": profile}), to_run=False)
    first = make_plan(facts)
    changed, _ = Remedies().after(StokerError(cause, "It failed.", phase="start"), first, facts)
    return first, make_plan(changed)


@pytest.mark.parametrize("cause", ["architecture-unsupported", "engine-failed", "dependency-conflict"])
def test_a_ready_build_that_does_not_start_gives_way_to_the_source(models, cause):
    first, second = retried(models["8B"], "arc-b580", cause)
    assert (first.install.options, second.install.options) == ((), ("--from-source",))
    assert ("--from-source` would add" in first.install.tip, second.install.tip) == (True, "")
    assert second.describe() == first.describe()
    assert "serve install llamacpp --quantize 4bit --from-source" in str(
        run("plan", models["70B"], "--profile", "rtx-3090", "--no-install", "--json").error["fix"]
    )


@pytest.mark.parametrize(
    ("model", "profile"), [("8B", "rtx-3060-laptop"), ("8B", "gtx-1080"), ("70B", "rtx-3090")]
)
def test_what_a_shorter_context_saves_is_not_spent_again(models, model, profile):
    first, second = retried(models[model], profile, "out-of-memory")
    assert second.setup.cache_tokens <= first.setup.cache_tokens
    halved = replace(first.setup, context=first.setup.context // 2, cache_size=second.setup.cache_size)
    assert second.setup == halved


def test_an_install_counts_only_if_it_lists_the_device(vulkan_server, models, tmp_path, monkeypatch):
    settings = load_settings(
        {"profile": software_gpu(tmp_path)[1], "shared_home": WITH_LAVAPIPE["STOKER_SHARED_HOME"]}
    )
    facts = gather_facts(str(models["small"]), settings, to_run=False)
    machine = replace(facts.machine, is_profile=False)

    def support():
        found = tuple(LlamaCpp().discover(machine, settings))
        return LlamaCpp().support(Job(facts.models[0], machine, settings, machine.accelerators, found))

    with pytest.raises(StokerError, match="lists no llvmpipe") as refusal:
        support()
    assert "mesa-vulkan-drivers" in refusal.value.fix
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    assert support().needs.future_executable(vulkan_server.parents[3]) == vulkan_server


@pytest.mark.parametrize(
    ("text", "variable", "expected"),
    [
        ("", None, "conda-forge"),
        (
            "\ufeffchannel_alias: https://mirror.example/cloud/\r\n",
            None,
            "https://mirror.example/cloud/conda-forge",
        ),
        ("custom_channels: {conda-forge: 'https://a.example'}", None, "https://a.example/conda-forge"),
        ("channels: [defaults, 'https://a.example/conda-forge/']", None, "https://a.example/conda-forge"),
        ("mirrored_channels: {conda-forge: ['https://a.example/cf']}", None, "https://a.example/cf"),
        ("channel_alias: https://a.example", "https://b.example", "https://b.example/conda-forge"),
    ],
)
def test_the_users_mirror(tmp_path, monkeypatch, text, variable, expected):
    (tmp_path / ".condarc").write_text(text)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", variable or "")
    assert conda.channel() == expected


@pytest.mark.parametrize("text", ["channels: [", "- a", "channels: [3]"])
def test_damaged_conda_settings(home, tmp_path, monkeypatch, text):
    (tmp_path / ".condarc").write_text(text)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(StokerError, match=r"YAML|conda"):
        conda.channel()


@pytest.mark.slow
def test_a_mirror_that_is_down_is_named_and_nothing_is_left(home, tmp_path):
    env = {"CONDA_CHANNEL_ALIAS": "http://127.0.0.1:1"}
    error = run("install", "llamacpp", *software_gpu(tmp_path), "--json", env=env).error
    assert (error["cause"], "CONDA_CHANNEL_ALIAS" in error["fix"]) == ("index-unreachable", True)
    assert list(home.glob("engines/*")) == []


def test_a_build_for_a_profile_is_found_on_a_machine_with_that_card(models, tmp_path):
    baked = plan(models["small"], "l4", flags={"from_source": True}).support.needs.future_executable(tmp_path)
    baked.parent.mkdir(parents=True)
    listing(baked.parent, "  CUDA0: NVIDIA L4 (22563 MiB, 22000 MiB free)")
    record = (
        '{"format": 1, "executable": "bin/llama-server", "accelerator": "cuda", "features": ["--device"]}'
    )
    (baked.parents[1] / "stoker-environment.json").write_text(record)
    real = replace(load_profile("l4"), is_profile=False, cpu="Another CPU", memory_total=200 * GIB)
    (found,) = [e for e in LlamaCpp().discover(real, load_settings({"home": tmp_path})) if e.folder]
    assert (found.executable, found.devices[0].id) == (baked, "CUDA0")


def test_a_build_with_older_patches_serves_until_a_new_one_is_asked_for(models, tmp_path):
    def found_in(folder):
        (folder / "bin").mkdir(parents=True)
        listing(folder / "bin")
        record = '{"format": 1, "executable": "bin/llama-server", "accelerator": "cpu", "features": []}'
        (folder / "stoker-environment.json").write_text(record)
        found = tuple(LlamaCpp().discover(load_profile("cpu-16gb"), load_settings({"home": tmp_path})))
        plans = (plan(models["small"], "cpu-16gb", found, {"from_source": asked}) for asked in (False, True))
        return [made.environment and made.environment.folder for made in plans]

    new = plan(models["small"], "cpu-16gb").support.needs.future_executable(tmp_path).parents[1]
    old = new.with_name(f"llamacpp-cpu-0-{new.name.rpartition('-')[2]}")
    assert found_in(old) == [old, None]
    assert found_in(new) == [new, new]


def test_an_unoptimised_server_is_used_but_does_not_count_as_installed(models, tmp_path):
    slow = binary.LlamaServer(tmp_path / "llama-server", is_unoptimised=True)
    made = plan(models["small"], "cpu-16gb", (slow,))
    assert (made.environment, made.changes[-1].after) == (slow, "several times slower")
    assert [LlamaCpp().is_stopgap(found) for found in (slow, replace(slow, is_unoptimised=False))] == [
        True,
        False,
    ]


def test_an_image_is_built_with_what_the_plan_needs(models):
    def build_command(model):
        return succeed("k8s", models[model], "--profile", "l4", "--backend", "llamacpp", "--image", "a/b")[
            "commands"
        ][0]

    assert ("--from-source" in build_command("8B"), "--from-source" in build_command("new")) == (False, True)
