"""Both of vLLM's pinned releases judge our commands and our sizes for its cache, without a GPU."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from launcher.backends import common
from launcher.backends.vllm import parsers, prompts
from launcher.backends.vllm.api import API
from launcher.backends.vllm.releases import FOR_CUDA_12, NEWEST
from launcher.backends.vllm.reply_end import LIMIT_TOO_LARGE
from support.cache_shapes import CACHE_SHAPES
from support.commands import ROOT
from support.contracts import ask, real_engine
from support.drafter_models import LAYOUTS, write_drafter
from support.models import (
    SEVEN_B,
    TINY,
    with_prediction_head,
    write_embedder,
    write_model,
    write_reranker,
    write_thinking_model,
)
from support.template_calls import ARGUMENTS, MARKER, TOOLS, collection, written_call
from tokenizers import Tokenizer

from launcher.backend import EngineArguments, Environment, Site
from launcher.config import Settings
from launcher.facts.gather import gather_facts
from launcher.models.answer_rules import read_answer_rules
from launcher.planning.planner import make_plan

pytestmark = pytest.mark.slow

QWEN = {**SEVEN_B, "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 2}
VISION = {**QWEN, "architectures": ["LlavaForConditionalGeneration"], "vision_config": {"hidden_size": 64}}
MIXTRAL = {**QWEN, "model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 8}
STEPS = "<|im_start|>Steps:\n\n1. {{ 2 }}\n"
HEADED = "Qwen3_5ForCausalLM"
SETUPS = {
    "one request": {"profile": "h100", "context": 8192, "concurrency": 1},
    "short requests": {"profile": "h100", "context": 2000, "concurrency": 8},
    "tensor parallel": {"profile": "h100:4", "engine_args": ("-tp", "4")},
    "pipeline parallel": {"profile": "h100:2", "concurrency": 16, "engine_args": ("-pp", "2")},
}


def plan(release, folder, machine=(), **options):
    facts = gather_facts(str(folder), Settings(backend="vllm", **options), to_run=False)
    driver = {"driver_cuda": (13, 0) if release is NEWEST else (12, 8)}
    return make_plan(replace(facts, machine=replace(facts.machine, **driver, **dict(machine))))


def commands_to_parse(release, folder):
    text = write_model(folder / "text", chat_template="{{ tools }}<tool_call>", **QWEN)
    thinking = write_thinking_model(folder / "thinking", **QWEN)
    return [
        plan(release, thinking, profile="a10"),
        plan(release, text, profile="a10:2"),
        plan(release, text, profile="a10", on_demand=True),
        plan(release, text, profile="rtx-2080ti", quantize="8bit"),
        plan(release, text, profile="a10", nodes=2, node_rank=1, leader="head"),
        plan(release, text, {"wsl": True}, profile="rtx-4090", cache_bits=8),
        plan(release, text, profile="b200"),
        plan(release, write_model(folder / "vision", **VISION), profile="rtx-5090"),
        plan(release, write_model(folder / "experts", **MIXTRAL), profile="b200"),
        plan(
            release,
            folder / "experts",
            profile="h100:4",
            prefer="throughput",
            engine_args=("-dp", "2", "-tp", "2"),
        ),
    ]


def commands_to_pool(release, folder):
    """By the pooling that vLLM is to choose."""
    first = {"1_Pooling/config.json": {"pooling_mode": "cls"}}
    decoder = {**QWEN, "architectures": ["Qwen3Model"], "max_position_embeddings": 32768}
    last = {"1_Pooling/config.json": {"pooling_mode": "lasttoken"}}
    models = [
        ("MEAN", write_embedder(folder / "mean")),
        ("MEAN", write_embedder(folder / "mean-decoder", **decoder)),
        ("CLS", write_embedder(folder / "first", files=first)),
        ("LAST", write_embedder(folder / "last", files=last, **decoder)),
        ("CLS", write_reranker(folder / "reranker")),
    ]
    return [(mode, plan(release, model, profile="a10", strict=True)) for mode, model in models]


def calls_to_read(release, folder):
    """A call as each template of llama.cpp's collection writes it, and the parsers that we choose for it."""
    cases = {}
    for name, jinja in collection().items():
        text = written_call(jinja)
        if text is None:
            continue
        templates = [
            {"name": "default", "template": "{{ messages }}"},
            {"name": "tool_use", "template": jinja},
        ]
        made = plan(release, write_model(folder / "calling", chat_template=templates, **QWEN), profile="a10")
        given = EngineArguments(made.preview().command)
        if "tools" not in made.lacks:
            reasoning = given.text("--reasoning-parser")
            cases[name] = {
                "parser": given.text("--tool-call-parser"),
                "reasoning": reasoning if reasoning in parsers.WITH_OWN_REASONING else None,
                "text": text.replace("[CALL_ID]call00001", ""),  # Only a history has that.
                "markers": sorted(set(re.findall(MARKER, jinja + text))),
                "tools": TOOLS,
            }
    return cases


