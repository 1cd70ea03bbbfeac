"""Rerankers that score by a yes and a no token, against each model card's own method."""

import random
import struct
import subprocess
import sys

import pytest
from support.commands import in_process
from support.engines import HOME, OUT, WITH_ENGINES, checkpoint, in_torch, reference_answer
from support.models import write_model, write_reranker

from launcher.models.formats.output_layer import ENCODINGS

TOOLS = "reranker_tools.py"
NAMES = {
    "qwen3": "Qwen3-Reranker-0.1B",
    "classifier": "Qwen3-Reranker-0.1B-seq-cls",
    "mxbai": "mxbai-rerank-tiny-v2",
    "bge": "bge-reranker-v2-gemma",
    "cross-encoder": "tuned",
}
QUERY = "Who wrote Hamlet?"
DOCUMENTS = ["Shakespeare wrote it.", "", "Bees make {{ honey }}.\n", "很多年 " * 40]
INSTRUCTIONS = [None, "Find the author."]
QWEN3 = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
CARD = ("--profile", "rtx-4090")


def tiny_reranker(python, kind, folder):
    made = checkpoint(python, "make", kind, OUT, tools=TOOLS)
    expected = reference_answer(python, "score", kind, str(made), QUERY, DOCUMENTS, INSTRUCTIONS, tools=TOOLS)
    (folder / NAMES[kind]).symlink_to(made)
    return folder / NAMES[kind], expected


def scores(server, documents=DOCUMENTS, **fields):
    reply = server.request("/v1/rerank", {"query": QUERY, "documents": documents, **fields})
    assert reply.status == 200, reply.text
    return [each["relevance_score"] for each in sorted(reply.json["results"], key=lambda each: each["index"])]


def prompt_of(plan):
    return next((change for change in plan["changes"] if change["what"] == "rerank prompt"), None)


@pytest.mark.parametrize("engine", ["transformers", "llamacpp", "vllm"])
@pytest.mark.parametrize("kind", NAMES)
def test_scores_are_the_model_cards(engine_python, smollm, serve, tmp_path, request, kind, engine):
    python = (
        request.getfixturevalue("sentence_transformers_python") if kind == "cross-encoder" else engine_python
    )
    folder, expected = tiny_reranker(python, kind, tmp_path)
    flags = ["--backend", engine, "--dtype", "float32"]
    if engine == "vllm":
        flags += ["--engine-python", request.getfixturevalue("vllm_python")]
    if engine == "llamacpp":
        request.getfixturevalue("llama_server")
    server = serve(folder, *flags, env=WITH_ENGINES)
    assert max(expected[0]) - min(expected[0]) > 0.03, "the documents must score differently"
    assert scores(server) == pytest.approx(expected[0], abs=2e-3)
    assert scores(server, instruction=INSTRUCTIONS[1]) == pytest.approx(expected[1], abs=2e-3)

    # Truncating keeps the end of the prompt, so it gives the score of a shorter document.
    long = {"query": QUERY, "documents": ["one " * 2000]}
    assert server.request("/v1/rerank", long).json["error"]["code"] == "context_length_exceeded"
    short = server.request("/v1/rerank", {**long, "documents": [("one " * 30).strip()]}).json
    cut = scores(server, long["documents"], truncate_prompt_tokens=short["usage"]["prompt_tokens"])
    assert cut == pytest.approx([short["results"][0]["relevance_score"]], abs=1e-3)


def test_a_gguf_file_that_was_converted_to_generate_reranks(engine_python, smollm, as_gguf, serve, tmp_path):
    folder, expected = tiny_reranker(engine_python, "qwen3", tmp_path)
    (tmp_path / "plain").symlink_to(folder)  # Under its own name, the converter would give it a head.
    file = as_gguf(tmp_path / "plain", "--quantize", "8bit")
    server = serve(file, "--task", "rerank", env=WITH_ENGINES)
    assert scores(server) == pytest.approx(expected[0], abs=0.03)


def test_a_gguf_file_with_llama_cpps_own_head_reranks(engine_python, smollm, llama_server, serve, tmp_path):
    folder, expected = tiny_reranker(engine_python, "qwen3", tmp_path)
    converter = next(HOME.glob("engines/llamacpp-source-*/tree/convert_hf_to_gguf.py"))
    command = [engine_python, converter, folder, "--outfile", tmp_path / "ranks.gguf", "--outtype", "f32"]
    subprocess.run(command, check=True, capture_output=True)
    server = serve(tmp_path / "ranks.gguf", env=WITH_ENGINES)
    assert (server.plan["task"], prompt_of(server.plan)) == ("rerank", None)
    assert scores(server) == pytest.approx(expected[0], abs=0.01)
    assert server.request("/v1/rerank", {"query": "a", "documents": ["b"], "instruction": "c"}).status == 400


@pytest.mark.parametrize("kind", ["8", "12", "13", "14", "30"])
def test_quantised_rows_are_read_as_llama_cpp_reads_them(engine_python, llama_server, tmp_path, kind):
    encoding = ENCODINGS[kind]
    block = bytearray(random.Random(0).randbytes(encoding.size))
    if kind in ("12", "13"):
        block[:4] = struct.pack("<ee", 0.5, 0.25)
    (tmp_path / "block").write_bytes(block)
    tree = next(HOME.glob("engines/llamacpp-source-*/tree"))
    expected = in_torch(engine_python, "dequantize", tree, tmp_path / "block", int(kind), tools=TOOLS)
    assert list(encoding.decode(bytes(block))) == pytest.approx(expected)


def test_the_reported_case_is_planned(shared, tmp_path):
    case = shared / "cases/reports/qwen3-reranker"
    subprocess.run([sys.executable, case.with_name("build.py"), case, tmp_path / "out"], check=True)
    plan = in_process("plan", tmp_path / "out", "--task", "rerank", "--profile", case / "profile.toml")
    assert (plan["task"], plan["backend"], prompt_of(plan)["to"]) == ("rerank", "vllm", "Qwen3-Reranker")


@pytest.mark.parametrize(
    ("name", "flags", "task", "is_assumed"),
    [
        ("Qwen3-Reranker-4B", (), "rerank", False),
        ("Qwen3-Reranker-4B", ("--task", "generate"), "generate", None),
        ("Qwen3-4B", (), "generate", None),
        ("my-tune", ("--task", "rerank"), "rerank", True),
    ],
)
def test_the_name_or_the_task_says_that_it_reranks(tmp_path, name, flags, task, is_assumed):
    plan = in_process("plan", write_model(tmp_path / name, **QWEN3), *CARD, *flags)
    prompt = prompt_of(plan)
    assert (plan["task"], prompt and "assumed" in prompt["why"]) == (task, is_assumed)


def test_another_classifier_still_reads_a_plain_pair(tmp_path):
    folder = write_reranker(
        tmp_path / "tuned", model_type="qwen3", architectures=["Qwen3ForSequenceClassification"]
    )
    plan = in_process("plan", folder, *CARD, "--task", "rerank")
    assert (plan["task"], prompt_of(plan)) == ("rerank", None)
