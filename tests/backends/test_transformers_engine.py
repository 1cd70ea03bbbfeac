"""The transformers engine, on real models."""

import json
import math
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import openai
import psutil
import pytest
from hypothesis import given, settings
from support.bodies import malformed_requests
from support.commands import QUESTION, Server, eventually, run
from support.commands import request as http
from support.engines import OUT, WITH_ENGINES, checkpoint, reference_answer, snapshot
from support.images import about, plain_png

ON_TRANSFORMERS = ("--backend", "transformers")
STORY = "Once upon a time, in a village by the sea, there lived an old fisherman who mended nets. "
PROMPTS = [
    "Hello",
    "The capital of France is",
    "def fibonacci(n):",
    "1, 2, 3,",
    STORY,
    STORY * 3,
    STORY * 13,
    "Why is the sky blue?",
]
LENGTHS = [14, 5, 11, 9, 12, 3, 7, 8]


@pytest.fixture(scope="module")
def server(engine_python, smollm):
    with Server(
        smollm, *ON_TRANSFORMERS, "--dtype", "float32", "--context", "1024", env=WITH_ENGINES
    ) as running:
        yield running


def generated(server, prompts, lengths, together):
    def one(prompt, length):
        choice = server.complete(prompt, max_tokens=length, logprobs=0)
        return choice["logprobs"]["token_ids"], choice["text"]

    with ThreadPoolExecutor(8 if together else 1) as pool:
        return list(pool.map(one, prompts, lengths))


def assert_like_generate(server, python, folder, prompts=PROMPTS, lengths=LENGTHS):
    expected = [
        (answer["tokens"], answer["text"])
        for answer in reference_answer(python, "greedy", folder, prompts, lengths)
    ]
    assert generated(server, prompts[:3], lengths[:3], together=False) == expected[:3]
    assert generated(server, prompts, lengths, together=True) == expected


def test_smollm_equals_generate(server, engine_python, smollm):
    assert_like_generate(server, engine_python, smollm)


@pytest.mark.parametrize(
    ("model", "python"),
    [
        ("distilgpt2", "engine_python"),
        ("opt", "engine_python"),
        ("opt", "old_engine_python"),
        ("smollm", "old_engine_python"),
    ],
)
def test_other_families_and_transformers_4_equal_generate(serve, request, engine_python, model, python):
    folder, python = request.getfixturevalue(model), request.getfixturevalue(python)
    server = serve(folder, *ON_TRANSFORMERS, "--dtype", "float32", "--engine-python", python, "-v")
    assert "batching" in server.log
    assert_like_generate(server, python, folder)
    assert ("chat template" in server.log, server.chat().status) == (model != "smollm", 200)


@pytest.mark.parametrize(
    ("kind", "sizes", "mode"),
    [
        ("mistral", {"sliding_window": 8}, "batching"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "one request at a time"),
    ],
)
def test_sliding_windows_and_hybrid_caches(serve, engine_python, smollm, kind, sizes, mode):
    model = checkpoint(engine_python, "make_random", smollm, OUT, kind, sizes)
    server = serve(model, *ON_TRANSFORMERS, "-v", env=WITH_ENGINES)
    assert mode in server.log
    expected = [
        answer["tokens"] for answer in reference_answer(engine_python, "greedy", model, PROMPTS, LENGTHS)
    ]
    assert [tokens for tokens, _ in generated(server, PROMPTS, LENGTHS, together=True)] == expected


def test_the_users_own_number_of_threads_is_kept(serve, engine_python, distilgpt2):
    server = serve(distilgpt2, *ON_TRANSFORMERS, env={**WITH_ENGINES, "OMP_NUM_THREADS": "3"})
    env = psutil.Process(server.ready["engine_pid"]).environ()
    assert (env["OMP_NUM_THREADS"], "STOKER_ADAPT_THREADS" in env) == ("3", False)


