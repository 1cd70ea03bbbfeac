"""The prepared copy, for repairs that need no torch."""

import json
import os
import shutil
import struct
from pathlib import Path

import pytest
from support.commands import in_process, run, scripted, succeed
from support.models import SEVENTY_B, fingerprint, write_model, write_safetensors

from launcher.errors import StokerError
from launcher.planning.recipes.config_edits import apply_edits, dtype_edits, flash_attention_edits
from launcher.provisioning import publishing as store

ON_A_T4 = ("--profile", "t4", "--backend", "transformers")


def test_every_spelling_of_the_dtype_is_set_at_every_depth_and_nothing_else():
    def config(dtype, is_bf16, attention, flash):
        return {
            "torch_dtype": dtype,
            "text": {"dtype": dtype, "bf16": is_bf16, "fp16": not is_bf16, "_attn_implementation": attention},
            "towers": [{"use_bfloat16": is_bf16, "use_flash_attn": flash, "torch_dtype": None}],
            "quantization_config": {"bnb_4bit_compute_dtype": dtype, "scales": {"dtype": "float32"}},
            "unrelated": {"dtype": "int8", "fp16": "float16", "ssm_dtype": "bfloat16", "note": "bfloat16"},
        }

    before = config("bfloat16", True, "flash_attention_2", "auto")
    edits = (*dtype_edits(before, "float16", "bfloat16"), *flash_attention_edits(before, "eager"))
    assert apply_edits(before, edits) == config("float16", False, "eager", False)
    assert "towers.0.use_bfloat16" in [edit.change.what for edit in edits]


def test_the_copy_links_what_is_unchanged_and_follows_its_source(home, tmp_path):
    source = write_model(tmp_path / "模型 one", torch_dtype="bfloat16", chat_template=None)
    before = fingerprint(source)
    copy = Path(succeed("prepare", source, *ON_A_T4)["path"])
    assert (copy / "model.safetensors").readlink() == source / "model.safetensors"
    assert json.loads((copy / "config.json").read_text())["torch_dtype"] == "float16"
    assert "Assistant:" in json.loads((copy / "tokenizer_config.json").read_text())["chat_template"]
    assert json.loads((copy / "stoker-manifest.json").read_text())["format"] == 1
    assert fingerprint(source) == before

    made = fingerprint(copy)
    assert (succeed("prepare", source, *ON_A_T4)["path"], fingerprint(copy)) == (str(copy), made)
    (source / "tokenizer.json").write_text("{ }")
    assert succeed("prepare", source, *ON_A_T4)["path"] != str(copy)


def test_a_copy_checks_the_files_in_its_subfolders(tmp_path):
    names, copy = ["1_Pooling/config.json", "2_Dense/config.json", "config.json"], tmp_path / "copy"

    def fill(draft):
        for name in names:
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(name)
        return {}

    assert list(store.publish(copy, fill)["files"]) == names
    store.require_ours(copy)
    (copy / names[1]).write_text(names[1].upper())
    assert store.find_damaged(copy, store.own_files(copy)) == [names[1]]
    (copy / "2_Dense/notes.txt").write_text("mine")
    with pytest.raises(StokerError, match="did not write"):
        store.require_ours(copy)
    (copy / names[0]).unlink()
    assert store.read_manifest(copy) is None


def test_files_as_windows_saves_them_are_tidied(home, tmp_path):
    source = write_model(tmp_path / "model")
    text = json.dumps(json.loads((source / "config.json").read_text()), indent=2)
    (source / "config.json").unlink()
    (source / "Config.JSON").write_text(text, "utf-8-sig", newline="\r\n")
    (source / "model.safetensors").rename(source / "gptq_model.SafeTensors")
    copy = Path(succeed("prepare", source, *ON_A_T4)["path"])
    assert json.loads((copy / "config.json").read_text("utf-8")) == json.loads(text)
    assert (copy / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("value", "dtype"), [(65280.0, "float16"), (float("-inf"), "float16"), (-65536.0, "float32")]
)
@pytest.mark.slow
def test_weights_beyond_float16_take_float32(home, tmp_path, value, dtype):
    source = write_model(tmp_path / "model", torch_dtype="bfloat16")
    write_safetensors(
        source / "model.safetensors",
        {"big.weight": ("BF16", [4, 4])},
        bytes(6) + struct.pack("<f", value)[2:],
    )
    copy = succeed("prepare", source, *ON_A_T4)["path"]
    assert json.loads(Path(copy, "config.json").read_text())["torch_dtype"] == dtype
    if dtype == "float32":
        error = run("prepare", source, *ON_A_T4, "--dtype", "float16", "--json").error
        assert (error["cause"], "big.weight" in error["message"]) == ("dtype-overflow", True)


