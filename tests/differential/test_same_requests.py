"""The same requests on five real engines, each compared with `tokenizers` and `transformers` used directly."""

from itertools import product

import pytest
from support import engine_rigs
from support.commands import Server
from support.engines import OUT, checkpoint, reference_answer

pytestmark = pytest.mark.slow

TOOLS = "library_answers.py"
RIGS = ["transformers", "llamacpp", "vllm_on_cpu", "lmdeploy", "mii"]
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
PATTERN = "red green blue red green blue red green blue red green blue red"
CHINESE = [
    {"role": "user", "content": "Repeat: 你好世界 你好世界"},
    {"role": "assistant", "content": "你好世界 你好世界 你"},
]
CASES = {
    "digits after new lines": {"prompt": "Steps:\n\n1. Wash.\n\n2. Dry.\n\n"},
    "digits in a chat": {
        "messages": [{"role": "user", "content": "Repeat this list:\n\n1. Wash.\n\n2. Dry."}]
    },
    "odd characters": {"prompt": "e\u0301\u00a0x\t\t ٣٤ 🙂  \r\none two three four"},
    "token ids": {"prompt": [33, 28, 216, 34, 28, 216, 35, 28]},
    "no special tokens": {"prompt": "1, 2, 3,", "add_special_tokens": False},
    "end token of the template": {"messages": FRANCE},
    "end token of the generation config": {"prompt": "<|im_start|>user\nHi<|turn_done|>\n"},
    "past the end token": {"messages": FRANCE, "ignore_eos": True},
    "stop token ids": {"messages": FRANCE, "stop_token_ids": [30]},
    "a system message": {"messages": [{"role": "system", "content": "Be brief."}, *FRANCE]},
    "a last assistant message": {"messages": [*FRANCE, {"role": "assistant", "content": "The capital of"}]},
    "continued": {
        "messages": [*FRANCE, {"role": "assistant", "content": "The capital of"}],
        "continue_final_message": True,
    },
    "parts of characters": {"messages": CHINESE, "continue_final_message": True, "max_tokens": 7},
    "frequency penalty": {"prompt": PATTERN, "frequency_penalty": 2},
    "presence penalty": {"prompt": PATTERN, "presence_penalty": 2},
    "repetition penalty": {
        "prompt": "Paris. " + "1 " * 70 + "\nThe capital of France is",
        "repetition_penalty": 1.5,
    },
    "logit bias": {"messages": FRANCE, "logit_bias": {"7042": -100}},
    "fill in the middle": {"prompt": "src/main.py ", "suffix": "src/main.py\n"},
}
CASES = {name: {"max_tokens": 12, **body} for name, body in CASES.items()}
ALSO_STREAMED = [
    "end token of the template",
    "end token of the generation config",
    "continued",
    "parts of characters",
]
# What each engine refuses. Nothing else may be refused.
REFUSED = {"lmdeploy": {"frequency_penalty", "presence_penalty", "logit_bias", "logprobs"}}


class Engine:
    def __init__(self, server, expected):
        self.server = server
        self.expected = expected
        self.refused = REFUSED.get(server.plan["backend"], set())

    def ask(self, body):
        return self.server.request("/v1/chat/completions" if "messages" in body else "/v1/completions", body)

    def greedy(self, name, **fields):
        """The reply to a case; None if the engine may refuse it, and does."""
        expected = self.expected[name]
        body = {**CASES[name], "temperature": 0, **fields}
        if expected["finish_reason"] == "length":
            body["max_tokens"] = len(expected["tokens"])
        reply = self.ask(body)
        if self.refused & body.keys():
            assert (reply.status, reply.json["error"]["code"]) == (400, "unsupported_parameter")
            return None
        assert reply.status == 200, reply.text
        return reply

    def texts(self, **fields):
        reply = self.ask({"prompt": "My favourite word is", "max_tokens": 1, **fields})
        assert reply.status == 200, reply.text
        return [choice["text"] for choice in reply.json["choices"]]


@pytest.fixture(scope="module", params=RIGS)
def engine(request, engine_python, tmp_path_factory):
    backend = request.param.partition("_")[0]
    if backend == "llamacpp":
        request.getfixturevalue("llama_server")
    rig = getattr(engine_rigs, "transformers" if backend == "llamacpp" else request.param)
    with rig(request.getfixturevalue, tmp_path_factory.mktemp(backend)) as ((source, *flags), env):
        # llama.cpp's converter knows a tokenizer by a hash, which a further token would change.
        model = checkpoint(
            engine_python, "make_awkward_copy", source, OUT, backend != "llamacpp", tools=TOOLS
        )
        expected = reference_answer(engine_python, "answers", model, CASES, tools=TOOLS)
        dtype = "float16" if backend in ("lmdeploy", "mii") else "float32"
        flags += ["--backend", backend, "--context", 256, "--dtype", dtype]
        with Server(model, *flags, env=env) as server:
            yield Engine(server, expected)


def text_of(choice):
    return choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""


