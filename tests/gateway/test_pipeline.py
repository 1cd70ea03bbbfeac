"""The pipeline's stages, in front of an engine that plays back a list of replies."""

import asyncio
import re
import threading
from dataclasses import replace

import pytest
from launcher.backends.llamacpp import api as llamacpp
from launcher.backends.vllm import api as vllm
from support.commands import QUESTION, request
from support.playback import OVERFLOW, Engine, texts
from tokenizers import Tokenizer, models, pre_tokenizers

from launcher.backend import AnswerRules, PromptTemplate
from launcher.backend.api import Api, BackendStage, RawText, Usage, edit_deltas
from launcher.gateway import tokens
from launcher.gateway.metrics import Metrics
from launcher.gateway.upstream import Upstream
from launcher.server.sanity.generation import NotSane, find_doubts

TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = {
    "tool_calls": [{"index": 0, "id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
}
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@streamed_or_not
def test_a_backends_own_stage_changes_the_request_and_the_reply(rig, stream):
    class Shout(BackendStage):
        def __call__(self, request):
            return edit_deltas(self.inner(request.changed(context=self.engine.context)), self.shout)

        def shout(self, delta):
            delta.text = delta.text.upper()

    rig.add(Api(stages=(Shout,)), texts("a", "b"))
    assert rig.chat(stream) == ({"content": "AB"}, 2)
    assert rig.engine.received[0]["context"] == 100


def test_fields_that_only_the_engine_knows_reach_the_client(rig):
    rig.add(Api(), texts("a"), [{"content": "a", "novelty": 2}])
    assert rig.post().json["timings"] == 1
    first = rig.post(stream=True).events[0]
    assert (first["timings"], first["choices"][0]["delta"]["novelty"]) == (1, 2)


@streamed_or_not
def test_a_second_pass_replaces_the_free_answer_and_the_thought_comes_once(rig, stream):
    thought = {"reasoning_content": "Hm."}
    rig.add(Api(), [thought, *texts("Prose")], [thought, *texts("{", "}")])
    reply = rig.chat(stream, tools=TOOLS, response_format={"type": "json_object"})
    assert reply == ({**thought, "content": "{}"}, 3)
    assert ["response_format" in body for body in rig.engine.received] == [False, True]


def test_continue_final_message_set_to_false_leaves_the_model_free_to_call(rig):
    rig.add(Api(), [CALL])
    rig.post(tools=TOOLS, response_format={"type": "json_object"}, continue_final_message=False)
    assert "response_format" not in rig.engine.received[0]


@streamed_or_not
def test_a_reply_goes_on_after_an_overflow(rig, stream):
    rest = texts("c") if stream else texts("ab", "c")
    rig.add(llamacpp.API, [*texts("a", "b"), OVERFLOW], rest)
    assert rig.chat(stream, max_tokens=20) == ({"content": "abc"}, 5 + 1 if stream else 2)
    again = rig.engine.received[1]
    assert (again["messages"][1:], again["max_tokens"]) == (
        ([{"role": "assistant", "content": "ab"}], 15) if stream else ([], 20)
    )


def test_a_call_that_was_streamed_before_an_overflow_is_not_sent_again(rig):
    rig.add(llamacpp.API, [CALL, OVERFLOW], [CALL])
    assert rig.chat(stream=True, tools=TOOLS) == (CALL, 1)


def test_a_whole_reply_that_llamacpp_cannot_parse_as_a_stream_is_asked_for_whole(rig):
    rig.add(llamacpp.API, (500, {"error": {"message": "Failed to parse input at pos 3"}}), texts("a", "b"))
    assert rig.chat(stream=False) == ({"content": "ab"}, 2)
    assert [bool(body.get("stream")) for body in rig.engine.received] == [True, False]


def test_tools_are_refused_unless_they_are_not_to_be_used(rig):
    rig.add(Api(lacks=frozenset({"tools"})), texts("a"))
    assert "no parser" in rig.post(tools=TOOLS).json["error"]["message"]
    assert rig.post(tools=TOOLS, tool_choice="none").status == 200


def with_word_tokenizer(folder):
    """The facts of a model whose prompt is the first message, and whose tokens are words."""
    path = folder / "tokenizer.json"
    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "one": 1, "two": 2, "three": 3}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(path))
    rules = AnswerRules(PromptTemplate("{{ messages[0].content }}"), tokenizer=path)
    return {"rules": rules, "tokenizer": path}


