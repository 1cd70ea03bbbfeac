"""serve plan MODEL --profile all"""

import pytest
from support.commands import in_process, run, succeed
from support.models import EIGHT_B, SEVENTY_B, write_model

from launcher.hardware.profiles import built_in

pytestmark = pytest.mark.slow

AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4}, "torch_dtype": "float16"}


def test_each_machine_gets_its_ordinary_document(home, tmp_path):
    model = write_model(tmp_path / "large", **SEVENTY_B)
    survey = in_process("plan", model, "--profile", "all")
    documents = {document.pop("profile"): document for document in survey["profiles"]}
    assert (survey["ok"], survey["schema"], documents.keys()) == (True, 1, built_in().keys())
    assert (documents["cpu-16gb"]["ok"], documents["b200"]["ok"]) == (False, True)
    for name in ("rtx-4090", "b200"):
        assert documents[name] == in_process("plan", model, "--profile", name)
    ours, alone = documents["cpu-16gb"], in_process("plan", model, "--profile", "cpu-16gb")
    assert (ours["error"]["message"], ours["rejected"]) == (alone["error"]["message"], alone["rejected"])


def test_the_table_goes_from_small_to_large_whatever_files_are_around(home, tmp_path):
    model = write_model(tmp_path / "large", **SEVENTY_B)
    for name in ("all", "ALL", "t4", "cpu-16gb"):
        (tmp_path / name).write_text("not a profile")
    lines = run("plan", model, "--profile", "ALL", cwd=tmp_path, env={"COLUMNS": "80"}).out.splitlines()
    rows = {line.split()[0]: line for line in lines if line and line.split()[0] in built_in()}
    assert (rows.keys(), max(map(len, lines)) <= 80) == (built_in().keys(), True)
    assert [name for name in rows if name in ("t4", "h100", "b200")] == ["t4", "h100", "b200"]
    assert "refused: llamacpp needs" in rows["cpu-16gb"]
    assert {"bfloat16", "32768"} <= set(rows["b200"].split())


def test_the_hub_is_asked_no_more_than_for_one_machine(hub, home, tmp_path):
    hub.repos["org/medium"] = write_model(tmp_path / "medium", **EIGHT_B)
    hub.repos["org/medium-awq"] = write_model(tmp_path / "awq", **EIGHT_B | AWQ)
    hub.tags["org/medium-awq"] = ["base_model:quantized:org/medium"]
    one = succeed("plan", "org/medium", "--profile", "rtx-4060-laptop", env=hub.env)
    searches, hub.searches = hub.searches, 0
    every = succeed("plan", "org/medium", "--profile", "all", env=hub.env)["profiles"]
    assert {"profile": "rtx-4060-laptop", **one} in every
    assert hub.searches == searches > 0


def test_a_refusal_that_no_machine_would_change_is_said_once(home, tiny):
    error = in_process("plan", tiny, "--profile", "all", "--context", "99999")["error"]
    assert (error["cause"], error["commands"]) == ("context-too-long", [f"serve plan {tiny} --profile all"])


@pytest.mark.parametrize("command", ["run M --port 0", "prepare M", "k8s M --image a/b:1", "doctor"])
def test_other_commands_refuse_it(home, tiny, command):
    words = [tiny if word == "M" else word for word in command.split()]
    error = in_process(*words, "--profile", "All")["error"]
    assert (error["cause"], "only for `serve plan`" in error["message"]) == ("usage", True)