def prompt_files(release, model, folder):
    made = plan(release, model, profile="a10")
    rules = read_answer_rules(made.model)
    prompts.write_files(made.job, Site(Environment(folder, {}), model, "m", 1, "", folder, rules=rules))
    return folder


def caches_to_size(release, folder):
    plans = {}
    for architecture in sorted(CACHE_SHAPES.keys() & common.architectures(release.architectures)):
        config = {**CACHE_SHAPES[architecture], "architectures": [architecture], "torch_dtype": "bfloat16"}
        model = write_model(folder / architecture, **config)
        plans |= {f"{architecture}, {name}": plan(release, model, **given) for name, given in SETUPS.items()}
    plans["8-bit cache"] = plan(release, folder / "Gemma3ForCausalLM", profile="h100", cache_bits=8)
    small = {**CACHE_SHAPES["LlamaForCausalLM"], "num_hidden_layers": 4, "num_key_value_heads": 4}
    draft = write_model(folder / "draft", **small, torch_dtype="bfloat16")
    plans["draft"] = plan(release, folder / "LlamaForCausalLM", profile="h100", draft=str(draft))
    llama = TINY | CACHE_SHAPES["LlamaForCausalLM"] | {"torch_dtype": "bfloat16"}
    for layout in (name for name in LAYOUTS if release is NEWEST or "eagle3" in name):
        drafter = write_drafter(folder / layout, layout, llama)
        plans[layout] = plan(release, folder / "LlamaForCausalLM", profile="h100", draft=str(drafter))
    if release is NEWEST:
        experts = write_model(folder / "experts", **MIXTRAL)
        split = {"prefer": "throughput", "engine_args": ("-tp", "2")}
        plans["expert parallel"] = plan(release, experts, profile="h100:2", **split)
        config = {**CACHE_SHAPES[HEADED], "architectures": [HEADED], "torch_dtype": "bfloat16"}
        headed = with_prediction_head(write_model(folder / "headed", **config))
        plans |= {
            f"heads, {n}": plan(release, headed, **SETUPS[n]) for n in ("one request", "short requests")
        }
        plans["heads, many requests"] = plan(release, headed, profile="h100")
        drafter = write_drafter(folder / "for-hybrid", "dflash", config)
        plans["dflash, hybrid"] = plan(release, headed, profile="h100", draft=str(drafter))
    return plans


@pytest.fixture(scope="module", params=[NEWEST, FOR_CUDA_12], ids=lambda release: release.architectures)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def verdicts(release, engine_python, llama_server, smollm, tmp_path_factory):
    """One process answers everything, since importing vLLM takes longer than the answers."""
    folder = tmp_path_factory.mktemp("models")
    to_parse, to_size = commands_to_parse(release, folder), caches_to_size(release, folder)
    to_pool = commands_to_pool(release, folder)
    calls = calls_to_read(release, folder)
    (folder / "calls.json").write_text(json.dumps(calls))
    site = prompt_files(release, smollm, folder)
    known, read, prompt, refusals, *answers = ask(
        real_engine(release.architectures, to_parse[0], engine_python),
        ["knows"],
        ["reads_calls", folder / "calls.json"],
        [
            "reads_prompt",
            site / prompts.TOKENIZER_FOLDER,
            site / prompts.TEMPLATE_FILE,
            {prompts.VARIABLE: STEPS},
        ],
        ["refuses_limits", 100, [[10, 101], [10, 95], [101, None]]],
        *(["pools", made.preview().command] for _, made in to_pool),
        *(["parses", made.preview().command] for made in to_parse),
        *(["sizes_cache", made.preview().command] for made in to_size.values()),
        checks="vllm_checks.py",
    )
    pooled, answers = answers[: len(to_pool)], answers[len(to_pool) :]
    parsed, pools = answers[: len(to_parse)], answers[len(to_parse) :]
    return {
        "known": known,
        "read": read,
        "prompt": prompt,
        "refusals": refusals,
        "pooled": list(zip(to_pool, pooled, strict=True)),
        "parsed": list(zip(to_parse, parsed, strict=True)),
        "pools": dict(zip(to_size, zip(to_size.values(), pools, strict=True), strict=True)),
    }