def test_an_engine_that_runs_code_unasked_is_given_none(home, tmp_path):
    source = write_model(tmp_path / "model", torch_dtype="float16", auto_map={"AutoConfig": "evil.Config"})
    (source / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["evil.Tokenizer", null]}}')
    for name in ("evil.py", "ds_model_config.pkl"):
        (source / name).write_text("raise SystemExit")
    copy = Path(succeed("prepare", source, "--profile", "a10", "--backend", "mii", "--force")["path"])
    assert not [
        path for path in copy.iterdir() if path.suffix in (".py", ".pkl") or b"evil" in path.read_bytes()
    ]


@pytest.mark.slow
def test_out_is_self_contained_and_never_replaces_a_strangers_files(home, tmp_path):
    source, out = write_model(tmp_path / "model", torch_dtype="bfloat16"), tmp_path / "new/out"
    assert run("prepare", source, *ON_A_T4, "--out", source / "inside", "--json").code == 2
    succeed("prepare", source, *ON_A_T4, "--out", out)
    succeed("prepare", source, *ON_A_T4, "--dtype", "float32", "--out", out)
    (out / "notes.txt").write_text("mine")
    assert run("prepare", source, *ON_A_T4, "--out", out, "--json").error["cause"] == "output-exists"
    shutil.rmtree(source)
    shutil.rmtree(home)
    assert succeed("plan", out, *ON_A_T4, "--dtype", "float32")["ok"]
    assert ([path.name for path in out.parent.iterdir()], (out / "notes.txt").read_text()) == (
        ["out"],
        "mine",
    )


def edit_in_place(path):
    """With the same size and date, as `cp -p` of other weights can leave it."""
    before, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:-1] + b"!")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("again", [(), ("--dtype", "float32")])
def test_out_never_replaces_a_file_that_was_changed(home, tmp_path, again, has_checksums):
    source, out = write_model(tmp_path / "model", torch_dtype="bfloat16"), tmp_path / "out"
    assert in_process("prepare", source, *ON_A_T4, "--out", out)["ok"]
    if not has_checksums:  # as the first release wrote it
        manifest = json.loads((out / "stoker-manifest.json").read_text())
        del manifest["crc32"]
        (out / "stoker-manifest.json").write_text(json.dumps(manifest))
    assert in_process("prepare", source, *ON_A_T4, "--out", out)["ok"]
    (out / "config.json").write_text("{}")
    edit_in_place(out / "model.safetensors")
    before = fingerprint(out)
    error = in_process("prepare", source, *ON_A_T4, *again, "--out", out)["error"]
    assert (error["cause"], fingerprint(out)) == ("output-exists", before)
    assert error["message"].endswith("config.json, model.safetensors.")
    for name in ("config.json", "model.safetensors"):
        (out / name).unlink()
    assert in_process("prepare", source, *ON_A_T4, *again, "--out", out)["ok"]
    assert (out / "model.safetensors").exists()


@pytest.mark.slow
def test_the_cache_keeps_what_is_in_use(serve, home, tmp_path):
    used, idle = (write_model(tmp_path / name, chat_template=None) for name in ("used", "idle"))
    succeed("prepare", idle, env=scripted())
    serve(used, env=scripted())
    entries = succeed("cache", "model", "--clean")["entries"]
    assert [(entry["name"][:4], entry["in_use"], entry["removed"]) for entry in entries] == [
        ("idle", False, True),
        ("used", True, False),
    ]
    assert [folder.name[:4] for folder in (home / "prepared").iterdir()] == ["used"]


@pytest.mark.slow
def test_a_machine_too_small_to_serve_a_model_can_still_prepare_it(home, tmp_path):
    source = write_model(tmp_path / "model", **{**SEVENTY_B, "torch_dtype": "float16"}, chat_template=None)
    assert run("plan", source, *ON_A_T4).code == 3
    assert [change["what"] for change in succeed("prepare", source, *ON_A_T4)["changes"]] == ["chat template"]