@pytest.fixture(scope="module")
def with_cache_of(engine_python, distilgpt2):
    """The server whose cache holds this many tokens. Its context is 64."""
    with ExitStack() as stack:

        @cache
        def start(tokens):
            sizes = ("--context", "64", "--cache-tokens", tokens)
            return stack.enter_context(Server(distilgpt2, *ON_TRANSFORMERS, *sizes, env=WITH_ENGINES))

        yield start


def test_a_cache_too_small_for_all_makes_requests_wait_and_changes_no_answer(
    with_cache_of, engine_python, distilgpt2
):
    assert_like_generate(with_cache_of(64), engine_python, distilgpt2, PROMPTS[:4], [40, 38, 36, 34])


@pytest.mark.parametrize(("tokens", "together"), [(128, True), (64, False)])
def test_two_nearly_full_contexts_run_at_once_if_the_cache_holds_both(with_cache_of, tokens, together):
    server = with_cache_of(tokens)
    body = {"prompt": [[5] * 44, [6] * 44], "temperature": 0, "ignore_eos": True, "logprobs": 0}
    events = server.request("/v1/completions", {**body, "max_tokens": 20, "stream": True}).events[:-1]
    assert [event["choices"][0]["index"] for event in events] == (
        [0, 1] * 20 if together else [0] * 20 + [1] * 20
    )
    too_long = server.request("/v1/completions", {"prompt": [5] * 70})
    assert (too_long.status, too_long.json["error"]["code"]) == (400, "context_length_exceeded")


def test_transformers_is_told_to_fetch_no_kernels_from_the_hub(server, engine_python):
    code = "from transformers.integrations.hub_kernels import _kernels_enabled; print(_kernels_enabled())"
    env = psutil.Process(server.ready["engine_pid"]).environ()
    assert subprocess.check_output([engine_python, "-c", code], env=env, text=True).strip() == "False"


def test_the_worker_may_drop_the_threads_that_the_launcher_chose(server):
    assert "STOKER_ADAPT_THREADS" in psutil.Process(server.ready["engine_pid"]).environ()


def test_the_openai_client_streams_an_answer_with_usage(server):
    chunks = list(
        server.client.chat.completions.create(
            model="any", messages=QUESTION, temperature=0, stream=True, stream_options={"include_usage": True}
        )
    )
    assert "Paris" in "".join(choice.delta.content for chunk in chunks for choice in chunk.choices)
    assert (chunks[0].choices[0].delta.role, chunks[-2].choices[0].finish_reason) == ("assistant", "stop")
    assert (
        chunks[-1].usage.total_tokens == chunks[-1].usage.prompt_tokens + chunks[-1].usage.completion_tokens
    )


def test_a_later_turn_reports_its_cached_tokens_and_equals_generate(server, engine_python, smollm):
    body = {"prompt": "Chapter 2. " + STORY * 2, "max_tokens": 5, "temperature": 0}
    first = server.request("/v1/completions", body).json
    body["prompt"] += first["choices"][0]["text"] + "\nThe end of the"
    streamed = {**body, "stream": True, "stream_options": {"include_usage": True}}
    *events, last, _ = server.request("/v1/completions", streamed).events
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (first, last)]
    assert cached == [0, first["usage"]["total_tokens"] - 1]
    (expected,) = reference_answer(engine_python, "greedy", smollm, [body["prompt"]], [5])
    assert "".join(event["choices"][0]["text"] for event in events) == expected["text"]
    _, again = (server.chat().json["usage"] for _ in range(2))
    assert again["prompt_tokens_details"]["cached_tokens"] == again["prompt_tokens"] - 1


