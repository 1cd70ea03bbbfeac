"""The clients that agents are built on, against five real engines. None may be able to tell them apart."""

import asyncio
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Literal

import agents
import anthropic
import ollama
import openai
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaLLM
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from support.commands import TIMEOUT, Server
from support.engine_rigs import on_a_pretended_card
from support.engines import WITH_ENGINES
from support.images import plain_png

pytestmark = pytest.mark.slow
agents.set_tracing_disabled(True)  # It would send each run to its makers.

WEATHER, DESCRIBE, SING = (
    [{"role": "user", "content": text}]
    for text in ("What is the weather in Rome?", "Describe Rome.", "Sing.")
)
REPORT, PROSE = "It is sunny in Rome.", "Rome is a city."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NAMES = ("get_weather", "get_time")
CHAT_TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in NAMES]
RESPONSES_TOOLS = [{"type": "function", "name": name, "parameters": CITY, "strict": False} for name in NAMES]
MESSAGES_TOOLS = [{"name": name, "input_schema": CITY} for name in NAMES]
GREEDY = {"temperature": 0}
LIKELIEST = {"min_p": 1}  # pydantic-ai leaves out a temperature for Anthropic.
adapter_for = cache(TypeAdapter)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Place(BaseModel):
    city: Literal["Paris", "Rome"]
    is_capital: bool


ROME = Place(city="Rome", is_capital=True)


def get_weather(city: str) -> str:
    return "sunny" if city == "Rome" else "wrong city"


@pytest.fixture(
    scope="module", params=["transformers", "llamacpp", "llamacpp_from_conda", "vllm", "lmdeploy", "mii"]
)
def server(request, agent_model, as_gguf, tmp_path_factory):
    backend, env, own = request.param.partition("_")[0], WITH_ENGINES, ()
    arguments = (
        "--backend",
        backend,
        "--dtype",
        "float32" if backend in ("transformers", "vllm") else "float16",
    )
    if backend == "vllm":
        own = ("--engine-python", request.getfixturevalue("vllm_python"))
    if backend in ("lmdeploy", "mii"):
        python = request.getfixturevalue(f"{backend}_python")
        own = (*on_a_pretended_card(python, tmp_path_factory.mktemp(backend)), "--concurrency", 8)
    if backend == "llamacpp":
        gguf = as_gguf(agent_model, "--dtype", "float16")
        env = {**env, "STOKER_HOME": str(gguf.parents[2])}
    if request.param == "llamacpp_from_conda":
        agent_model = gguf
        folder = request.getfixturevalue("ready_server").parent
        env = {"STOKER_SHARED_HOME": "", "PATH": f"{folder}:{os.environ['PATH']}"}
    with Server(agent_model, *arguments, *own, env=env) as running:
        yield running


def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


def later(server):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def validated(server, route, body, whole_type, event_type):
    """The reply as it is sent, or its events, each of which must fit the SDK's own type."""
    reply = server.request(route, {"model": "m", **GREEDY, **body})
    assert reply.status == 200, reply.text
    if not body["stream"]:
        return whole_type.model_validate(reply.json)
    return [adapter_for(event_type).validate_python(event) for event in reply.events if event != "[DONE]"]


def chat(server, stream, **fields):
    validated(
        server,
        "/v1/chat/completions",
        {"stream": stream, "max_tokens": 60, **fields},
        ChatCompletion,
        ChatCompletionChunk,
    )
    asked, completions = {"model": "m", "max_tokens": 60, **GREEDY, **fields}, server.client.chat.completions
    if not stream:
        return completions.create(**asked).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in completions.create(**asked, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def respond(server, stream, **fields):
    validated(
        server,
        "/v1/responses",
        {"stream": stream, "max_output_tokens": 60, **fields},
        Response,
        ResponseStreamEvent,
    )
    asked = {"model": "m", "max_output_tokens": 60, **GREEDY, **fields}
    if not stream:
        return server.client.responses.create(**asked)
    with server.client.responses.stream(**asked) as events:
        return events.get_final_response()


def message(server, stream, **fields):
    body = json.loads(
        json.dumps({"stream": stream, "max_tokens": 60, **fields}, default=BaseModel.model_dump)
    )
    validated(server, "/v1/messages", body, anthropic.types.Message, anthropic.types.RawMessageStreamEvent)
    asked = {"model": "m", "max_tokens": 60, "extra_body": GREEDY, **fields}
    if not stream:
        return claude(server).messages.create(**asked)
    with claude(server).messages.stream(**asked) as events:
        return events.get_final_message()


@streamed_or_not
def test_a_tool_loop_in_a_chat(server, stream):
    first = chat(server, stream, messages=WEATHER, tools=CHAT_TOOLS)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content or None) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Rome"})
    turns = [first.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    assert chat(server, stream, messages=WEATHER + turns, tools=CHAT_TOOLS).message.content == REPORT


def test_a_strict_tool_gets_only_arguments_that_fit(server):
    only_paris = {**CITY, "properties": {"city": {"enum": ["Paris"]}}, "additionalProperties": False}
    tools = [
        {"type": "function", "function": {"name": "get_weather", "parameters": only_paris, "strict": True}}
    ]
    (call,) = chat(server, False, messages=WEATHER, tools=tools).message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}


