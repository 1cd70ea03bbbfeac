"""What each build of llama.cpp reads is taken from the engine. Anything else is refused by name, in the plan."""

import json
import os
import re
import runpy
import subprocess
import sys
from itertools import pairwise

import pytest
from launcher.backends import common
from launcher.backends.llamacpp.conversion import packing
from launcher.backends.llamacpp.install import binary, features, ready_build
from launcher.backends.llamacpp.install.features import Feature
from support.commands import ROOT, Server, in_process, run
from support.engines import WITH_ENGINES
from support.gguf_files import write_file, write_model_file, write_split
from support.models import EIGHT_B, write_model
from support.ollama import write_stored_model

from launcher.models.formats.gguf_header import FILE_TYPES, TENSOR_TYPES

BPE = {"tokenizer.ggml.model": "gpt2"}


def plan(model, *flags, profile="rtx-4090"):
    return in_process("plan", model, "--profile", profile, *flags)


def build_of(made):
    return "ready" if "conda-forge's llama.cpp" in made["install"][0]["what"] else "source"


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts/list_gguf_tables.py"))


@pytest.fixture(scope="module")
def tree(llama_server):
    (found,) = llama_server.parents[2].glob("llamacpp-source-*/tree")
    return found


def test_the_tables_are_those_of_the_pinned_source(script, tree):
    table = dict(features.read_table())
    del table["builds"]
    assert table == script["source_facts"](tree)
    assert features.known_features() == script["source_features"](tree)
    assert script["format_types"](tree) == {"tensor types": TENSOR_TYPES, "file types": FILE_TYPES}
    for name, variable in script["CLASS_TABLES"].items():
        assert common.architectures(name) == set(script["converted_classes"](tree, variable))
    assert sorted(packing.OBJECTIONS) == table["unpacked methods"]


def candidates(tree):
    """All that the source knows; and what it has only a name or a number for."""
    names = re.findall(r'\{ LLM_ARCH_\w+, +"([^"]+)"', (tree / "src/llama-arch.cpp").read_text())
    named = {Feature("architecture", name) for name in names if name != "clip"}
    return features.known_features() | named | {Feature("tensor type", str(number)) for number in range(50)}


def test_our_build_knows_what_the_table_says(script, tree, llama_server):
    assert script["known_to"](llama_server, candidates(tree)) == features.known_features()


def test_the_ready_build_knows_what_the_table_says(script, tree, ready_server):
    known = features.known_features(ready_build.NEWEST_RELEASE)
    assert script["known_to"](ready_server, candidates(tree)) == known


def test_each_release_that_may_be_installed_has_a_table():
    oldest = {*ready_build.OLDEST_RELEASE.values(), *ready_build.OLDEST_RELEASE_FOR_CUDA.values()}
    assert {*map(str, oldest), str(ready_build.NEWEST_RELEASE), "source"} == set(
        features.read_table()["builds"]
    )


def test_the_engine_agrees_on_the_size_of_each_block(llama_server, tmp_path):
    """It checks that each tensor begins where the one before it ends. No file has Q8_1, a type of activations."""
    names = [name for name, *_ in TENSOR_TYPES.values() if name != "Q8_1"]
    tensors = {name: ((32, 256), name) for name in names} | {"last": ((1,), "F32")}
    file = write_file(tmp_path / "types.gguf", {"general.architecture": "none"}, tensors)
    assert "unknown model architecture" in binary.start_without_weights(str(llama_server), model=str(file))


@pytest.mark.parametrize(
    ("header", "cause", "named"),
    [
        ({"kind": "bitnet-25"}, "architecture-unsupported", "architecture bitnet-25"),
        ({"kind": "gptj"}, "architecture-unsupported", "architecture gptj"),
        ({"weights": 31}, "quantization-unsupported", "tensor type 31"),
        ({"tensors": {"output.weight": ((8, 256), 144)}}, "quantization-unsupported", "tensor type 144"),
        ({**BPE, "tokenizer.ggml.pre": "new"}, "architecture-unsupported", "pre-tokenizer new"),
        ({"tokenizer.ggml.model": "new"}, "architecture-unsupported", "tokenizer new"),
        ({"kind": "flux", "block_count": None}, "architecture-unsupported", "architecture flux"),
    ],
)
def test_what_no_build_reads_is_refused_before_any_download(hub, tmp_path, home, header, cause, named):
    hub.repos["org/m"] = write_model_file(tmp_path / "repo/m-Q4_K_M.gguf", **header).parent
    error = run("org/m", "--json", "--port", 0, "--no-install", env=hub.env).error
    assert (error["cause"], error["phase"], named in error["message"]) == (cause, "plan", True)
    assert hub.downloaded == []