@pytest.mark.parametrize(("name", "streams"), [*product(CASES, [False]), *product(ALSO_STREAMED, [True])])
def test_the_greedy_reply_is_the_libraries(engine, name, streams):
    expected = engine.expected[name]
    assert len(expected["tokens"]) >= 2 or expected["finish_reason"] == "stop", "the case proves too little"
    fields = {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
    reply = engine.greedy(name, **fields)
    if reply is None:
        return
    documents = reply.events[:-1] if streams else [reply.json]
    choices = [choice for document in documents for choice in document["choices"]]
    usage = documents[-1]["usage"]
    assert ("".join(map(text_of, choices)), choices[-1]["finish_reason"]) == (
        expected["text"],
        expected["finish_reason"],
    )
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (
        len(expected["prompt"]),
        len(expected["tokens"]),
    )


def test_the_cases_reach_each_end_token(engine):
    names = ("end token of the generation config", "end token of the template", "stop token ids")
    assert [engine.expected[name]["tokens"][-1] for name in names] == [1, 2, 30]
    assert 2 in engine.expected["past the end token"]["tokens"][:-1]


@pytest.mark.parametrize(
    "name", ["digits after new lines", "digits in a chat", "odd characters", "continued"]
)
def test_tokenize_gives_the_prompt(engine, name):
    body = {key: value for key, value in CASES[name].items() if key != "max_tokens"}
    assert engine.server.request("/tokenize", body).json["tokens"] == engine.expected[name]["prompt"]


@pytest.mark.parametrize("alternatives", [0, 2])
@pytest.mark.parametrize("name", ["parts of characters", "end token of the template"])
def test_each_token_has_its_log_probability(engine, name, alternatives):
    reply = engine.greedy(name, logprobs=True, top_logprobs=alternatives)
    if reply is None:
        return
    expected = engine.expected[name]
    entries = reply.json["choices"][0]["logprobs"]["content"]
    assert [entry["logprob"] for entry in entries] == pytest.approx(expected["logprobs"], abs=0.05)
    assert (
        bytes(byte for entry in entries for byte in entry["bytes"]).decode(errors="replace")
        == expected["text"]
    )
    assert {len(entry["top_logprobs"]) for entry in entries} == {alternatives}


def test_the_models_sampling_defaults_hold_and_no_others(engine):
    assert len(set(engine.texts(n=24, seed=1))) in (2, 3)  # Its generation config has a top_k of 3.
    hot = {"top_k": -1, "temperature": 2, "seed": 1}
    assert len(set(engine.texts(n=64, **hot))) > 55  # A hidden top_k of 40 or 50 would show.


def test_the_temperature_comes_before_top_p(engine):
    assert len(set(engine.texts(n=8, seed=1, top_k=0, temperature=0.01, top_p=0.9))) == 1
    assert len(set(engine.texts(n=16, seed=1, top_k=0, temperature=2, top_p=0.3))) > 12


def test_seeds(engine):
    def replies(seed, n=1):
        return engine.texts(seed=seed, n=n, top_k=0, temperature=2, max_tokens=3)

    assert len({*replies(6, n=2), *replies(7, n=2)}) == 4
    assert replies(-1) != replies(-1)
    # One request at a time, and with the prompt cached each time: rounding would change so flat a draw.
    assert replies(2**32 - 1) == replies(2**32 - 1) != replies(2**33 - 1)


@pytest.mark.parametrize(
    "field",
    [{"no_such_field": 1}, {"mirostat": 2}, {"store": "false"}, {"echo": True}, {"logit_bias": {"99999": 1}}],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused(engine, field):
    reply = engine.ask({"messages": FRANCE, "max_tokens": 1, **field})
    assert (reply.status, reply.json["error"]["param"]) == (400, *field)


def test_cache_salt_keeps_clients_apart_or_is_refused(engine):
    def ask(salt):
        return engine.ask({"prompt": "word " * 200, "max_tokens": 1, "cache_salt": salt})

    backend = engine.server.plan["backend"]
    if backend in ("llamacpp", "lmdeploy"):
        assert ask("a").json["error"]["param"] == "cache_salt"
        return
    cached = [
        (ask(salt).json["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") for salt in "aab"
    ]
    assert list(map(bool, cached)) == [False, backend != "mii", False]


def test_hints_change_nothing(engine):
    hints = {
        "user": "u",
        "store": False,
        "metadata": {"a": "b"},
        "cache_prompt": True,
        "keep_alive": "5m",
        "mirostat": 0,
    }
    reply = engine.greedy("end token of the template", **hints)
    assert text_of(reply.json["choices"][0]) == engine.expected["end token of the template"]["text"]


def test_a_limit_beyond_the_context_ends_with_length(engine):
    reply = engine.ask({"prompt": [33] * 250, "max_tokens": 32000, "temperature": 0, "ignore_eos": True}).json
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 256)


def test_infill_is_the_completion_with_a_suffix(engine):
    case, expected = CASES["fill in the middle"], engine.expected["fill in the middle"]
    body = {"input_prefix": case["prompt"][:5], "prompt": case["prompt"][5:], "input_suffix": case["suffix"]}
    reply = engine.server.request(
        "/infill", {**body, "n_predict": len(expected["tokens"]), "temperature": 0}
    ).json
    assert (reply["content"], reply["tokens_evaluated"]) == (expected["text"], len(expected["prompt"]))