def test_it_parses_our_commands_and_knows_our_variables(verdicts):
    for made, parsed in verdicts["parsed"]:
        assert parsed == {
            "host": "127.0.0.1",
            "kv_cache_memory_bytes": made.memory.kv_cache,
            "max_model_len": made.setup.context,
            "nnodes": made.setup.nodes,
            "headless": made.setup.nodes > 1,
        }
        ours = {name for name in made.preview().env if name.startswith("VLLM_")}
        assert ours <= set(verdicts["known"]["variables"])


def test_it_knows_our_architectures_and_parsers(release, verdicts):
    known = verdicts["known"]
    registered = {f"{kind}:{name}" for kind in ("tool", "reasoning") for name in known[f"{kind}_parsers"]}
    assert common.architectures(f"{release.architectures}-parsers") == registered
    reasoning = {*parsers.REASONING_PARSERS.values(), "qwen3", "deepseek_v3", "deepseek_r1"}
    assert reasoning <= set(known["reasoning_parsers"])
    assert common.architectures(release.architectures) <= set(known["architectures"])
    assert {"gemma4", "glm4_moe_lite"} <= set(known["model_types"])  # transformers 4 has neither


def test_the_table_of_drafters_is_that_of_its_code(release, verdicts):
    known = verdicts["known"]
    command = [sys.executable, ROOT / "scripts/list_vllm_drafters.py", known["package"]]
    listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    table = common.architectures(f"{release.architectures}-drafters")
    assert set(listed.partition("\n")[2].split()) == table
    shows = known["shows_hidden_states"]
    assert shows == {name: f"model:{name}" in table for name in shows}


def test_the_parser_that_we_choose_reads_the_call_that_the_template_writes(release, verdicts):
    read = verdicts["read"]
    assert len(read) >= (50 if release is NEWEST else 35)
    wrong = {name: calls for name, calls in read.items() if calls != [["get_weather", ARGUMENTS]]}
    untyped = {"deepseek-ai-DeepSeek-V3.2": [["get_weather", {**ARGUMENTS, "days": "3"}]]}
    assert wrong == ({} if release is NEWEST else untyped)


def test_it_reads_our_prompt_with_the_tokens_of_the_file(verdicts, smollm):
    tokenizer = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    assert verdicts["prompt"] == tokenizer.encode(STEPS).ids


def test_we_know_its_words_for_a_limit_that_is_too_large(release, verdicts):
    known = [refusal and bool(LIMIT_TOO_LARGE.search(refusal)) for refusal in verdicts["refusals"]]
    assert known == [True, None if release is NEWEST else True, False]


def test_it_pools_as_the_model_says(release, verdicts):
    assert common.architectures(f"{release.architectures}-pooling") <= set(verdicts["known"]["architectures"])
    for (mode, made), found in verdicts["pooled"]:
        assert {*API.pooling.raw, *API.pooling.normalized} <= set(found.pop("fields"))
        assert found == {"runner": "pooling", "pooling": mode, "context": made.setup.context}


def test_one_request_takes_the_cache_that_we_predict(verdicts):
    errors = {}
    for name, (made, pools) in verdicts["pools"].items():
        assert isinstance(pools, list), f"{name}: {pools}"
        theirs = max(pool["block_bytes"] * sum(blocks for _, blocks in pool["groups"]) for pool in pools)
        errors[name] = made.memory.kv_cache_min / theirs - 1
    assert {name: error for name, error in errors.items() if not -0.005 <= error <= 0.1} == {}


def test_the_cache_holds_the_plans_tokens_and_a_state_for_every_request(verdicts):
    short = {}
    for name, (made, pools) in verdicts["pools"].items():
        assert isinstance(pools, list), f"{name}: {pools}"
        requests = made.setup.cache_tokens / made.setup.context
        for pool in pools:
            needed = 1 + sum(  # It keeps one block for itself.
                max(blocks * requests, made.setup.concurrency if "Mamba" in kind else 0)
                for kind, blocks in pool["groups"]
            )
            if needed > pool["blocks"]:
                short[name] = (needed, pool["blocks"])
    assert short == {}
