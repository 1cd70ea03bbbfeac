"""llama.cpp answers as transformers and tokenizers do, on our build and on conda-forge's."""

import os

import pytest
from support.commands import Server, succeed
from support.engines import OUT, WITH_ENGINES, checkpoint, reference_answer
from tokenizers import Tokenizer

TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
END_TOKENS = [2, *range(4, 12)]  # more than a header has room for; not <|endoftext|>, which is 0
PLAIN_MARKER = 49154
THE, OF = 260, 282  # with their spaces
FIRST_BYTES = 10813  # of an emoji
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
ASKED = [{"role": "user", "content": "Steps:\n\n1. the end of the day"}]
BEGUN = [*ASKED, {"role": "assistant", "content": "It is"}]
DECOMPOSED = [{"role": "user", "content": "Cafe\u0301"}]
REPEATS = {"logit_bias": {str(THE): 30, str(OF): 29}, "max_tokens": 24}

ON_EVERY_BUILD = {
    "completion": {"prompt": "Cafe\u0301 steps:\n\n1."},
    "empty prompt": {"prompt": ""},
    "chat": {"messages": DECOMPOSED},
    "first space": {"messages": ASKED, "logit_bias": {str(THE): 100}},
    "new turn": {"messages": BEGUN},
    "continued": {"messages": BEGUN, "continue_final_message": True, "logit_bias": {str(THE): 100}},
    "repetition": {"prompt": "of the" + " 1" * 80, "repetition_penalty": 3.0, **REPEATS},
    "frequency": {"messages": ASKED, "frequency_penalty": 1.5, **REPEATS},
    "special token": {"messages": ASKED, "logit_bias": {"1": 100}},
    "added token": {"messages": ASKED, "logit_bias": {str(PLAIN_MARKER): 100}},
    "stop token": {"prompt": "A", "logit_bias": {"14": 100}, "stop_token_ids": [14]},
    **{f"chat ends at {id}": {"messages": ASKED, "logit_bias": {str(id): 100}} for id in END_TOKENS},
    **{f"text ends at {id}": {"prompt": "A", "logit_bias": {str(id): 100}} for id in END_TOKENS},
}
ON_OUR_BUILD = {
    "tools": {"messages": DECOMPOSED, "tools": TOOLS},
    "tools, new turn": {"messages": BEGUN, "tools": TOOLS},
    "tools, continued": {**ON_EVERY_BUILD["continued"], "tools": TOOLS},
    "tools, last end token": {"messages": ASKED, "tools": TOOLS, "logit_bias": {"11": 100}},
    "presence": {"messages": ASKED, "presence_penalty": 2.0, "frequency_penalty": 1.0, **REPEATS},
    "all penalties": {"messages": ASKED, "repetition_penalty": 1.2, "frequency_penalty": 2.0, **REPEATS},
    "drafted": {
        "prompt": "A",
        "logit_bias": {str(THE): 100, str(OF): 100},
        "frequency_penalty": 2,
        "max_tokens": 40,
    },
    "known by name": {"prompt": "A", "logit_bias": {"0": 100}},
    "ignore_eos": {"prompt": "A", "logit_bias": {"2": 100}, "ignore_eos": True},
    "ordinary stop token": {"prompt": "A", "logit_bias": {str(THE): 100}, "stop_token_ids": [THE]},
    "half a character": {"prompt": "A", "logit_bias": {str(FIRST_BYTES): 100}, "max_tokens": 3},
    "half a character in a chat": {"messages": ASKED, "logit_bias": {str(FIRST_BYTES): 100}, "max_tokens": 3},
}
REQUESTS = {name: {"max_tokens": 6, **fields} for name, fields in (ON_EVERY_BUILD | ON_OUR_BUILD).items()}


@pytest.fixture(scope="module")
def model(engine_python, smollm):
    return checkpoint(
        engine_python, "make_model", smollm, OUT, TEMPLATE, "", END_TOKENS, tools="chat_tools.py"
    )


@pytest.fixture(scope="module")
def expected(engine_python, model):
    return reference_answer(engine_python, "answers", model, REQUESTS, tools="chat_tools.py")


@pytest.fixture(scope="module")
def prepared(model, llama_server):
    """The arguments that serve the model, which is converted by now."""
    arguments = (model, "--backend", "llamacpp", "--dtype", "float32")
    succeed("prepare", *arguments, env=WITH_ENGINES)
    return (*arguments, "--force")  # Its text is nonsense.


@pytest.fixture(scope="module")
def ours(prepared):
    with Server(*prepared, env=WITH_ENGINES) as server:
        yield server


@pytest.fixture(scope="module")
def upstreams(prepared, ready_server):
    with Server(*prepared, env={"PATH": f"{ready_server.parent}:{os.environ['PATH']}"}) as server:
        assert "presence_penalty" in server.plan["lacks"]
        yield server