def test_the_report_of_a_foreign_tensor_type(shared, tmp_path):
    case = shared / "cases/reports/gguf-foreign-tensor-type"
    subprocess.run([sys.executable, case.with_name("build.py"), case, tmp_path], check=True)
    message = plan(tmp_path, profile=case / "profile.toml")["error"]["message"]
    assert "architecture bitnet-b1.58 or tensor type 36" in message
    assert plan(tmp_path, "--force", profile=case / "profile.toml")["ok"]


def test_of_several_files_one_that_the_engine_cannot_read_is_passed_over(tmp_path):
    for name, weights in {"Q8_0": "Q8_0", "Q6_K": "Q6_K", "Q4_K_M": "Q4_K"}.items():
        foreign = {"output.weight": ((8, 256), 144)} if name != "Q4_K_M" else {}
        write_model_file(tmp_path / f"m-{name}.gguf", weights=weights, tensors=foreign)
    write_split(tmp_path / "m-IQ5_KS", 3, weights=152, blocks=range(24))
    assert plan(tmp_path)["quantization"] == "Q4_K_M"


@pytest.mark.parametrize(
    ("header", "builds"),
    [
        ({"kind": "mistral3"}, ["ready", "ready", "ready"]),
        ({"kind": "bert"}, ["source", "source", "source"]),
        ({"kind": "qwen35"}, ["source", "ready", "ready"]),
        ({"weights": "NVFP4"}, ["source", "source", "ready"]),
        ({"weights": "Q2_0"}, ["source", "source", "source"]),
        ({**BPE, "tokenizer.ggml.pre": "minicpm5"}, ["source", "source", "source"]),
    ],
)
def test_a_ready_build_is_taken_if_its_oldest_release_reads_the_file(tmp_path, header, builds):
    file = write_model_file(tmp_path / "m.gguf", **header)
    assert [build_of(plan(file, profile=name)) for name in ("rtx-4090", "t4", "rx-7900xtx")] == builds


def test_the_users_own_build_is_asked(ready_server, tmp_path):
    """conda-forge's build is older than the pinned source."""
    env = {"PATH": f"{ready_server.parent}:{os.environ['PATH']}"}
    known, newer = (write_model_file(tmp_path / f"{kind}.gguf", kind) for kind in ("qwen35", "laguna"))
    assert run("plan", known, "--json", env=env).json["command"][0] == str(ready_server)
    error = run("plan", newer, "--json", env=env).error
    assert (str(ready_server) in error["message"], "take it off PATH" in error["fix"]) == (True, True)


def test_a_fork_may_read_what_the_pinned_source_does_not(llama_server, tmp_path):
    """The stand-in for a fork is the real server, without its complaint about the architecture."""
    fork = tmp_path / "bin/llama-server"
    fork.parent.mkdir()
    fork.write_text(
        f'#!/bin/sh\n"{llama_server}" "$@" 2>&1 | sed "s/unknown model architecture/no weights/"\n'
    )
    fork.chmod(0o755)
    env = {"PATH": f"{fork.parent}:{os.environ['PATH']}"}
    assert run("plan", write_model_file(tmp_path / "a.gguf", "forked"), "--json", env=env).json["ok"]
    error = run("plan", write_model_file(tmp_path / "b.gguf", "forked", 36), "--json", env=env).error
    assert "know the tensor type 36 of" in error["message"]


def tensor(name, rows=8):
    return {"tensors": {name: ((rows, 1024), "F16")}}


@pytest.mark.parametrize(
    ("kind", "header", "named"),
    [
        ("gptoss", {}, "gptoss in place of gpt-oss"),
        ("glm4moelite", {}, "glm4moelite"),
        ("olmo3", {}, "olmo3"),
        ("qwen25vl", {}, "qwen25vl"),
        ("gemma3", tensor("v.patch_embd.weight"), "image encoder"),
        ("gemma3", tensor("dense.0.weight"), "dense.0.weight"),
        ("gemma3", tensor("token_embd.weight", 1999), "2000 tokens, and 1999 rows"),
        ("gemma3n", tensor("per_layer_token_embd.weight", 1744), "1744 rows"),
        ("gemma4", {"tokenizer.ggml.model": "llama"}, "SentencePiece"),
        ("lfm2", tensor("output_norm.weight"), "output_norm.weight"),
        ("qwen3next", tensor("blk.1.ssm_dt"), "blk.1.ssm_dt"),
        ("qwen35", {"ssm.v_head_reordered": True}, "v_head_reordered"),
        ("qwen35moe", tensor("mtp.fc.weight"), "mtp.fc.weight"),
        ("mistral3", {"rope.scaling_beta": 0.1}, "scaling_beta"),
        ("nemotron_h_moe", tensor("blk.1.ffn_latent_in.weight"), "ffn_latent_in"),
        ("bert", {"tokenizer.ggml.precompiled_charsmap": ["A"] * 2000}, "table of characters"),
    ],
)
def test_a_layout_that_only_ollama_reads_is_refused(tmp_path, monkeypatch, kind, header, named):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    write_model_file(write_stored_model(tmp_path, "registry.ollama.ai/library/m/latest"), kind, **header)
    error = plan("ollama://m")["error"]
    assert (named in error["message"], "only Ollama" in error["message"]) == (True, True), error
    assert ("gpt-oss-20b-GGUF" if kind == "gptoss" else "Hub") in error["fix"]


