"""A repository or a folder of GGUF files holds more than its model. The headers say which file is what."""

import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from support.commands import in_process, run, succeed
from support.gguf_files import (
    model_header,
    write_drafter,
    write_file,
    write_model_file,
    write_projector,
    write_split,
)
from support.models import write_model

from launcher.models.formats.gguf_header import read_header
from launcher.models.model_files import ModelFiles

CARD = ("--profile", "rtx-4090")
REPO = "org/Model-GGUF"
MATRIX = {"weight": ((64, 64), "F32")}
# None of these has a name that gives it away.
NOT_MODELS = {
    "a drafter": lambda path: write_drafter(path, "assistant"),
    "a drafter for": lambda path: write_drafter(path, "heads"),
    "a drafter for speculative": lambda path: write_drafter(path, "eagle3"),
    "a drafter for speculative decoding": lambda path: write_drafter(path, "dflash"),
    "a projector": write_projector,
    "a LoRA adapter": lambda path: write_file(
        path, {"general.architecture": "llama", "general.type": "adapter"}, MATRIX
    ),
    "an importance matrix": lambda path: write_file(path, {"general.type": "imatrix"}, MATRIX),
    "a control vector": lambda path: write_file(path, {"general.architecture": "controlvector"}, MATRIX),
    "a vocabulary": lambda path: write_file(path, model_header()[0], {}),
}


def plan(model, *flags):
    return in_process("plan", model, *(flags if "--profile" in flags else (*CARD, *flags)))


def value_of(flag, made):
    assert made["ok"], made
    return dict(pairwise(made["command"])).get(flag)


def file_of(made, flag="--model"):
    path = value_of(flag, made)
    return path and Path(path).name


@pytest.fixture
def repo(hub, tmp_path):
    """The folder of a repository on the Hub."""
    hub.repos[REPO] = tmp_path / "repo"
    return hub.repos[REPO]


def plan_on(hub, model=REPO, *flags):
    return run("plan", model, *(flags or CARD), "--json", env=hub.env).json


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "files"


@pytest.mark.parametrize(("what", "write"), NOT_MODELS.items(), ids=NOT_MODELS)
def test_a_file_that_is_no_model_is_never_served(folder, what, write):
    other = write(folder / "m-Q8_0.gguf")
    assert f"m-Q8_0.gguf is {what}" in plan(folder)["error"]["message"]
    model = write_model_file(folder / "m-Q4_K_M.gguf", "qwen35", hidden=4096)
    assert file_of(plan(folder)) == file_of(plan(folder, "--profile", "jetson-orin-8gb")) == model.name
    error = plan(other)["error"]
    assert (what in error["message"], error["cause"]) == (True, "model-not-found")
    assert "Q4_K_M" in plan(f"{folder}:Q8_0")["error"]["fix"]


@pytest.mark.parametrize("name", ["m-imatrix-Q4_K_M", "mtp-m-Q4_K_M", "m-with-mmproj-Q4_K_M"])
def test_a_model_is_served_whatever_it_is_called(folder, name):
    write_model_file(folder / f"{name}.gguf")
    assert file_of(plan(folder)) == f"{name}.gguf"


def test_a_piece_that_has_the_models_keys_is_not_the_file_that_fits(folder):
    write_model_file(folder / "m-Q4_K_M.gguf", layers=64, hidden=5120)
    write_model_file(folder / "m-Q8_0.gguf", layers=64, hidden=5120, blocks=[0])
    made = plan(folder, "--profile", "rtx-4060-laptop")
    assert (file_of(made), made["cpu_layers"] > 0) == ("m-Q4_K_M.gguf", True)


def test_copies_of_the_cache_make_room_for_layers_on_the_cpu(folder):
    windows = {"attention.sliding_window": 1024, "attention.key_length": 256, "attention.head_count_kv": 16}
    write_model_file(folder / "m.gguf", "gemma3", layers=60, hidden=7680, blocks=range(35), **windows)
    tight, roomy = (plan(folder, "--profile", name) for name in ("rtx-4060-laptop", "arc-b580"))
    assert tight["cpu_layers"] > roomy["cpu_layers"] > 0
    assert int(value_of("--ctx-checkpoints", tight)) < int(value_of("--ctx-checkpoints", roomy))


def test_an_adapter_with_a_gguf_copy_of_itself_is_an_adapter(folder):
    NOT_MODELS["a LoRA adapter"](folder / "lora.gguf")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "adapter" in (message := plan(folder)["error"]["message"])
    assert "lora.gguf" not in message