def test_half_of_a_surrogate_pair_is_refused_before_the_gateway_tokenizes_it(rig, tmp_path):
    rig.add(llamacpp.API, **with_word_tokenizer(tmp_path))
    chat = rig.post(messages=[{"role": "user", "content": "cut \ud83d"}])
    ids = request(rig.gateway.url + "/tokenize", {"prompt": "cut \ud83d"})
    assert [(reply.status, "surrogate" in reply.text) for reply in (chat, ids)] == [(400, True)] * 2


def test_a_prompt_that_is_counted_and_then_sent_is_tokenized_once(rig, tmp_path, monkeypatch):
    class CountAndSend(BackendStage):
        async def __call__(self, request):
            count = await self.engine.count_tokens(request)
            ids = await self.engine.encode(await self.engine.render(request), False)
            seen.append((count, ids))
            async for event in self.inner(request):
                yield event

    seen, tokenized, encode = [], [], tokens._encode_with
    monkeypatch.setattr(tokens, "_encode_with", lambda *given: tokenized.extend(given[1]) or encode(*given))
    api = replace(llamacpp.API, stages=(CountAndSend,))
    rig.add(api, texts("a"), texts("b"), **with_word_tokenizer(tmp_path))
    for text in ("one two", "three"):
        assert rig.post(messages=[{"role": "user", "content": text}]).status == 200
    assert (seen, tokenized) == ([(2, [1, 2]), (1, [3])], ["one two", "three"])


@pytest.mark.parametrize("pieces", [("one", " two", " three"), ("one", " two three"), ("one two three",)])
def test_tokens_are_counted_up_to_the_stop_string_however_they_are_sent(rig, tmp_path, pieces):
    rig.add(Api(), texts(*pieces), texts("to count the prompt"), **with_word_tokenizer(tmp_path))
    body = {"messages": QUESTION, "max_tokens": 9, "stop_sequences": [" tw"]}
    reply = request(rig.gateway.url + "/v1/messages", body).json
    assert (reply["content"][0]["text"], reply["usage"]["output_tokens"]) == ("one", 2)


@pytest.mark.parametrize(("word", "words", "status"), [("a", 20_000, 400), ("a" * 999, 40, 200)])
def test_a_long_text_reaches_the_engine_only_if_it_may_fit(rig, tmp_path, word, words, status):
    rig.add(Api(), texts("a"), **with_word_tokenizer(tmp_path))
    reply = rig.post(messages=[{"role": "user", "content": " ".join([word] * words)}])
    assert (reply.status, len(rig.engine.received)) == (status, status == 200)
    if status == 400:
        stated = max(map(int, re.findall(r"\d+", reply.json["error"]["message"])))
        assert (reply.json["error"]["code"], 0.99 * words < stated <= words) == (
            "context_length_exceeded",
            True,
        )


@pytest.mark.parametrize("is_complete", [True, False])
def test_a_call_that_the_engine_left_in_the_text_is_found(rig, is_complete):
    arguments = '{"text": "a </tool_call> b"}' if is_complete else '{"text": "a'
    text = f'Well.\n<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'
    rig.add(Api(), texts(text), rules=AnswerRules(PromptTemplate("{{ tools }}<tool_call>{{ messages }}")))
    (choice,) = rig.post(tools=TOOLS).json["choices"]
    calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
    assert (choice["message"]["content"], calls, choice["finish_reason"]) == (
        ("Well.", [{"name": "f", "arguments": arguments}], "tool_calls")
        if is_complete
        else (text, [], "stop")
    )


def test_only_vllm_is_sent_a_priority(rig):
    rig.add(vllm.API, texts("a"))
    rig.add(llamacpp.API, texts("a"), name="other")
    for model in ("ours", "other"):
        assert rig.post(model=model, priority=-1).status == 200
    assert [body.get("priority") for body in rig.engine.received] == [-1, None]


def test_llamacpp_gets_batches_of_few_tokens_or_one_long_input():
    async def batches(lengths):
        return [lengths[batch] async for batch in llamacpp.TokenBatcher().batches(lengths)]

    assert asyncio.run(batches([1024, 1024, 1, 3000, 5])) == [[1024, 1024], [1], [3000], [5]]
    assert list(map(len, asyncio.run(batches([1] * 300)))) == [256, 44]


def test_vllm_reports_its_own_cache_use(rig):
    rig.add(vllm.API)
    rig.engine.page = "".join(
        f'{vllm.CACHE_USE}{{engine="{n}"}} {use}\n' for n, use in enumerate((0.25, 0.5))
    )
    assert "\nstoker_cache_usage_ratio 0.5\n" in rig.get("/metrics").text


