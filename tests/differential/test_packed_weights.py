"""Each quantised layout that llama.cpp is offered is converted and served, and compared with transformers."""

import json
import os
from pathlib import Path

import pytest
from launcher.backends.llamacpp.install.features import read_table
from support.commands import Server
from support.engines import WITH_ENGINES
from support.miniatures import made_by

pytestmark = pytest.mark.slow

UNPACKED = """
    fp8-blocks fp8-tensors bsgemm-moe mxfp8 gptq gptq-side-file modelopt-fp8
    float-quantized naive-quantized int-quantized pack-quantized
""".split()
KEPT = ["nvfp4-pack-quantized", "mixed-precision", "modelopt-nvfp4"]
ROUNDING = 0.1  # llama.cpp multiplies quantised weights by activations in 8 bits.


@pytest.fixture(scope="module")
def gpt_oss(engine_python, smollm):
    return made_by("packed.py", engine_python, smollm, "mxfp4") / "mxfp4"


@pytest.fixture(scope="module")
def others(engine_python, smollm):
    return made_by("packed.py", engine_python, smollm, *UNPACKED, *KEPT)


def compare(model, *flags, converted=None, env=WITH_ENGINES):
    """Returns the plan, and the size of the file that was served."""
    expected = json.loads(model.with_name(f"{model.name}.json").read_text())
    flags += ("--backend", "llamacpp", "--context", 128, "--no-install")
    with Server(converted or model, *flags, env=env) as server:
        for case in expected["next"]:
            (best,) = server.complete(case["prompt"], max_tokens=1, logprobs=5)["logprobs"]["top_logprobs"]
            assert sorted(best.values(), reverse=True) == pytest.approx(case["logprobs"], abs=ROUNDING)
        assert expected["tokens"] >= 3, "the case proves too little"
        assert server.complete(expected["prompt"], max_tokens=expected["tokens"])["text"] == expected["text"]
    command = server.plan["command"]
    return server.plan, Path(command[command.index("--model") + 1]).stat().st_size


def changed(plan, what):
    return next((change["to"] for change in plan["changes"] if change["what"] == what), None)


def assert_weights_were_predicted(plan, file_size):
    vocabulary = 1_800_000  # in the header
    assert plan["memory"]["weights"] == pytest.approx(file_size - vocabulary, rel=0.01)


def test_gpt_oss_keeps_its_mxfp4_experts(llama_server, gpt_oss, home):
    plan, file_size = compare(gpt_oss, "--dtype", "float16")
    assert (plan["quantization"], changed(plan, "weights")) == ("mxfp4", "GGUF MXFP4 and F16")
    assert_weights_were_predicted(plan, file_size)


def test_gpt_oss_with_the_rest_in_8_bits(llama_server, gpt_oss, home):
    plan, file_size = compare(gpt_oss, "--quantize", "8bit")
    assert (plan["quantization"], changed(plan, "weights")) == ("mxfp4", "GGUF MXFP4 and Q8_0")
    assert_weights_were_predicted(plan, file_size)


def test_gpt_oss_on_the_ready_build(ready_server, as_gguf, gpt_oss, home):
    on_path = {"PATH": f"{ready_server.parent}:{os.environ['PATH']}"}
    plan, _ = compare(gpt_oss, converted=as_gguf(gpt_oss, "--dtype", "bfloat16"), env=on_path)
    assert (plan["quantization"], plan["command"][0]) == ("MXFP4_MOE", str(ready_server))


@pytest.mark.parametrize("name", UNPACKED)
def test_another_layout_is_unpacked(llama_server, others, home, name):
    plan, _ = compare(others / name, "--quantize", "8bit")
    assert changed(plan, "weights") == "GGUF Q8_0"


@pytest.mark.parametrize("name", KEPT)
def test_another_layout_keeps_its_nvfp4(llama_server, others, home, name):
    plan, file_size = compare(others / name, "--dtype", "float16")
    assert changed(plan, "weights") == "GGUF NVFP4 and F16"
    assert_weights_were_predicted(plan, file_size)


def test_every_method_of_the_converter_has_a_case():
    table = read_table()
    methods = {*table["unpacked methods"], *table["unpacked compressed-tensors formats"]}
    methods -= {"compressed-tensors", "modelopt_mixed"}  # The cases have the first's formats, and its twin.
    methods.remove("bitnet")  # It is refused.
    assert [method for method in methods if not any(name.startswith(method) for name in UNPACKED)] == []