def test_safetensors_are_preferred_to_gguf_files_beside_them(folder):
    write_model_file(write_model(folder) / "gguf/m-Q4_K_M.gguf")
    assert plan(folder)["model"]["format"] == "safetensors"


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagged")
    for name in "m-UD-Q4_K_XL m-Q4_K_M m-Q4_K m.iq4_xs m-BF16 m-F16 m-MXFP4_MOE m-UD-TQ1_0 m-Q2_K_L".split():
        weights = {"m-BF16": "BF16", "m-F16": "F16"}.get(name, "Q4_K")
        write_model_file(folder / f"{name}.gguf", weights=weights, **{"general.file_type": 15})
    write_model_file(folder / "m.gguf", weights="Q5_K", **{"tokenizer.x": "", "general.file_type": 17})
    write_split(folder / "UD-Q6_K_XL/m-UD-Q6_K_XL", 3, weights="Q6_K")
    write_split(folder / "Q8_0/m", 2, weights="Q8_0")
    return folder


@pytest.mark.parametrize(
    ("tag", "file", "shown"),
    [
        ("UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf", "UD-Q4_K_XL"),
        ("ud-q4_k_xl", "m-UD-Q4_K_XL.gguf", "UD-Q4_K_XL"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf", "UD-Q4_K_XL"),
        ("Q4_K", "m-Q4_K.gguf", "Q4_K"),
        ("q4_k_m", "m-Q4_K_M.gguf", "Q4_K_M"),
        ("IQ4_XS", "m.iq4_xs.gguf", "IQ4_XS"),
        ("Q2_K_L", "m-Q2_K_L.gguf", "Q2_K_L"),
        ("TQ1_0", "m-UD-TQ1_0.gguf", "UD-TQ1_0"),
        ("MXFP4", "m-MXFP4_MOE.gguf", "MXFP4_MOE"),
        ("MXFP4_MOE", "m-MXFP4_MOE.gguf", "MXFP4_MOE"),
        ("F16", "m-F16.gguf", None),
        ("bf16", "m-BF16.gguf", None),
        ("Q5_K_M", "m.gguf", "Q5_K_M"),
        ("M-Q4_K_M.GGUF", "m-Q4_K_M.gguf", "Q4_K_M"),
        ("m-Q4_K_M", "m-Q4_K_M.gguf", "Q4_K_M"),
        ("UD-Q6_K_XL", "m-UD-Q6_K_XL-00001-of-00003.gguf", "UD-Q6_K_XL"),
        ("m-UD-Q6_K_XL-00002-of-00003.gguf", "m-UD-Q6_K_XL-00001-of-00003.gguf", "UD-Q6_K_XL"),
        ("Q8_0/m-00002-of-00002.gguf", "m-00001-of-00002.gguf", "Q8_0"),
        ("Q8_0", "m-00001-of-00002.gguf", "Q8_0"),
        ("latest", "m-BF16.gguf", None),
    ],
)
def test_every_tag_finds_its_file_and_is_shown(tagged, tag, file, shown):
    made = plan(f"{tagged}:{tag}")
    assert (file_of(made), made["quantization"]) == (file, shown)
    assert made["model"]["parameters"] == 1024 * (2000 + 8 * 16384)


def test_a_tag_is_taken_from_the_hub_as_ollama_writes_it(hub, tagged):
    hub.repos[REPO] = tagged
    made = plan_on(hub, f"hf.co/{REPO}:UD-Q6_K_XL")
    parts = sum(file.stat().st_size for file in tagged.glob("UD-Q6_K_XL/*"))
    assert (made["quantization"], made["download_bytes"]) == ("UD-Q6_K_XL", parts)
    assert "UD-Q4_K_XL" in plan_on(hub, f"{REPO}:UD-Q4_K_XS")["error"]["fix"]


def test_a_split_file_is_sized_from_its_first_parts_and_another_precision(folder):
    sizes = {"layers": 48, "hidden": 4096, "tokens": 50000}
    write_split(folder / "BF16/m-BF16", 4, weights="BF16", **sizes)
    write_split(folder / "Q4_K_M/m-Q4_K_M", 3, **sizes)
    among_others, alone = (
        plan(folder, "--profile", "arc-b580"),
        plan(f"{folder}:Q4_K_M", "--profile", "arc-b580"),
    )
    assert among_others["model"] == alone["model"]
    assert among_others["memory"] == pytest.approx(alone["memory"], rel=0.01)


def test_one_vocabulary_is_read_however_many_files_there_are(hub, repo):
    tags = "Q2_K Q3_K_S Q3_K_M Q4_0 Q4_1 Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K Q8_0 IQ4_XS".split()
    template = {"tokenizer.chat_template": "{{ messages }}"}
    for tag in tags:
        write_model_file(repo / f"Model-{tag}.gguf", "qwen3", tokens=150_000, **template)
    write_drafter(repo / "eagle.gguf", "eagle3", tokens=150_000)
    vocabulary = read_header(ModelFiles.from_folder("", repo), "eagle.gguf").data_start
    assert plan_on(hub)["speculation"]["draft"]
    assert vocabulary < hub.bytes_sent < vocabulary + (len(tags) + 1) * 150_000 < 2 * vocabulary
    assert hub.downloaded == []


def test_a_file_with_other_tokens_of_the_same_number_is_read_whole(folder):
    write_model_file(folder / "m-Q8_0.gguf", weights="Q8_0")
    longer = {"tokenizer.ggml.tokens": [f"a longer token {number}" for number in range(2000)]}
    write_drafter(folder / "drafter.gguf", "eagle3", **longer)
    assert file_of(plan(folder), "--spec-draft-model") == "drafter.gguf"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"Model-Q4_K_M": 1024, "draft/Tiny-Q8_0": 768}, "Model-Q4_K_M"),
        ({"Model-Q4_K_M": 1024, "Large-Q4_K_M": 4096}, "Model-Q4_K_M"),
        ({"Model-Q4_K_M": 1024, "Model-uncensored-Q8_0": 1024}, "Model-Q4_K_M"),
        ({"a-Q4_K_M": 4096, "b-Q8_0": 512}, "a-Q4_K_M"),
        ({"a-Q4_K_M": 1024, "b-Q4_K_M": 1280}, None),
    ],
)
def test_of_several_models_the_repositorys_own_is_taken(hub, repo, files, expected):
    for name, hidden in files.items():
        write_model_file(repo / f"{name}.gguf", hidden=hidden, weights="Q8_0" if "Q8_0" in name else "Q4_K")
    write_file(repo / "voice.gguf", {"general.architecture": "flux"}, {"weight": ((2**15, 2**15), "F16")})
    made = plan_on(hub)
    if expected:
        assert file_of(made) == f"{expected}.gguf"
    else:
        assert "several models" in made["error"]["message"]
        assert plan_on(hub, made["error"]["fix"].split()[-1])["ok"]