@streamed_or_not
def test_a_tool_without_strict_does_not_relax_a_strict_one(server, stream):
    not_rome = {**CITY, "properties": {"city": {"type": "string", "pattern": "^(?!R)(Rome|Paris)$"}}}
    strict = {"type": "function", "function": {"name": "get_weather", "parameters": not_rome, "strict": True}}
    (call,) = chat(server, stream, messages=WEATHER, tools=[strict, CHAT_TOOLS[1]]).message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Paris"}


def test_arguments_are_streamed_as_they_come(server):
    events = server.chat(messages=WEATHER, tools=CHAT_TOOLS, stream=True, max_tokens=60).events[:-1]
    calls = [call for event in events for call in event["choices"][0]["delta"].get("tool_calls") or ()]
    assert sum(bool(call["function"].get("arguments")) for call in calls) > 1


@streamed_or_not
def test_tool_choice_is_enforced(server, stream):
    def called(messages, choice):
        reply = chat(server, stream, messages=messages, tools=CHAT_TOOLS, tool_choice=choice)
        return reply.finish_reason, [call.function.name for call in reply.message.tool_calls or ()]

    assert called(DESCRIBE, "auto") == ("stop", [])
    assert called(DESCRIBE, "required") == ("tool_calls", ["get_weather"])
    assert called(WEATHER, {"type": "function", "function": {"name": "get_time"}}) == (
        "tool_calls",
        ["get_time"],
    )
    named = respond(
        server,
        stream,
        input=WEATHER,
        tools=RESPONSES_TOOLS,
        tool_choice={"type": "function", "name": "get_time"},
    )
    assert named.output[-1].name == "get_time"
    named = message(
        server,
        stream,
        messages=WEATHER,
        tools=MESSAGES_TOOLS,
        tool_choice={"type": "tool", "name": "get_time"},
    )
    assert named.content[-1].name == "get_time"


@streamed_or_not
def test_thinking_is_apart_and_can_be_turned_off(server, stream):
    reply = chat(server, stream, messages=DESCRIBE).message
    assert (reply.reasoning, reply.reasoning_content, reply.content) == ("I know it.", "I know it.", PROSE)
    reply = chat(server, stream, messages=DESCRIBE, reasoning_effort="none").message
    assert (getattr(reply, "reasoning", None), reply.content) == (None, PROSE)

    thought, answer = respond(server, stream, input=DESCRIBE, reasoning={"effort": "low"}).output
    assert (thought.content[0].text, answer.content[0].text) == ("I know it.", PROSE)
    assert len(respond(server, stream, input=DESCRIBE, reasoning={"effort": "none"}).output) == 1

    thought, answer = message(server, stream, messages=DESCRIBE, thinking={"type": "adaptive"}).content
    assert (thought.thinking, answer.text) == ("I know it.", PROSE)
    assert len(message(server, stream, messages=DESCRIBE, thinking={"type": "disabled"}).content) == 1


def test_structured_output(server):
    asked = {"model": "m", "messages": DESCRIBE, "max_tokens": 60}
    reply = server.client.chat.completions.parse(**asked, **GREEDY, response_format=Place).choices[0].message
    assert (reply.parsed, reply.reasoning) == (ROME, "I know it.")
    assert (
        server.client.responses.parse(model="m", input=DESCRIBE, text_format=Place, **GREEDY).output_parsed
        == ROME
    )
    with claude(server).messages.stream(**asked, output_format=Place, extra_body=GREEDY) as events:
        assert events.get_final_message().parsed_output == ROME
    assert json.loads(
        server.answer(messages=DESCRIBE, max_tokens=60, response_format={"type": "json_object"})
    )