def ask(server, fields, streams):
    """The reply's text, finish reason, usage and log-probabilities."""
    is_chat = "messages" in fields
    body = {"temperature": 0, **fields}
    if streams:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    reply = server.request("/v1/chat/completions" if is_chat else "/v1/completions", body)
    assert reply.status == 200, reply.text
    documents = reply.events[:-1] if streams else [reply.json]
    assert {document["object"].partition(".")[0] for document in documents} == {
        "chat" if is_chat else "text_completion"
    }
    choices = [choice for document in documents for choice in document["choices"]]
    key = "delta" if streams else "message"
    text = "".join((choice[key].get("content") or "") if is_chat else choice["text"] for choice in choices)
    logprobs = [choice["logprobs"] for choice in choices if choice.get("logprobs")]
    if is_chat:
        values = [entry["logprob"] for each in logprobs for entry in each["content"]]
    else:
        values = [value for each in logprobs for value in each["token_logprobs"]]
    return text, choices[-1]["finish_reason"], documents[-1]["usage"], values


def check(server, name, expected, streams, with_logprobs):
    fields = dict(REQUESTS[name])
    if with_logprobs:
        fields["logprobs"] = True if "messages" in fields else 0
    text, reason, usage, logprobs = ask(server, fields, streams)
    right = expected[name]
    is_trimmed = "tools" in fields and "continue_final_message" not in fields
    assert text == (right["text"].lstrip() if is_trimmed else right["text"])
    assert reason == right["finish_reason"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(right["prompt"]), right["generated"])
    assert logprobs == pytest.approx(right["logprobs"] if with_logprobs else [], abs=0.1)


@pytest.mark.parametrize("name", REQUESTS)
def test_our_build(ours, expected, name):
    for streams in (False, True):
        for with_logprobs in (False, True):
            check(ours, name, expected, streams, with_logprobs)
    if "messages" in REQUESTS[name]:
        assert ours.request("/tokenize", REQUESTS[name]).json["tokens"] == expected[name]["prompt"]


@pytest.mark.parametrize("name", ON_EVERY_BUILD)
def test_upstreams_build(upstreams, expected, name):
    for streams in (False, True):
        for with_logprobs in (False, True):
            check(upstreams, name, expected, streams, with_logprobs)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("presence", "presence_penalty"),
        ("all penalties", "frequency_penalty"),
        ("ordinary stop token", "stop_token_ids"),
    ],
)
def test_upstreams_build_refuses_what_it_cannot_honour(upstreams, name, field):
    route = "/v1/chat/completions" if "messages" in REQUESTS[name] else "/v1/completions"
    reply = upstreams.request(route, REQUESTS[name])
    assert (reply.status, reply.json["error"]["param"]) == (400, field)


def test_upstreams_build_continues_with_tools(upstreams, expected):
    for streams in (False, True):
        assert (
            ask(upstreams, REQUESTS["tools, continued"], streams)[0] == expected["tools, continued"]["text"]
        )


def test_the_drafted_case_is_drafted(ours):
    reply = ours.request("/v1/completions", {**REQUESTS["drafted"], "temperature": 0, "logprobs": 0}).json
    assert reply["timings"]["draft_n_accepted"] > 0


def first_tokens(server, **sampling):
    body = {"prompt": "A", "max_tokens": 1, "logprobs": 0, "n": 128, "seed": 1, **sampling}
    choices = server.request("/v1/completions", body).json["choices"]
    return {token for choice in choices for token in choice["logprobs"]["token_ids"]}


def test_no_sampler_is_hidden(ours):
    assert len(first_tokens(ours, temperature=1, top_p=1)) > 100


@pytest.mark.parametrize(("temperature", "top_p", "min_p"), [(0.3, 0.7, 0), (0.3, 1, 0.3), (1.5, 1, 0.6)])
def test_the_temperature_comes_before_the_cuts(ours, engine_python, model, temperature, top_p, min_p):
    sampling = {"temperature": temperature, "top_p": top_p, "min_p": min_p}
    allowed = reference_answer(
        engine_python, "allowed_tokens", model, "A", *sampling.values(), tools="chat_tools.py"
    )
    assert first_tokens(ours, **sampling) == set(allowed)


def test_each_part_of_a_character_has_its_bytes(ours, model):
    tokens = Tokenizer.from_file(str(model / "tokenizer.json")).encode("🦩", add_special_tokens=False).ids
    assert len(tokens) > 1
    reply = ours.chat(guided_choice=["🦩"], logprobs=True, top_logprobs=2).json
    entries = reply["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "🦩"
    assert [len(entry["top_logprobs"]) for entry in entries] == [2] * (
        reply["usage"]["completion_tokens"] - 1
    )


def test_a_stream_ends_with_the_text_that_might_have_begun_a_stop_string(ours):
    fields = {"prompt": "A", "logit_bias": {str(THE): 100}, "max_tokens": 2, "stop": " the end"}
    assert ask(ours, fields, streams=True)[:2] == (" the the", "length")


def test_an_end_token_that_only_the_engine_knows_is_not_printed(ours, tmp_path):
    """The template thinks, so that special tokens are shown."""
    command = ours.plan["command"]
    template = tmp_path / "thinks.jinja"
    template.write_text(TEMPLATE + "{# </think> #}")
    gguf = command[command.index("--model") + 1]
    with Server(gguf, "--chat-template", template, "--force", env=WITH_ENGINES) as server:
        text, reason, _, _ = ask(server, {"messages": ASKED, "logit_bias": {"0": 100}}, streams=True)
    assert (text, reason) == ("", "stop")