def test_a_folder_of_several_models_asks_which_and_keeps_their_files_apart(folder):
    for name, hidden in {"a": 1024, "b": 2048}.items():
        write_model_file(folder / f"{name}-Q4_K_M.gguf", "gemma4", hidden=hidden)
        write_projector(folder / f"eyes-{hidden}.gguf", hidden)
        write_drafter(folder / f"MTP/guess-{hidden}.gguf", "assistant", hidden)
    (folder / "half-downloaded.gguf").write_bytes(b"GGUF")
    assert "several models: a-Q4_K_M.gguf, b-Q4_K_M.gguf." in plan(folder)["error"]["message"]
    made = plan(folder / "b-Q4_K_M.gguf")
    assert (file_of(made, "--mmproj"), file_of(made, "--spec-draft-model")) == (
        "eyes-2048.gguf",
        "guess-2048.gguf",
    )


@pytest.mark.parametrize("name", ["Model-Q4_K_M-imat", "Model.i1-Q4_K_M", "Model-imatrix-Q4_K_M"])
def test_a_file_made_with_an_importance_matrix_is_the_same_model(tmp_path, name):
    folder = tmp_path / "Model-GGUF"
    write_model_file(folder / "Model-F16.gguf", weights="F16", layers=32, hidden=4096)
    write_model_file(folder / f"{name}.gguf", layers=32, hidden=4096)
    assert file_of(plan(folder)) == "Model-F16.gguf"
    assert file_of(plan(folder, "--profile", "rtx-4060-laptop")) == f"{name}.gguf"


@pytest.mark.parametrize(("in_name", "asked"), [("fp16", "F16"), ("F16", "fp16")])
def test_both_spellings_of_a_float_tag_find_the_file(folder, in_name, asked):
    write_model_file(folder / f"m-{in_name}.gguf", weights="F16")
    write_model_file(folder / "m-BF16.gguf", weights="BF16")
    assert file_of(plan(f"{folder}:{asked}")) == f"m-{in_name}.gguf"


def test_another_models_projector_is_left_out(folder):
    write_projector(folder / "mmproj-F16.gguf", hidden=2048)
    assert file_of(plan(write_model_file(folder / "m.gguf")), "--mmproj") is None


def test_a_broken_upload_spoils_only_its_own_tag(hub, repo):
    write_model_file(repo / "Model-Q4_K_M.gguf")
    write_split(repo / "Model-Q8_0", 2, weights="Q8_0")
    (repo / "Model-Q8_0-00002-of-00002.gguf").unlink()
    assert plan_on(hub)["quantization"] == "Q4_K_M"
    assert plan_on(hub, f"{REPO}:Q8_0")["error"]["cause"] == "weights-missing"
    assert plan(repo)["error"]["cause"] == "weights-missing"  # On the user's own disk, they should know.