@streamed_or_not
def test_under_a_schema_the_model_can_still_call_a_tool(server, stream):
    schema = {"type": "json_schema", "json_schema": {"name": "place", "schema": Place.model_json_schema()}}
    called = chat(server, stream, messages=WEATHER, tools=CHAT_TOOLS, response_format=schema).message
    assert [call.function.name for call in called.tool_calls] == ["get_weather"]
    schema["json_schema"]["schema"] = {"const": {"city": "Rome"}}
    banned = {}  # An engine that allows a call or the answer in one pass would take the likelier call.
    if "logit_bias" not in server.plan["lacks"]:
        banned["logit_bias"] = {
            server.request("/tokenize", {"prompt": "<tool_call>"}).json["tokens"][0]: -100
        }
    answered = chat(
        server, stream, messages=DESCRIBE, tools=CHAT_TOOLS, response_format=schema, **banned
    ).message
    assert (answered.reasoning, json.loads(answered.content)) == ("I know it.", {"city": "Rome"})


@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        ({"guided_choice": ["Paris", "Berlin"]}, "Paris|Berlin"),
        ({"structured_outputs": {"choice": ['a "b"']}}, 'a "b"'),
        ({"guided_json": Place.model_json_schema()}, ROME.model_dump_json()),
        ({"structured_outputs": {"grammar": 'root ::= "Paris" | "Berlin"'}}, "Paris|Berlin"),
        ({"guided_regex": "(Paris|Berlin)"}, "Paris|Berlin"),
    ],
)
@pytest.mark.parametrize("effort", ["none", "high"])
def test_vllms_constraints_are_honoured_after_a_thought(server, constraint, answer, effort):
    reply = server.chat(messages=DESCRIBE, max_tokens=60, reasoning_effort=effort, **constraint)
    answered = reply.json["choices"][0]["message"]
    assert answered["content"].replace(": ", ":").replace(", ", ",") in answer.split("|")
    assert answered.get("reasoning") == ("I know it." if effort == "high" else None)