def test_metrics_name_the_model_only_while_there_are_several(rig):
    def generated():
        return [
            line
            for line in rig.get("/metrics").text.splitlines()
            if line.startswith("stoker_generated_tokens_total")
        ]

    rig.add(Api(), texts("a", "b"))
    rig.post()
    other = rig.add(Api(), name="other")
    assert generated() == [
        'stoker_generated_tokens_total{model="ours"} 2.0',
        'stoker_generated_tokens_total{model="other"} 0.0',
    ]
    rig.gateway.remove_model(other)
    assert generated() == ["stoker_generated_tokens_total 2.0"]


def test_the_endpoint_picker_finds_one_series_for_all_models(rig):
    def series():
        return [line for line in rig.get("/metrics").text.splitlines() if line.startswith("vllm:")]

    def running(requests, waiting, cache_use, cache_tokens, name):
        async def update_gauges(metrics):
            metrics.describe_start({"cache_tokens": cache_tokens}, "ok")
            metrics.describe_load(requests, waiting, cache_use)

        rig.add(Api(), name=name).update_gauges = update_gauges

    assert len(series()) == 5
    running(2, 1, 0.25, 1600, "ours")
    running(3, 4, 0.5, 320, "other")
    assert series() == [
        "vllm:num_requests_waiting 5.0",
        "vllm:num_requests_running 5.0",
        "vllm:kv_cache_usage_perc 0.5",
        'vllm:cache_config_info{block_size="16",num_gpu_blocks="120"} 1.0',
        'vllm:lora_requests_info{max_lora="0",running_lora_adapters="",waiting_lora_adapters=""} 1.0',
    ]


def test_a_server_without_models_says_so(rig):
    assert (rig.get("/readyz").status, rig.get("/metrics").status) == (503, 200)
    assert rig.get("/v1/models").json["data"] == []
    assert [rig.post(**fields).json["error"]["code"] for fields in ({}, {"model": "m"})] == [
        "model_not_found"
    ] * 2


def test_an_edit_reaches_chunks_that_were_left_as_bytes():
    async def engine():
        yield RawText(b'data: {"choices": [{"text": "a"}]}\n\n')

    async def edited():
        return [
            delta.text async for delta in edit_deltas(engine(), lambda delta: setattr(delta, "text", "b"))
        ]

    assert asyncio.run(edited()) == ["b"]


def piece(index, arguments, name=None):
    return {"tool_calls": [{"index": index, "function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    "deltas",
    [
        [piece(0, '{"a":', "f"), piece(1, '{"b":', "g"), piece(0, "1}"), *texts("Hi"), piece(1, "2}")],
        [piece(0, "", "f"), *texts("H"), piece(0, '{"a":1}'), *texts("i"), piece(1, '{"b":2}', "g")],
        [piece(0, '{"a":1}', "f"), piece(1, '{"b":2}', "g"), piece(0, " "), *texts("Hi")],
    ],
)
def test_interleaved_calls_keep_their_own_arguments(rig, deltas):
    rig.add(Api(), deltas)
    output = request(rig.gateway.url + "/v1/responses", {"input": "Go", "stream": True}).events[-1][
        "response"
    ]["output"]
    calls = [(item["name"], item["arguments"]) for item in output if item["type"] == "function_call"]
    assert calls == [("f", '{"a":1}'), ("g", '{"b":2}')]
    assert [item["content"][0]["text"] for item in output if item["type"] == "message"] == ["Hi"]


def test_metrics_are_registered_only_on_the_gateways_thread(rig, monkeypatch):
    threads, family = set(), Metrics.family

    def recorded(*arguments, **options):
        threads.add(threading.current_thread().name)
        return family(*arguments, **options)

    monkeypatch.setattr(Metrics, "family", recorded)
    rig.add(Api())
    assert threads == {"gateway"}


def test_a_reply_that_is_not_http_does_not_reveal_the_engines_key(rig, monkeypatch):
    monkeypatch.setattr(Engine, "send", lambda self, *_: self.wfile.write(b"not http\r\n\r\n"))
    rig.engine.replies.append(texts("a"))
    upstream = Upstream(
        f"http://127.0.0.1:{rig.engine.server_port}", "sesame", "/", "theirs", "engine", Api()
    )
    with pytest.raises(NotSane, match="ClientResponseError") as failure:
        find_doubts(upstream, 10, needs_chat=False)
    assert "sesame" not in str(failure.value)


def test_the_parts_of_a_request_count_each_prompt_and_its_cached_tokens_once():
    parts = {
        number: Usage(prompt=10, generated=3, cached=cached) for number, cached in enumerate((4, 9, 0, 9))
    }
    total = Usage.total(parts, replies_to_each=2, envelope={}).reported
    assert (total["total_tokens"], total["prompt_tokens_details"]) == (32, {"cached_tokens": 4})