def test_list_valued_content_and_both_names_for_the_limit(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    assert (
        server.answer(messages=parts, max_tokens=None, max_completion_tokens=3)
        == server.answer(max_tokens=3)
        == "The capital of"
    )


def test_a_stop_across_tokens_is_left_out(server):
    assert server.answer(stop=["al of Fr"]) == "The capit"
    events = server.chat(stop="al of Fr", stream=True).events[:-1]
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == "The capit"


def test_multi_byte_text_streams_intact(server):
    body = {"prompt": "你好🙂" * 8, "max_tokens": 20, "temperature": 0}
    pieces = [
        event["choices"][0]["text"]
        for event in server.request("/v1/completions", {**body, "stream": True}).events[:-1]
    ]
    assert "".join(pieces) == server.complete(**body)["text"]
    assert "你好🙂" in "".join(pieces)
    assert "\ufffd" not in "".join(pieces[:-1])


def test_sampling(server):
    def texts(**fields):
        reply = server.request(
            "/v1/completions", {"prompt": "Once upon", "max_tokens": 8, "temperature": 1.5, **fields}
        )
        return [choice["text"] for choice in reply.json["choices"]]

    assert texts(seed=1, n=3) == texts(seed=1, n=3)
    assert len({*texts(seed=1, n=3), *texts(seed=2)}) == 4
    assert texts(top_k=1) == texts(top_p=0.0001) == texts(min_p=1) == texts(temperature=0)
    assert texts(logit_bias={"28": 100}, max_tokens=3) == [",,,"]


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 5}, {"frequency_penalty": 2}, {"presence_penalty": 2}]
)
def test_penalties_break_a_loop(server, penalty):
    def variety(**fields):
        return len(
            set(
                server.complete("I like cats. I like", max_tokens=20, logprobs=0, **fields)["logprobs"][
                    "token_ids"
                ]
            )
        )

    assert variety(**penalty) > variety()


def test_logprobs(server):
    (entry,) = server.chat(max_tokens=1, logprobs=True, top_logprobs=5).json["choices"][0]["logprobs"][
        "content"
    ]
    assert (entry["token"], entry["logprob"]) == ("The", entry["top_logprobs"][0]["logprob"])
    assert 0.5 < sum(math.exp(other["logprob"]) for other in entry["top_logprobs"]) <= 1


@pytest.mark.parametrize(
    "field",
    [
        {"mirostat": 2},
        {"best_of": 3},
        {"min_tokens": 3},
        {"top_logprobs": 3},
        {"top_k": "5"},
    ],
)
def test_what_cannot_be_honoured_is_a_400(server, field):
    with pytest.raises(openai.BadRequestError, match=next(iter(field))):
        server.client.chat.completions.create(model="any", messages=QUESTION, extra_body=field)


def test_a_schema_that_cannot_be_enforced_is_a_400(server):
    reply = server.chat(guided_json={"type": "array", "uniqueItems": True})
    assert (reply.status, "uniqueItems" in reply.text) == (400, True)


def test_a_prompt_is_scored_as_by_the_model_itself(server, engine_python, smollm):
    prompts = ["Hello there", STORY * 16]  # The second is read in two steps.
    reply = server.request(
        "/v1/completions", {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 0}
    )
    expected = reference_answer(engine_python, "prompt_logprobs", smollm, prompts)
    for choice, prompt, scores in zip(reply.json["choices"], prompts, expected, strict=True):
        first, *others = choice["logprobs"]["token_logprobs"]
        assert (choice["text"], first, others) == (prompt, None, pytest.approx(scores, abs=1e-3))


def test_a_stream_that_is_not_read_waits_while_others_are_served(serve, agent_model):
    # Each chunk repeats the name. A long one fills the sockets' buffers well before a slow reader is dropped.
    flags = ("--dtype", "float32", "--name", "m" * 20_000)
    server = serve(agent_model, *ON_TRANSFORMERS, *flags, env=WITH_ENGINES)
    engine = psutil.Process(server.ready["engine_pid"])
    endless = {"prompt": "la", "max_tokens": 8000, "logprobs": 20, "n": 4, "extra_body": {"ignore_eos": True}}
    with server.client.completions.create(model="m", stream=True, temperature=0, **endless):
        eventually(lambda: engine.cpu_percent(0.5) < 10, timeout=120)
        assert (server.metric("stoker_requests_in_flight"), server.chat().status) == (1, 200)