@streamed_or_not
def test_a_tool_loop_of_responses_with_the_history_on_the_server(server, stream):
    first = respond(
        server, stream, input=WEATHER[0]["content"], tools=RESPONSES_TOOLS, instructions="Be brief."
    )
    _, call = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Rome"})
    result = [{"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}]
    asked = {"input": result, "tools": RESPONSES_TOOLS, "previous_response_id": first.id}
    second = respond(server, stream, **asked)
    assert (second.output_text, second.status) == (REPORT, "completed")
    assert server.client.responses.input_tokens.count(**asked).input_tokens == second.usage.input_tokens
    assert server.client.responses.retrieve(second.id).output_text == REPORT


@streamed_or_not
def test_a_tool_loop_of_messages(server, stream):
    first = message(server, stream, messages=WEATHER, tools=MESSAGES_TOOLS, system="Be brief.")
    _, call = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Rome"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}
    turns = [*WEATHER, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = message(server, stream, messages=turns, tools=MESSAGES_TOOLS)
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", REPORT)
    counted = claude(server).messages.count_tokens(model="m", messages=turns, tools=MESSAGES_TOOLS)
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


@streamed_or_not
def test_a_reply_says_why_it_ended(server, stream):
    stopped = message(server, stream, messages=DESCRIBE, stop_sequences=["it.", " a ci"])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[-1].text) == (
        "stop_sequence",
        " a ci",
        "Rome is",
    )
    assert message(server, stream, messages=SING).stop_reason == "max_tokens"
    assert (
        server.client.responses.create(model="m", input=SING, max_output_tokens=20, **GREEDY).status
        == "incomplete"
    )


@streamed_or_not
def test_a_stop_string_ends_the_answer_and_not_the_thought(server, stream):
    reply = chat(server, stream, messages=DESCRIBE, stop=["it.", "\n", " a ci"])
    assert (reply.message.reasoning, reply.message.content, reply.finish_reason) == (
        "I know it.",
        "Rome is",
        "stop",
    )
    (call,) = chat(server, stream, messages=WEATHER, tools=CHAT_TOOLS, stop=["tool"]).message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Rome"})


def test_a_reply_that_a_stop_string_ends_has_the_engines_counts(server):
    stopped = server.chat(messages=DESCRIBE, stop=[" a ci"], max_tokens=60).json["usage"]
    cut = server.chat(messages=DESCRIBE, max_tokens=stopped["completion_tokens"]).json
    assert cut["choices"][0]["message"]["content"] == "Rome is a city"
    assert cut["usage"]["prompt_tokens"] == stopped["prompt_tokens"]


def test_a_stream_names_the_role_once(server):
    events = server.chat(messages=DESCRIBE, stream=True, max_tokens=60).events[:-1]
    assert [delta["role"] for event in events if (delta := event["choices"][0]["delta"]).get("role")] == [
        "assistant"
    ]


def test_a_begun_answer_goes_on_as_the_answer(server):
    begun = {"role": "assistant", "content": "Rome is"}
    reply = message(server, False, messages=[*DESCRIBE, begun])
    assert [block.type for block in reply.content] == ["text"]
    assert reply.content[0].text.startswith(" a city")


@streamed_or_not
def test_a_full_context_has_the_same_words_and_numbers(server, stream):
    context = server.request("/tokenize", {"prompt": "a"}).json["max_model_len"]
    messages = [{"role": "user", "content": " la" * context}]
    tokens = context + 9  # with the template's own
    with pytest.raises(
        anthropic.BadRequestError, match=f"prompt is too long: {tokens} tokens > {context} max"
    ):
        claude(server).messages.create(model="m", max_tokens=9, messages=messages, stream=stream)
    with pytest.raises(
        openai.APIError, match=f"{tokens} tokens.*maximum context length is {context}"
    ) as raised:
        list(server.client.responses.create(model="m", input=messages, stream=stream))
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match=f"{context + 5} tokens > {context} maximum"):
        server.client.completions.create(model="m", prompt=" la" * (context + 5), stream=stream)


def test_a_broken_history_is_answered(server):
    call = {
        "id": "toolu_1",
        "type": "function",
        "function": {"name": "get_time", "arguments": '{"city": "Ro'},
    }
    picture = {"type": "image_url", "image_url": {"url": plain_png(0, 0, 0)}}
    history = [
        {"role": "tool", "tool_call_id": "lost", "content": [picture]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "function", "name": "get_time", "content": None},
        {"role": "assistant", "content": None},
    ]
    asked = {"messages": WEATHER + history + DESCRIBE, "tools": CHAT_TOOLS}
    reply = server.chat(**asked, max_tokens=1)
    assert reply.status == 200, reply.text
    assert reply.json["usage"]["prompt_tokens"] == server.request("/tokenize", asked).json["count"]


def test_tokenizing(server):
    text = "Rome, 北京<|im_end|>"
    tokens = server.request("/tokenize", {"prompt": text}).json["tokens"]
    assert server.request("/tokenize", {"content": text}).json["tokens"] == tokens
    assert (tokens[-1], server.request("/detokenize", {"tokens": tokens}).json["prompt"]) == (2, text)
    counted = server.request("/tokenize", {"messages": WEATHER, "tools": CHAT_TOOLS})
    used = server.chat(messages=WEATHER, tools=CHAT_TOOLS).json["usage"]["prompt_tokens"]
    assert counted.json["count"] == used
    assert server.request("/detokenize", {"tokens": [10**6]}).status == 400


def test_many_replies_are_one_reply(server):
    prompts = [
        f"<|im_start|>user\nDescribe {city}.<|im_end|>\n<|im_start|>assistant\n" for city in ("Rome", "Paris")
    ]
    asked = {"model": "m", "prompt": prompts * 5, "max_tokens": 30, **GREEDY}
    reply = server.client.completions.create(**asked)
    assert [choice.text.split()[-4] for choice in reply.choices] == ["Rome", "Paris"] * 5
    *chunks, last = server.client.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    texts = ["".join(c.choices[0].text for c in chunks if c.choices[0].index == index) for index in range(10)]
    assert texts == [choice.text for choice in reply.choices]
    counts = {"prompt_tokens", "completion_tokens", "total_tokens"}  # The second finds more in the cache.
    assert last.usage.model_dump(include=counts) == reply.usage.model_dump(include=counts)
    assert reply.usage.prompt_tokens == 5 * sum(
        server.request("/tokenize", {"prompt": p}).json["count"] for p in prompts
    )


def openai_agent(server, kind, **options):
    settings = agents.ModelSettings(temperature=0)
    return agents.Agent("agent", model=kind("m", later(server)), model_settings=settings, **options)


@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_openai_agents(server, kind):
    async def run():
        agent = openai_agent(server, kind, tools=[agents.function_tool(get_weather)])
        streamed = agents.Runner.run_streamed(agent, WEATHER)
        async for _ in streamed.stream_events():
            pass
        whole = await agents.Runner.run(agent, WEATHER)
        typed = await agents.Runner.run(openai_agent(server, kind, output_type=Place), DESCRIBE)
        assert any(isinstance(item, agents.ReasoningItem) for item in whole.new_items)
        return streamed.final_output, whole.final_output, typed.final_output

    assert asyncio.run(run()) == (REPORT, REPORT, ROME)


def pydantic_agent(server, kind, **options):
    if kind is AnthropicModel:
        client = anthropic.AsyncAnthropic(base_url=server.url, api_key="none", max_retries=0)
        provider = AnthropicProvider(anthropic_client=client)
    else:
        provider = OpenAIProvider(openai_client=later(server))
    model = kind("m", provider=provider, profile={"supports_json_schema_output": True})
    return pydantic_ai.Agent(model, model_settings={"extra_body": LIKELIEST, "max_tokens": 100}, **options)


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
def test_pydantic_ai(server, kind):
    async def run():
        agent = pydantic_agent(server, kind, tools=[get_weather])
        async with agent.run_stream(WEATHER[0]["content"]) as result:
            streamed = await result.get_output()
        whole = await agent.run(WEATHER[0]["content"])
        assert any(isinstance(part, pydantic_ai.ThinkingPart) for part in whole.response.parts)
        typed = pydantic_agent(server, kind, output_type=pydantic_ai.NativeOutput(Place))
        return streamed, whole.output, (await typed.run(DESCRIBE[0]["content"])).output

    assert asyncio.run(run()) == (REPORT, REPORT, ROME)


def test_attaching_gives_the_same(server, serve, agent_model):
    if server.plan["backend"] == "lmdeploy":
        pytest.skip("ours is changed by our worker; test_lmdeploy.py attaches to the published one")
    command, variables = server.engine.cmdline(), server.engine.environ()
    (key,) = [
        variables[name]
        for name in ("STOKER_ENGINE_KEY", "LLAMA_API_KEY", "VLLM_API_KEY")
        if name in variables
    ]
    url = f"http://127.0.0.1:{command[command.index('--port') + 1]}"
    attached = serve(agent_model, "--attach", url, env={"STOKER_ENGINE_KEY": key})
    test_a_tool_loop_of_messages(attached, stream=True)
    test_a_tool_loop_of_responses_with_the_history_on_the_server(attached, stream=False)
    test_tool_choice_is_enforced(attached, stream=False)
    test_thinking_is_apart_and_can_be_turned_off(attached, stream=True)
    test_structured_output(attached)
    assert (
        attached.request("/detokenize", attached.request("/tokenize", {"prompt": "Hi"}).json).json["prompt"]
        == "Hi"
    )


def ollama_chat(server, stream, **fields):
    """The whole message, and the last document."""
    options = {**GREEDY, "num_predict": 60, **fields.pop("options", {})}
    reply = ollama.Client(server.url).chat("m", stream=stream, options=options, **fields)
    chunks = list(reply) if stream else [reply]
    messages = [chunk.message for chunk in chunks]
    whole = ollama.Message(
        role="assistant",
        content="".join(each.content for each in messages),
        thinking="".join(each.thinking or "" for each in messages),
        tool_calls=[call for each in messages for call in each.tool_calls or ()],
    )
    return whole, chunks[-1]


@streamed_or_not
def test_ollamas_client_runs_a_tool_loop(server, stream):
    first, last = ollama_chat(server, stream, messages=WEATHER, tools=[get_weather])
    (call,) = first.tool_calls
    assert (first.thinking, first.content, last.done_reason) == ("I need a tool.", "", "stop")
    assert (call.function.name, call.function.arguments) == ("get_weather", {"city": "Rome"})
    turns = [*WEATHER, first, {"role": "tool", "content": "sunny"}]
    assert ollama_chat(server, stream, messages=turns, tools=[get_weather])[0].content == REPORT


@streamed_or_not
def test_ollamas_client_gets_formats_thoughts_and_counts(server, stream):
    answer, _ = ollama_chat(server, stream, messages=DESCRIBE, format=Place.model_json_schema())
    assert Place.model_validate_json(answer.content) == ROME
    answer, last = ollama_chat(server, stream, messages=DESCRIBE, think=False)
    usage = server.chat(messages=DESCRIBE, reasoning_effort="none").json["usage"]
    assert (answer.content, answer.thinking) == (PROSE, "")
    assert (last.prompt_eval_count, last.eval_count) == (usage["prompt_tokens"], usage["completion_tokens"])
    assert last.total_duration == last.load_duration + last.prompt_eval_duration + last.eval_duration
    _, last = ollama_chat(server, stream, messages=SING, options={"num_predict": 9})
    assert (last.done_reason, last.eval_count) == ("length", 9)


def test_ollamas_client_truncates_a_chat_only_on_request(server):
    context = server.plan["context"]
    turns = [{"role": role, "content": "la " * 100} for role in ("user", "assistant") * (context // 150)]
    asked = {"messages": turns + DESCRIBE, "stream": False, "options": {"num_predict": 2, "num_ctx": 131072}}
    refused = server.request("/api/chat", asked)
    assert (refused.status, "--context" in refused.json["error"]) == (400, True)
    assert (
        context - 120
        < server.request("/api/chat", {**asked, "truncate": True}).json["prompt_eval_count"]
        < context
    )


def test_langchain_calls_tools_and_gets_structured_output_as_from_ollama(server):
    (name,) = [each.model for each in ollama.Client(server.url).list().models]
    settings = {"model": name.removesuffix(":latest"), "base_url": server.url, "num_predict": 60, **GREEDY}
    model = ChatOllama(**settings, reasoning=True, validate_model_on_init=True, num_ctx=2048)
    question = HumanMessage(WEATHER[0]["content"])
    first = model.bind_tools(CHAT_TOOLS[:1]).invoke([question])
    (call,) = first.tool_calls
    result = ToolMessage(get_weather(**call["args"]), tool_call_id=call["id"])
    assert model.bind_tools(CHAT_TOOLS[:1]).invoke([question, first, result]).content == REPORT
    assert first.additional_kwargs["reasoning_content"] == "I need a tool."
    assert first.usage_metadata["output_tokens"] > 0
    assert model.with_structured_output(Place).invoke("Describe Rome.") == ROME
    assert OllamaLLM(**settings).invoke("Describe Rome.") == PROSE


def test_every_client_raises_when_the_engine_dies_in_a_stream(server):
    """The last test: it leaves the engine restarting."""
    endless, client = (
        {"model": "m", "stream": True, "extra_body": {**GREEDY, "ignore_eos": True}},
        server.client,
    )

    def read(events, has_begun):
        for _ in events:
            has_begun.set()

    async def read_agent(has_begun):
        agent = openai_agent(server, agents.OpenAIResponsesModel)
        agent.model_settings.extra_body = endless["extra_body"]
        async for event in agents.Runner.run_streamed(agent, SING).stream_events():
            if event.type == "raw_response_event":
                has_begun.set()

    async def read_pydantic(has_begun):
        agent = pydantic_agent(server, AnthropicModel)
        settings = {"extra_body": {**LIKELIEST, "ignore_eos": True}, "max_tokens": 8000}
        async with agent.run_stream("Sing.", model_settings=settings) as result:
            has_begun.set()
            await result.get_output()

    readers = [
        lambda begun: read(client.chat.completions.create(messages=SING, **endless), begun),
        lambda begun: read(client.responses.create(input=SING, **endless), begun),
        lambda begun: read(claude(server).messages.create(messages=SING, max_tokens=8000, **endless), begun),
        lambda begun: asyncio.run(read_agent(begun)),
        lambda begun: asyncio.run(read_pydantic(begun)),
    ]
    with ThreadPoolExecutor(len(readers)) as pool:
        begun = [threading.Event() for _ in readers]
        outcomes = [pool.submit(reader, event) for reader, event in zip(readers, begun, strict=True)]
        assert all(event.wait(TIMEOUT) for event in begun)
        server.engine.kill()
    assert [
        str(outcome.exception()) for outcome in outcomes if "engine" not in str(outcome.exception()).lower()
    ] == []
