"""What llama.cpp and vLLM are asked to do for a model that embeds or reranks, and what they refuse."""

from itertools import pairwise

import pytest
from support.commands import in_process
from support.models import write_embedder, write_gguf, write_reranker

DECODER = {"model_type": "qwen3", "architectures": ["Qwen3Model"], "max_position_embeddings": 8192}


def plan(model, backend, *flags):
    made = in_process("plan", model, "--profile", "a10", "--backend", backend, *flags)
    return made, dict(pairwise(made["command"]))


def pooled_by(mode, **more):
    return {"1_Pooling/config.json": {"pooling_mode": mode, **more}}


@pytest.mark.parametrize(("mode", "step"), [("mean", "8192"), ("lasttoken", "512")])
def test_llamacpp_reads_a_whole_input_in_one_step_unless_its_last_token_will_do(tmp_path, mode, step):
    made, flags = plan(write_embedder(tmp_path, files=pooled_by(mode), **DECODER), "llamacpp")
    assert (made["context"], flags["--ubatch-size"], flags["--ctx-size"]) == (8192, step, "8193")
    assert made["memory"]["kv_cache"] > 0
    assert "--spec-type" not in flags


def test_the_users_batch_replaces_ours_in_the_command_and_in_the_memory(tmp_path):
    model = write_embedder(tmp_path)
    (usual, _), (larger, flags) = (
        plan(model, "llamacpp"),
        plan(model, "llamacpp", "--", "-b", "8192", "-ub", "8192"),
    )
    assert "--ubatch-size" not in flags
    assert larger["memory"]["overhead"] > usual["memory"]["overhead"]


def test_a_gguf_decoder_embeds_when_asked(tmp_path):
    made, flags = plan(write_gguf(tmp_path / "model.gguf", 1), "llamacpp", "--task", "embed")
    assert (made["task"], flags["--pooling"], "--chat-template-file" in flags) == ("embed", "last", False)


def test_vllm_is_never_left_to_size_a_cache_for_an_encoder(tmp_path):
    made, flags = plan(write_reranker(tmp_path), "vllm")
    assert (made["memory"]["kv_cache"], flags["--runner"]) == (0, "pooling")
    assert int(flags["--kv-cache-memory-bytes"]) > 0


WITHOUT_PROMPT = pooled_by("mean", include_prompt=False) | {
    "config_sentence_transformers.json": {"prompts": {"query": "Q: "}}
}


@pytest.mark.parametrize(
    ("backend", "model", "words"),
    [
        ("llamacpp", {"files": pooled_by("max")}, "pooling by max"),
        ("vllm", {"files": pooled_by(["cls", "mean"])}, "pooling by cls and mean"),
        ("vllm", {"files": WITHOUT_PROMPT}, "leaves out the prompt"),
        ("llamacpp", {"hidden_act": "relu"}, "the activation relu"),
        ("llamacpp", {"position_embedding_type": "relative_key"}, "relative positions"),
        ("llamacpp", {**DECODER, "is_causal": False}, "attention of its own"),
        ("vllm", {"model_type": "mpnet", "architectures": ["MPNetModel"]}, "MPNetModel"),
        ("lmdeploy", {}, "models that embed"),
    ],
)
def test_what_an_engine_would_compute_otherwise_is_refused(tmp_path, backend, model, words):
    refusal = in_process("plan", write_embedder(tmp_path, **model), "--profile", "a10", "--backend", backend)
    assert words in refusal["error"]["message"]
