"""Requests without a limit share a KV cache of one context on the real llama.cpp."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.commands import Server

CONTEXT = 256
SONG = "la" + " la" * 180
LONG_CITY = {"type": "object", "properties": {"city": {"enum": [SONG]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": LONG_CITY, "strict": True}}]
SING = {"messages": [{"role": "user", "content": "Sing."}]}
WEATHER = {"messages": [{"role": "user", "content": "What is the weather in Paris?"}], "tools": TOOLS}
ENDLESS = {**LONG_CITY, "properties": {"city": {"type": "string", "minLength": 900}}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "city", "schema": ENDLESS}}
KINDS = {
    "call": {**WEATHER, "max_tokens": 32000},
    "schema": {"messages": [{"role": "user", "content": "Describe Rome."}], "response_format": SCHEMA},
    "logprobs": {**SING, "logprobs": True, "top_logprobs": 1, "max_tokens": 150},
    "seeded": {**SING, "temperature": 3, "top_k": 2, "seed": 3, "max_tokens": 150, "ignore_eos": True},
    "whole": {**SING, "stream": False, "max_tokens": 150},
}


@pytest.fixture(scope="module", params=["llama_server", "ready_server"])
def server(request, as_gguf, agent_model):
    program = request.getfixturevalue(request.param)
    env = {"STOKER_SHARED_HOME": "", "PATH": f"{program.parent}:{os.environ['PATH']}"}
    sizes = ("--context", CONTEXT, "--cache-tokens", CONTEXT, "--concurrency", 4)
    with Server(
        as_gguf(agent_model, "--dtype", "float32"), *sizes, "--verbose", "--log-prompts", env=env
    ) as running:
        yield running


def body_of(server, fields):
    """The model sings wherever it may."""
    (la,) = server.request("/tokenize", {"content": " la"}).json["tokens"]
    body = {
        "temperature": 0,
        "max_tokens": None,
        "stream": True,
        "logit_bias": {la: 3},
        **fields,
    }
    return {**body, "stream_options": {"include_usage": True} if body["stream"] else None}


def answer(server, fields):
    reply = server.chat(**body_of(server, fields))
    documents = reply.events[:-1] if fields.get("stream", True) else [reply.json]
    assert "error" not in reply.text, reply.text[-500:]
    assert len({document["id"] for document in documents}) == 1
    assert not any("timings" in document for document in documents[:-2])
    choices = [choice for document in documents for choice in document["choices"]]
    messages = [choice.get("delta") or choice.get("message") or {} for choice in choices]
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    return {
        "text": "".join(message.get("content") or "" for message in messages),
        "reasoning": "".join(message.get("reasoning") or "" for message in messages),
        "calls": [call["function"]["name"] for call in calls if call.get("id")],
        "arguments": "".join(call["function"].get("arguments") or "" for call in calls),
        "logprobs": sum(len((choice.get("logprobs") or {}).get("content", ())) for choice in choices),
        "reasons": [choice["finish_reason"] for choice in choices if choice.get("finish_reason")],
        "usage": [documents[-1]["usage"][name] for name in ("prompt_tokens", "completion_tokens")],
    }


def test_a_short_request_is_answered_while_a_call_is_streamed(server):
    body = body_of(server, WEATHER)
    before = server.metric("stoker_generated_tokens_total")
    with server.client.chat.completions.create(
        model="m", messages=[], stream=True, extra_body=body
    ) as chunks:
        next(chunk for chunk in chunks if chunk.choices[0].delta.tool_calls)
        assert server.chat(max_tokens=2).json["usage"]["completion_tokens"] == 2
        # A reply's tokens are counted as it ends.
        assert server.metric("stoker_generated_tokens_total") == before + 2


def test_replies_that_together_outgrow_the_cache_are_those_that_they_give_alone(server):
    alone = {kind: answer(server, fields) for kind, fields in KINDS.items()}
    assert min(reply["usage"][1] for reply in alone.values()) > CONTEXT / 3
    assert (alone["call"]["calls"], json.loads(alone["call"]["arguments"])) == (
        ["get_weather"],
        {"city": SONG},
    )
    stopped = server.log.count("cancel task")
    with ThreadPoolExecutor(len(KINDS)) as pool:
        together = pool.map(lambda fields: answer(server, fields), KINDS.values())
    assert dict(zip(KINDS, together, strict=True)) == alone
    assert server.log.count("cancel task") > stopped


def test_sampled_completions_of_token_ids_continue_to_their_limit(server):
    prompt = server.request("/tokenize", {**SING, "chat_template_kwargs": {"enable_thinking": False}})
    fields = {"prompt": prompt.json["tokens"], "temperature": 0.1, "max_tokens": 150, "ignore_eos": True}

    def complete(_):
        *chunks, last, _ = server.request("/v1/completions", body_of(server, fields)).events
        return "".join(chunk["choices"][0]["text"] for chunk in chunks), last["usage"]["completion_tokens"]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(complete, range(3))) == [("la" + " la" * 149, 150)] * 3


def test_sampled_chats_continue_to_their_limit(server):
    fields = {**SING, "temperature": 0.1, "max_tokens": 150, "ignore_eos": True}
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: answer(server, fields), range(4)))
    assert replies == [answer(server, fields)] * 4
