"""A miniature of each architecture on the real engines, compared with `tokenizers` and `transformers`.

A seeded sample runs by default. ARCHITECTURES=all runs every one, and ARCHITECTURES="llama gpt2" those two.
"""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from launcher.backends.llamacpp.conversion.lost_keys import TABLE
from support import engine_rigs
from support.commands import CACHE, Server

from launcher.config import load_settings
from launcher.facts.gather import gather_facts
from launcher.models.answer_rules import read_answer_rules

pytestmark = pytest.mark.slow

TOOLS = Path(__file__).with_name("architectures")
ROWS = json.loads(TABLE.read_text())
ALIKE = [name for name, row in ROWS.items() if row["outcome"] == "alike"]
CARRIED = ["mistral+window", "llama+yarn", "gpt_neox+base"]
SAMPLE = random.Random(25).sample(ALIKE, 2)
# The converter takes only their own tokenizers or vocabulary sizes. The survey compares them without one.
WITH_OWN_TOKENIZER = ("deepseek_v32", "hunyuan_v1_moe", "mamba2", "qwen3_5_moe_text")
ON_GPU_ENGINES = {
    "vllm_on_cpu": ["mistral+wide+window", "qwen2+wide", "qwen3+wide", "phi3+wide", "granite+wide"],
    "lmdeploy": ["mistral+wide+window", "qwen2+wide", "qwen3+wide", "llama+wide+yarn"],
    "mii": ["mistral+wide", "qwen2+wide", "llama+wide"],
}


def chosen_cases():
    asked = os.environ.get("ARCHITECTURES", "").split()
    if not asked:
        return [("llamacpp", CARRIED[0]), ("llamacpp", SAMPLE[0]), ("transformers", SAMPLE[1])]
    if asked != ["all"]:
        return [(rig, name) for rig in ("llamacpp", "transformers") for name in asked]
    return [
        *(("llamacpp", name) for name in [*CARRIED, *ROWS] if name in CARRIED + ALIKE),
        *(("transformers", name) for name in [*CARRIED, *ROWS]),
        *((rig, name) for rig, names in ON_GPU_ENGINES.items() for name in names),
    ]


@pytest.fixture(scope="module")
def miniatures(request, engine_python, smollm):
    """The folder with NAME and NAME.json, for each test that is selected."""
    items = (item for item in request.session.items if item.originalname == "test_the_reply_is_the_libraries")
    names = sorted({item.callspec.params["name"] for item in items})
    folder = CACHE / "miniatures"
    with FileLock(f"{folder}.lock"):
        subprocess.run([engine_python, TOOLS / "references.py", smollm, folder, *names], check=True)
    return folder


@pytest.mark.parametrize(("rig", "name"), chosen_cases())
def test_the_reply_is_the_libraries(request, miniatures, tmp_path, rig, name):
    record = json.loads((miniatures / f"{name}.json").read_text())
    if "unbuilt" in record:
        assert name not in ALIKE, record
        pytest.skip(f"transformers makes no miniature: {record['unbuilt']}")
    backend = rig.partition("_")[0]
    if ROWS.get(name, {}).get("class", "").endswith("ForConditionalGeneration"):
        pytest.skip("the miniature lacks the processors that a model for images needs")
    if backend == "llamacpp" and name in WITH_OWN_TOKENIZER:
        pytest.skip("the converter does not take the miniature's tokenizer")
    if backend == "llamacpp":
        request.getfixturevalue("llama_server")
    start = getattr(engine_rigs, "transformers" if backend == "llamacpp" else rig)
    dtype = "float16" if backend in ("lmdeploy", "mii") else "float32"
    with start(request.getfixturevalue, tmp_path) as ((_, *flags), env):
        flags += ["--backend", backend, "--context", 256, "--dtype", dtype, "--concurrency", 1]
        with Server(miniatures / name, *flags, env=env) as server:
            replies = [ask(server, case["body"]) for case in record["cases"]]
    assert len(record["cases"][1]["tokens"]) >= 3, "the case proves too little"
    for case, (prompt, *reply) in zip(record["cases"], replies, strict=True):
        assert prompt == case["prompt"]
        assert reply == [case["text"].strip(), case["finish_reason"], len(prompt), len(case["tokens"])]


def ask(server, body):
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    reply = server.request(route, {**body, "temperature": 0})
    assert reply.status == 200, reply.text
    (choice,) = reply.json["choices"]
    text = choice["message"]["content"] if "messages" in body else choice["text"]
    usage = reply.json["usage"]
    prompt = server.request("/tokenize", {key: body[key] for key in body if key != "max_tokens"}).json[
        "tokens"
    ]
    return prompt, text.strip(), choice["finish_reason"], usage["prompt_tokens"], usage["completion_tokens"]


def test_the_prepared_file_has_its_end_tokens_and_sampling(as_gguf, engine_python, smollm, tmp_path):
    subprocess.run([engine_python, TOOLS / "references.py", smollm, tmp_path, "mixtral"], check=True)
    stated = {"eos_token_id": [2, 300, 301, 302], "do_sample": False, "top_k": 7}
    (tmp_path / "mixtral/generation_config.json").write_text(json.dumps(stated))
    file = as_gguf(tmp_path / "mixtral", "--dtype", "float32")
    (model,) = gather_facts(str(file), load_settings({}), to_run=False).models
    rules = read_answer_rules(model)
    assert list(rules.end_tokens) == [2, 300, 301, 302]
    assert (rules.sampling["temperature"], rules.sampling["top_k"]) == (0, 7)


def test_the_table_of_lost_keys_is_what_the_pinned_engines_do(engine_python, llama_server, tmp_path):
    """One architecture, surveyed again. The backend's README says how to renew the table."""
    (tree,) = llama_server.parents[2].glob("llamacpp-source-*/tree")
    survey = [engine_python, TOOLS / "survey.py", tree, tmp_path, llama_server, "--only", "qwen3_moe"]
    subprocess.run(survey, check=True)
    table = subprocess.run([sys.executable, TOOLS / "table.py", tmp_path], check=True, capture_output=True)
    assert json.loads(table.stdout) == {"qwen3_moe": ROWS["qwen3_moe"]}