def test_a_prompt_over_the_context_gets_both_numbers(server):
    reply = server.request("/v1/completions", {"prompt": [5] * 1500})
    assert (reply.status, "1500" in reply.text, "1024" in reply.text) == (400, True, True)


@settings(max_examples=100)
@given(malformed_requests())
def test_no_body_gives_a_500(server, sample):
    assert server.request(*sample).status < 500


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_costing_compute(server, stream):
    engine = psutil.Process(server.ready["engine_pid"])
    endless = {
        "model": "any",
        "prompt": "1",
        "max_tokens": 1000,
        "n": 8,
        "stream": stream,
        "extra_body": {"ignore_eos": True},
    }
    try:
        server.client.completions.create(**endless, timeout=2).close()
    except openai.APITimeoutError:
        assert not stream
    # Left alone it would be busy for minutes.
    eventually(lambda: engine.cpu_percent(0.3) < 10, timeout=20)


def test_the_private_port_needs_the_key_which_is_in_no_command_line(server):
    engine = psutil.Process(server.ready["engine_pid"])
    (listening,) = [found.laddr for found in engine.net_connections() if found.status == "LISTEN"]
    assert (
        listening.ip,
        http(f"http://127.0.0.1:{listening.port}/v1/completions", {"prompt": "a"}).status,
    ) == ("127.0.0.1", 401)
    assert engine.environ()["STOKER_ENGINE_KEY"] not in json.dumps(
        [engine.cmdline(), server.ready, server.log]
    )
    assert not [
        mapped for mapped in psutil.Process(server.process.pid).memory_maps() if "torch" in mapped.path
    ]


@pytest.mark.parametrize(("how", "cause"), [("nan", "dtype-overflow"), ("missing", "weights-missing")])
def test_a_broken_checkpoint_is_never_ready(home, engine_python, smollm, how, cause):
    model = checkpoint(engine_python, "damage", smollm, OUT, how)
    result = run(model, *ON_TRANSFORMERS, "--port", "0", "--json", env=WITH_ENGINES)
    assert (result.code, result.error["cause"], "Ready" in result.err) == (4, cause, False)


def test_a_broken_chat_template_is_never_ready_and_starts_no_build(home, engine_python, smollm, tmp_path):
    model = shutil.copytree(smollm, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages }")
    result = run(model, "--engine-python", engine_python, "--port", "0", "--json")
    assert (result.code, result.error["cause"], "Trying" in result.err) == (3, "tokenizer-broken", False)


@pytest.mark.parametrize("bits", ["8bit", "4bit"])
def test_quantising_at_load(serve, engine_python, smollm, bits):
    server = serve(smollm, *ON_TRANSFORMERS, "--quantize", bits, env=WITH_ENGINES)
    assert (server.plan["quantization"], "Paris" in server.answer(max_tokens=10)) == (bits, True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_on_a_cpu_batch_and_give_the_same_answer(serve, engine_python, smollm, dtype):
    server = serve(smollm, *ON_TRANSFORMERS, "--dtype", dtype, "--force", "-v", env=WITH_ENGINES)
    assert ("batching" in server.log, server.answer()) == (True, "The capital of France is Paris.")


def test_a_vision_model_sees_its_images(serve, engine_python):
    server = serve(
        snapshot("HuggingFaceTB/SmolVLM-256M-Instruct"), "--backend", "transformers", env=WITH_ENGINES
    )
    assert "red" in server.answer(messages=about(plain_png(255, 0, 0)), max_tokens=8).lower()
    assert server.chat(messages=about("data:image/png;base64,AAAA")).status == 400
    assert "Paris" in server.answer()
