"""Pickles to safetensors, with real torch and real bitsandbytes."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support.commands import SERVE, descendant, eventually, is_alive, run, succeed
from support.engines import OUT, WITH_ENGINES, checkpoint, in_torch
from support.models import fingerprint, write_model

from launcher import workers
from launcher.provisioning.publishing import read_manifest

ON_TRANSFORMERS = ("--backend", "transformers")


@pytest.fixture(autouse=True)
def _with_engines(home, monkeypatch):
    monkeypatch.setenv("STOKER_SHARED_HOME", WITH_ENGINES["STOKER_SHARED_HOME"])


def around(folder):
    (write_model(folder) / "model.safetensors").unlink()
    return folder


@pytest.fixture(scope="module")
def forms(engine_python, tmp_path_factory):
    root = tmp_path_factory.mktemp("forms")
    in_torch(engine_python, "make_pickle_forms", root)
    return root


def test_every_form_of_pickle_converts_exactly(engine_python, forms):
    results = {
        form: succeed("prepare", around(forms / form), *ON_TRANSFORMERS)
        for form in ("zip", "old", "pt", "wrapped", "sharded")
    }
    pairs = [(forms / "expected", result["path"]) for result in results.values()]
    assert in_torch(engine_python, "all_differences", pairs) == [[]] * len(results)
    assert "epoch" in [change["what"] for change in results["wrapped"]["changes"]]
    assert not [
        path
        for _, folder in pairs
        for path in Path(folder).iterdir()
        if path.suffix in (".bin", ".pt", ".pth")
    ]


@pytest.mark.parametrize(("form", "named"), [("code", "mkdir"), ("stranger", "scales")])
def test_what_is_not_a_tensor_stops_the_plan_and_the_converter_alike(
    engine_python, forms, tmp_path, form, named
):
    error = run("prepare", around(forms / form), *ON_TRANSFORMERS, "--json").error
    assert (error["cause"], named in error["message"]) == ("weights-non-tensor", True)
    direct = [
        engine_python,
        workers.FOLDER,
        "conversion.convert_pickles",
        "--out",
        tmp_path,
        forms / form / "pytorch_model.bin",
    ]
    assert "weights-non-tensor" in subprocess.run(direct, capture_output=True, text=True).stdout
    assert not (forms / "code-ran").exists()


@pytest.mark.parametrize("form", ["zip", "old"])
def test_a_truncated_pickle_is_caught_by_the_plan(engine_python, forms, tmp_path, form):
    file = Path(shutil.copy(forms / form / "pytorch_model.bin", around(tmp_path / "cut")))
    os.truncate(file, file.stat().st_size - 100)
    assert run("plan", file.parent, "--json").error["cause"] == "weights-corrupt"


def test_old_4bit_lists_translate_and_dequantise_bit_for_bit(engine_python, tmp_path):
    source = around(tmp_path / "legacy")
    in_torch(engine_python, "make_legacy_variants", source)
    translated = succeed("prepare", source, *ON_TRANSFORMERS)["path"]
    plain = succeed("prepare", source, "--profile", "rtx-3090", "--backend", "tgi")["path"]
    pairs = [(source / "translated.expected", translated), (source / "plain.expected", plain)]
    assert in_torch(engine_python, "all_differences", pairs) == [[], []]


def test_the_3090_case(serve, old_engine_python, distilgpt2, tmp_path):
    source = tmp_path / "shell"
    assert (
        in_torch(old_engine_python, "make_shell", distilgpt2, source)
        == "'list' object has no attribute 'device'"
    )
    copy = Path(succeed("prepare", source, "--trust-remote-code")["path"])
    assert in_torch(old_engine_python, "differences", source.with_suffix(".expected"), copy) == []
    server = serve(source, "--trust-remote-code")
    assert (server.plan["quantization"], server.plan["command"][0]) == ("4bit", str(old_engine_python))
    assert server.complete("Monday, Tuesday, Wednesday,", max_tokens=3)["text"] == " Thursday, Friday"
    asked = server.complete("## human:What is the capital of France?|<end>|## assistant:", max_tokens=6)[
        "text"
    ]
    assert server.answer(max_tokens=6) == asked


def test_smollm_in_the_old_layout_knows_the_capital(serve, engine_python, smollm):
    assert "Paris" in serve(checkpoint(engine_python, "make_legacy_llama", smollm, OUT)).answer()


def test_an_opt_pickle_gives_the_originals_logits(engine_python, opt):
    assert in_torch(engine_python, "same_logits", opt, succeed("prepare", opt)["path"])


def test_a_hub_without_ranges_is_planned_again_after_the_download(engine_python, hub, tmp_path):
    hub.repos["org/legacy"], hub.has_ranges = around(tmp_path / "legacy"), False
    in_torch(engine_python, "make_legacy_variants", hub.repos["org/legacy"])
    assert succeed("plan", "org/legacy", env=hub.env)["quantization"] is None
    assert "4-bit layout" in [
        change["what"] for change in succeed("prepare", "org/legacy", env=hub.env)["changes"]
    ]


def copies(home):
    return sorted((home / "prepared").glob("*")) if (home / "prepared").exists() else []


@pytest.mark.parametrize("moment", ["*/model", "*/model/0.part", "*/model/1.part"])
def test_kill_9_leaves_no_half_copy_and_the_next_run_clears_up(engine_python, opt, home, spawn, moment):
    process = spawn(SERVE, "prepare", opt, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    eventually(lambda: list(home.glob(f"prepared/{moment}")) or process.poll() is not None)
    family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    process.send_signal(signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, family)))
    assert all(read_manifest(copy) for copy in copies(home) if not copy.name.startswith("."))
    path = Path(succeed("prepare", opt)["path"])
    assert (copies(home), bool(read_manifest(path))) == ([path], True)


def test_a_killed_conversion_is_not_called_damage(engine_python, opt, home, spawn):
    process = spawn(SERVE, "prepare", opt, "--json", stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    eventually(lambda: descendant(process, "conversion.convert_pickles")).kill()
    error = json.loads(process.communicate()[0])["error"]
    assert (error["cause"], error["phase"], "memory" in error["fix"], copies(home)) == (
        "killed",
        "prepare",
        True,
        [],
    )


def test_four_at_once_convert_once(engine_python, opt, home, spawn):
    before = fingerprint(opt)
    processes = [
        spawn(SERVE, "prepare", opt, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for _ in range(4)
    ]
    outputs = [process.communicate() for process in processes]
    assert {Path(out.strip()) for out, _ in outputs} == set(copies(home))
    assert (sum("Converting" in err for _, err in outputs), len(copies(home)), fingerprint(opt)) == (
        1,
        1,
        before,
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_full_disk(engine_python, opt, home):
    home.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", home], check=True)
    try:
        assert "prepared copy" in run("prepare", opt, "--json").error["message"]
        forced = run("prepare", opt, "--force", "--json")
        assert (forced.code, forced.error["cause"], copies(home)) == (3, "disk-full", [])
        subprocess.run(["mount", "-o", "remount,size=2g", home], check=True)
        assert read_manifest(Path(succeed("prepare", opt)["path"]))
    finally:
        subprocess.run(["umount", home], check=True)
