"""A seeded property test: on each real engine, no finished reply breaks its schema.

The model writes at random, so only the grammar keeps it right. Set SCHEMAS to a number for a longer sweep.
"""

import json
import os
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.commands import QUESTION, Server
from support.engine_rigs import on_a_pretended_card
from support.engines import OUT, WITH_ENGINES, checkpoint
from support.random_schemas import PATTERNS, RandomSchemas, fault

pytestmark = pytest.mark.slow

SCHEMAS = int(os.environ.get("SCHEMAS", 48))
SAMPLING = {"messages": QUESTION, "max_tokens": 250, "temperature": 1}


@pytest.fixture(scope="module")
def wanderer(engine_python, agent_model):
    return checkpoint(engine_python, "make", agent_model, OUT, tools="wandering_model.py")


@pytest.fixture(
    scope="module", params=["transformers", "llamacpp", "llamacpp_from_conda", "vllm", "lmdeploy", "mii"]
)
def server(request, wanderer, as_gguf, tmp_path_factory):
    backend = request.param.partition("_")[0]
    model, env = wanderer, WITH_ENGINES
    arguments = [
        "--backend",
        backend,
        "--dtype",
        "float32" if backend in ("transformers", "vllm") else "float16",
    ]
    if backend == "vllm":
        arguments += ["--engine-python", request.getfixturevalue("vllm_python")]
    if backend in ("lmdeploy", "mii"):
        python = request.getfixturevalue(f"{backend}_python")
        arguments += [*on_a_pretended_card(python, tmp_path_factory.mktemp(backend)), "--concurrency", 8]
    if backend == "llamacpp":
        model = as_gguf(wanderer, "--dtype", "float16")
    if request.param == "llamacpp_from_conda":
        folder = request.getfixturevalue("ready_server").parent
        env = {"STOKER_SHARED_HOME": "", "PATH": f"{folder}:{os.environ['PATH']}"}
    with Server(model, *arguments, env=env) as running:
        yield running


def outcome(reply, judge):
    """A word for how a request ended. `judge` takes the finished message, and gives its fault."""
    if reply.status != 200:
        code = reply.json["error"]["code"]
        assert code in ("invalid_schema", "invalid_reply"), reply.text
        print(reply.text)
        return "refused" if code == "invalid_schema" else "caught"
    (choice,) = reply.json["choices"]
    if choice["finish_reason"] == "length":
        return "cut"
    assert judge(choice["message"]) is None
    return "held"


def sweep(ask, seeds):
    with ThreadPoolExecutor(4) as pool:
        counts = Counter(pool.map(ask, seeds))
    print(dict(counts))
    assert counts["refused"] <= 0.1 * len(seeds)
    assert counts["held"] >= 0.7 * len(seeds)
    assert counts["caught"] <= 1 + len(seeds) // 100  # by the gateway's check, after the grammar had failed


def test_no_finished_answer_breaks_its_schema(server):
    def ask(seed):
        schema = RandomSchemas(random.Random(seed)).document()
        asked = {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}
        reply = server.chat(**SAMPLING, seed=seed, response_format=asked, reasoning_effort="none")
        return outcome(reply, lambda message: fault(schema, message["content"]))

    sweep(ask, range(SCHEMAS))


def test_no_finished_call_breaks_its_strict_schema(server):
    def ask(seed):
        maker = RandomSchemas(random.Random(seed))
        schema = maker.document(maker.object)
        unheld = {
            "properties": {
                "a": {"pattern": r"(.)\1"},
                "b": {"$ref": "#"},
                "c": {"items": True, "uniqueItems": True},
            }
        }
        functions = [
            {"name": "strict", "parameters": schema, "strict": True},
            {"name": "loose", "parameters": unheld},
        ]
        tools = [{"type": "function", "function": function} for function in functions]
        choice = ["auto", "required", {"type": "function", "function": {"name": "strict"}}][seed % 3]
        reply = server.chat(
            **SAMPLING,
            seed=seed,
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=False,
            reasoning_effort="none",
        )

        def judge(message):
            for call in message.get("tool_calls") or ():
                if call["function"]["name"] == "strict":
                    judged.append(call)
                    return fault(schema, call["function"]["arguments"])
            return None

        return outcome(reply, judge)

    judged = []
    sweep(ask, range(SCHEMAS // 2))
    print(len(judged), "strict calls")
    assert len(judged) >= SCHEMAS // 8


def test_no_finished_answer_breaks_its_regex(server):
    def ask(seed):
        pattern = PATTERNS[seed]
        reply = server.chat(**SAMPLING, seed=seed, guided_regex=pattern, reasoning_effort="none")
        return outcome(reply, lambda message: None if re.fullmatch(pattern, message["content"]) else message)

    sweep(ask, range(len(PATTERNS)))


@pytest.mark.parametrize(("least", "most"), [(1, 65), (130, 300)])
def test_a_length_is_counted_exactly(server, least, most):
    if "logit_bias" in server.plan["lacks"]:
        pytest.skip("the model cannot be steered")

    def answer(favourite, **constraint):
        ids = [server.request("/tokenize", {"content": text}).json["tokens"][0] for text in ("a", favourite)]
        biases = dict(zip(ids, (50, 100), strict=True))
        asked = {**SAMPLING, "max_tokens": 3000, "logit_bias": biases, "reasoning_effort": "none"}
        return server.chat(**asked, **constraint).json["choices"][0]["message"]["content"]

    schema = {"minLength": least, "maxLength": most}
    assert [len(json.loads(answer(each, guided_json=schema))) for each in '"a'] == [least, most]
    if server.plan["backend"] == "llamacpp":  # It takes a count over 2000 for no limit.
        assert len(answer("a", guided_regex=f"a{{{least},{2000 + most}}}")) == 2000 + most


def test_an_answer_after_a_thought_ends_cleanly_whichever_end_token_is_likeliest(server):
    if "logit_bias" in server.plan["lacks"]:
        pytest.skip("the model cannot be steered")
    liked = {"<think>": 40, "</think>": 50, "<|endoftext|>": 30}
    biases = {server.request("/tokenize", {"content": text}).json["tokens"][0]: liked[text] for text in liked}
    reply = server.chat(**SAMPLING, logit_bias=biases, guided_json={"const": 1})
    assert reply.json["choices"][0]["message"]["content"] == "1"