@pytest.mark.parametrize(
    ("kind", "method", "spec_type"),
    [
        ("gemma4", "assistant", "draft-mtp,ngram-simple"),
        ("qwen35", "heads", "draft-mtp"),
        ("gpt-oss", "eagle3", "draft-eagle3,ngram-simple"),
        ("qwen3", "dflash", "draft-dflash,ngram-simple"),
    ],
)
def test_a_published_drafter_is_downloaded_only_to_be_used(hub, repo, kind, method, spec_type):
    model = write_model_file(repo / "Model-Q4_K_M.gguf", kind, **{"ssm.state_size": 16})
    files = [
        write_drafter(repo / f"x/small-{bits}.gguf", method, weights=bits)
        for bits in ("Q8_0", "BF16", "Q4_0")
    ]
    made, plain = plan_on(hub), plan_on(hub, REPO, *CARD, "--no-speculation")
    assert (file_of(made, "--spec-draft-model"), value_of("--spec-type", made)) == (files[0].name, spec_type)
    assert plain["download_bytes"] == model.stat().st_size == made["download_bytes"] - files[0].stat().st_size
    assert made["memory"]["weights"] - plain["memory"]["weights"] == files[0].stat().st_size
    assert "conda-forge's llama.cpp" not in made["install"][0]["what"]


@pytest.mark.parametrize(
    ("kind", "method", "keys", "why"),
    [
        ("gemma4", "assistant", {"hidden": 2048}, "hidden states of 2048"),
        ("llama", "assistant", {}, "heads of a gemma4"),
        ("llama", "eagle3", {"target_layers": [2, 14, 25]}, "layer 25 of 8"),
        ("llama", "dflash", {"tokens": 3000}, "3000 tokens"),
        ("phi3", "eagle3", {}, "eagle3 drafters for phi3"),
        ("llama", "dflash", {"weights": 99}, "tensor type 99"),
    ],
)
def test_a_drafter_that_does_not_suit_is_left_out_or_refused(folder, kind, method, keys, why):
    model = write_model_file(folder / "m.gguf", kind)
    drafter = write_drafter(folder / "drafter.gguf", method, **keys)
    assert plan(model)["speculation"]["draft"] is None
    assert why in plan(model, "--draft", drafter)["error"]["message"]


def test_a_drafter_from_elsewhere_is_named_with_draft(tmp_path):
    model = write_model_file(tmp_path / "a/m.gguf", "qwen3")
    write_drafter(tmp_path / "b/drafter.gguf", "dflash")
    assert value_of("--spec-type", plan(model, "--draft", tmp_path / "b")) == "draft-dflash,ngram-simple"


def test_a_drafter_is_prepared_with_its_model_and_found_offline(hub, repo, home):
    write_model_file(repo / "Model-Q4_K_M.gguf", layers=8, hidden=512)
    write_drafter(repo / "x/drafter.gguf", "dflash", hidden=512)
    assert succeed("prepare", REPO, *CARD, env=hub.env)["draft_path"]
    hub.go_away()
    made = plan_on(hub)
    assert (file_of(made, "--spec-draft-model"), made["download_bytes"]) == ("drafter.gguf", 0)


def plan_case(shared, tmp_path, case, model, profile=None):
    folder = shared / "cases/reports" / case
    if not (tmp_path / case).exists():
        subprocess.run([sys.executable, folder.with_name("build.py"), folder, tmp_path / case], check=True)
        subprocess.run(["sh", folder / "after.sh", tmp_path / case], check=True)
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / case)}
    return succeed("plan", model, "--profile", profile or folder / "profile.toml", env=env)


def test_the_report_of_a_drafter_that_was_served(shared, tmp_path):
    case = (shared, tmp_path, "gguf-mtp-sidecar", "unsloth/gemma-4-31B-it-GGUF")
    made = plan_case(*case)
    assert (file_of(made), made["device"], made["cpu_layers"] > 0) == (
        "gemma-4-31B-it-Q4_K_M.gguf",
        "cuda",
        True,
    )
    assert file_of(plan_case(*case, "rtx-5090"), "--spec-draft-model") == "mtp-gemma-4-31B-it-Q8_0.gguf"


@pytest.mark.parametrize("tag", [":UD-Q4_K_XL", ":Q4_K_XL", ""])
def test_the_report_of_an_unknown_tag(shared, tmp_path, tag):
    made = plan_case(shared, tmp_path, "gguf-ud-tag", f"unsloth/Qwen3.5-27B-GGUF{tag}")
    assert (file_of(made), made["quantization"]) == ("Qwen3.5-27B-UD-Q4_K_XL.gguf", "UD-Q4_K_XL")