@pytest.mark.parametrize(
    ("kind", "header"),
    [
        ("lfm2", tensor("token_embd_norm.weight")),
        ("qwen3next", tensor("blk.1.ssm_dt.bias")),
        ("gemma3n", tensor("per_layer_token_embd.weight", 2000)),
        ("gemma3", {"rope.freq_base": 1e6}),
    ],
)
def test_llamacpps_own_layout_of_those_families_is_served_as_it_is(tmp_path, kind, header):
    made = plan(write_model_file(tmp_path / "m.gguf", kind, **header))
    assert [change for change in made["changes"] if "lacks this key" in change["why"]] == []


def test_llama_3_without_its_pre_tokenizer_is_given_it(tmp_path):
    file = write_model_file(tmp_path / "m.gguf", **BPE, **{"tokenizer.ggml.bos_token_id": 128000})
    assert ("--override-kv", "tokenizer.ggml.pre=str:llama-bpe") in pairwise(plan(file)["command"])
    own = plan(file, "--", "--override-kv", "tokenizer.ggml.pre=str:default")
    assert "llama-bpe" not in json.dumps(own)


def test_ollamas_gemma_3_answers_as_llamacpps_own(as_gguf, engine_python, smollm, tmp_path, home):
    """Ollama's file has the RoPE bases under other keys, and no epsilon."""
    tools = ROOT / "tests/differential/architectures"
    subprocess.run([engine_python, tools / "references.py", smollm, tmp_path, "gemma3_text"], check=True)
    header, _, rest = (
        as_gguf(tmp_path / "gemma3_text", "--dtype", "float32").read_bytes().partition(b"tokenizer.")
    )
    renamed = {
        "rope.freq_base": "rope.global.freq_base",
        "rope.freq_base_swa": "rope.local.freq_base",
        "attention.layer_norm_rms_epsilon": "some.unrelated.key.name",  # The header keeps its length.
    }
    for names in renamed.items():
        old, new = (len(key).to_bytes(8, "little") + key for key in (f"gemma3.{n}".encode() for n in names))
        assert old in header
        header = header.replace(old, new)
    (tmp_path / "ollama.gguf").write_bytes(header + b"tokenizer." + rest)
    case = json.loads((tmp_path / "gemma3_text.json").read_text())["cases"][1]
    with Server(tmp_path / "ollama.gguf", "--context", 256, env=WITH_ENGINES) as server:
        assert (
            server.complete(case["prompt"], max_tokens=len(case["tokens"]))["text"].strip()
            == case["text"].strip()
        )
    assert sum("lacks this key" in change["why"] for change in server.plan["changes"]) == 3


def compressed(format, **weights):
    groups = {"group_0": {"weights": {"num_bits": 4, "type": "int", "strategy": "group", **weights}}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.mark.parametrize(
    ("described", "named"),
    [
        ({"quant_method": "awq"}, "awq checkpoints"),
        ({"quant_method": "mxfp4"}, "mxfp4 checkpoints of LlamaForCausalLM"),
        ({"quant_method": "gptq", "bits": 3}, "of 3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin layout"),
        ({"quant_method": "gptq", "dynamic": {"+:.*mlp": {"bits": 8}}}, "differ in bits"),
        ({"quant_method": "bitnet"}, "bitnet checkpoints"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (compressed("pack-quantized", strategy="channel"), "for each channel"),
        (compressed("pack-quantized", actorder="group"), "activation order"),
        (compressed("int-quantized", strategy="channel", symmetric=False), "zero points"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("mxfp4-pack-quantized"), "mxfp4-pack-quantized"),
        (compressed("pack-quantized") | {"transform_config": {"config_groups": {"u": {}}}}, "rotated"),
    ],
)
def test_what_the_converter_cannot_unpack_is_refused_by_name(tmp_path, described, named):
    model = write_model(tmp_path, **EIGHT_B, quantization_config={"bits": 4, **described})
    error = plan(model, "--backend", "llamacpp")["error"]
    assert (error["cause"], named in error["message"]) == ("quantization-unsupported", True), error
