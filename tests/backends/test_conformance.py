"""What every adapter must do, seen through the gateway. tests/stand_ins says which engines are not real."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import openai
import psutil
import pytest
from support import engine_rigs, vllm_replies
from support.commands import QUESTION, Server, eventually, is_alive
from support.rigs import sh

pytestmark = pytest.mark.slow

ENGINES = ["transformers", "llamacpp", "vllm", "lmdeploy", "mii", "tgi", "mindie", "house"]
ENGINES += ["llamacpp_ready", "vllm_on_cpu"]
# A GPU in software takes a second for each token. These run the server of llamacpp_ready, and meet only
# the tests whose result can depend on the device. The slowest runs only on the rig that uses both devices.
ON_VULKAN = {
    "llamacpp_spilled": ("test_start", "test_chat", "test_several_at_once", "test_shutdown"),
    "llamacpp_on_vulkan": ("test_start", "test_chat", "test_shutdown"),
}
# A crash is tested once for each kind of engine: one process, a tree of them, a container, a daemon behind a shell.
# test_lmdeploy.py kills a real tree from below, and test_retrieval.py kills the transformers engine.
CRASHED = ["llamacpp", "vllm", "tgi", "mindie"]
CONTEXT = 1024


def pytest_generate_tests(metafunc):
    if "start" not in metafunc.fixturenames:
        return
    name = metafunc.function.__name__
    rigs = [*ENGINES, *(rig for rig, tests in ON_VULKAN.items() if name in tests)]
    metafunc.parametrize("start", CRASHED if name == "test_crash" else rigs, indirect=True, scope="module")


@pytest.fixture(scope="module")
def start(request, tmp_path_factory):
    """Returns the engine's server, and starts a new one if a test has ended the last."""
    rig = getattr(engine_rigs, request.param)
    common = ("--backend", request.param.partition("_")[0], "--context", CONTEXT, "--name", "team/模型")
    with (
        rig(request.getfixturevalue, tmp_path_factory.mktemp(request.param)) as (arguments, env),
        ExitStack() as stack,
    ):
        started = []

        def running():
            if not started or started[-1].process.poll() is not None:
                started.append(stack.enter_context(Server(*arguments, *common, env=env)))
            return started[-1]

        yield running


@pytest.fixture
def server(start):
    return start()


def containers(server):
    return (
        sh("podman", "ps", "--all", "--quiet", "--filter", "label=stoker.home").split()
        if server.plan["backend"] == "tgi"
        else []
    )


def test_start(server, request):
    is_spilled = "spilled" in request.node.name
    assert (server.plan["cpu_layers"] > 0) == is_spilled
    assert ("Vulkan0" in server.plan["command"]) == (is_spilled or "vulkan" in request.node.name)
    assert (server.status(), server.plan["context"]) == (200, CONTEXT)
    listening = [
        found.laddr.ip
        for process in server.descendants
        for found in process.net_connections()
        if found.status == "LISTEN"
    ]
    assert set(listening) <= {"127.0.0.1"}
    if "vllm_on_cpu" in request.node.name:
        assert vllm_replies.record(server.engine) == json.loads(vllm_replies.RECORDED.read_text())


def test_chat(server):
    reply = server.client.chat.completions.create(
        model="other", messages=QUESTION, temperature=0, top_p=1.0, max_completion_tokens=20
    )
    assert (reply.model, reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "team/模型",
        "The capital of France is Paris.",
        "stop",
    )
    assert reply.usage.prompt_tokens == 37


def test_stream(server):
    chunks = list(
        server.client.chat.completions.create(
            model="other", messages=QUESTION, temperature=0, max_tokens=3, stream=True
        )
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The capital of"
    assert (chunks[-1].choices[0].finish_reason, {chunk.model for chunk in chunks}) == (
        "length",
        {"team/模型"},
    )


def test_values_that_ask_for_nothing_are_accepted(server):
    reply = server.chat(presence_penalty=0, logit_bias={}, response_format={"type": "text"})
    assert reply.json["choices"][0]["message"]["content"] == "The capital of France is Paris."


def test_the_end_token_is_never_text(server):
    prompt = (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
        f"<|im_start|>user\n{QUESTION[0]['content']}<|im_end|>\n<|im_start|>assistant\n"
    )
    chunks = server.client.completions.create(
        model="m", prompt=prompt, temperature=0, max_tokens=20, stream=True
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == "The capital of France is Paris."
    generated = server.request("/generate", {"inputs": prompt}).json["generated_text"]
    assert generated == "The capital of France is Paris."


def test_a_prompt_of_token_ids_is_answered_or_refused_by_name(server):
    reply = server.request("/v1/completions", {"prompt": [504, 3575], "max_tokens": 1})
    if server.plan["backend"] == "tgi":
        assert (reply.status, "vllm" in reply.text) == (400, True)
    else:
        assert reply.json["usage"]["prompt_tokens"] == 2


def test_a_completion_has_openais_default_length_and_shape_of_logprobs(server):
    asked = {"prompt": "1, 2, 3,", "temperature": 0}
    assert server.request("/v1/completions", asked).json["usage"]["completion_tokens"] == 16
    reply = server.request("/v1/completions", {**asked, "logprobs": 2, "max_tokens": 2})
    if server.plan["backend"] in ("lmdeploy", "tgi", "mindie"):
        assert reply.status == 400
    else:
        logprobs = reply.json["choices"][0]["logprobs"]
        assert (logprobs["tokens"], len(logprobs["top_logprobs"][0])) == ([" ", "4"], 2)


def test_messages_and_responses(server):
    asked = {"temperature": 0, "stream": True}
    events = server.request("/v1/messages", {**asked, "messages": QUESTION, "max_tokens": 3}).events
    assert "".join(event.get("delta", {}).get("text", "") for event in events) == "The capital of"
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"
    *_, last = server.request("/v1/responses", {**asked, "input": QUESTION, "max_output_tokens": 3}).events
    assert last["response"]["output"][0]["content"][0]["text"] == "The capital of"


def test_tokens(server):
    assert server.request("/v1/messages/count_tokens", {"messages": QUESTION}).json == {"input_tokens": 37}
    if server.plan["backend"] == "house":  # It has no routes for them, and a GGUF file no tokenizer.json.
        assert server.request("/tokenize", {"prompt": "The capital"}).status == 400
    else:
        assert server.request("/tokenize", {"prompt": "The capital"}).json["tokens"] == [504, 3575]
        assert server.request("/detokenize", {"tokens": [504, 3575]}).json["prompt"] == "The capital"


def test_a_constraint_is_honoured_or_listed_as_lacking(server):
    schema = {
        "name": "reply",
        "schema": {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]},
    }
    for field, value, answer in (
        ("response_format", {"type": "json_schema", "json_schema": schema}, '{"a":1}'),
        ("guided_choice", ["Lyon"], "Lyon"),
        ("guided_regex", "Ly.n", "Lyon"),
    ):
        reply = server.chat(**{field: value})
        if field in server.plan["lacks"]:
            assert (reply.status, "vllm" in reply.text) == (400, True)
        elif server.plan["backend"] != "house" or field == "response_format":  # It states no extensions.
            assert "".join(reply.json["choices"][0]["message"]["content"].split()) == answer


def test_an_empty_prompt_leaves_the_engine_working(server):
    assert server.request("/v1/completions", {"prompt": "", "max_tokens": 1}).status in (200, 400)
    assert "Paris" in server.answer()


def test_n_is_honoured_or_listed_as_lacking(server):
    asked = {"prompt": ["1, 2, 3,", "a, b, c,"], "n": 2, "max_tokens": 1, "temperature": 0.01}
    reply = server.request("/v1/completions", asked)
    if "n" in server.plan["lacks"]:
        assert reply.status == 400
    else:
        assert [choice["text"] for choice in reply.json["choices"]] == [" ", " ", " d", " d"]


def test_several_at_once(server):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: server.answer(), range(4))) == {"The capital of France is Paris."}


@pytest.mark.parametrize("stream", [False, True])
def test_stop_sequences(server, stream):
    reply = server.chat(stop=["of Fra"], stream=stream)
    choices = [event["choices"][0] for event in reply.events[:-1]] if stream else reply.json["choices"]
    text = "".join(choice["delta" if stream else "message"].get("content") or "" for choice in choices)
    assert (text, choices[-1]["finish_reason"]) == ("The capital ", "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_overflow(server, stream):
    with pytest.raises(openai.BadRequestError, match=str(CONTEXT)):
        server.client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "word " * 2000}], stream=stream
        )


def test_crash(server):
    restarts = server.metric("stoker_engine_restarts_total")
    server.engine.kill()
    eventually(lambda: server.metric("stoker_engine_restarts_total") == restarts + 1, timeout=300)
    assert "Paris" in server.answer()
    assert len(containers(server)) <= 1


def test_shutdown(server):
    family = server.descendants
    assert server.engine in family
    server.stop(signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, family)) and not containers(server))


def test_a_container_that_outlived_its_launcher_and_keeper_is_swept(serve, request, tmp_path):
    def running():
        return sh("podman", "ps", "--all", "--format", "{{.Names}}", "--filter", "label=stoker.home").split()

    with engine_rigs.tgi(request.getfixturevalue, tmp_path) as (arguments, env):
        first = serve(*arguments, "--backend", "tgi", env=env)
        keeper = first.descendants[0]
        first.process.send_signal(signal.SIGSTOP)
        keeper.kill()
        first.stop(signal.SIGKILL)
        (leftover,) = running()
        second = serve(*arguments, "--backend", "tgi", env=env)
        assert (len(running()), leftover in running()) == (1, False)
        assert (second.stop(), running()) == (0, [])


@pytest.mark.parametrize("release", ["1.0.RC1", "3.0.0"])
def test_mindie_with_its_real_configs(serve, request, shared, tmp_path, release):
    stock = (shared / f"engines/data/mindie-config-{release}.json").read_text()
    permission = ["--", "--replace-installed-config"] if release == "1.0.RC1" else []
    with engine_rigs.mindie(request.getfixturevalue, tmp_path, stock) as (arguments, env):
        server = serve(*arguments, "--backend", "mindie", "--context", "1024", *permission, env=env)
        (installed,) = tmp_path.glob("*/Ascend/mindie/latest/mindie-service/conf/config.json")
        assert (installed.read_text() == stock) == (not permission)
        if not permission:
            private = Path(psutil.Process(server.ready["engine_pid"]).environ()["MIES_CONFIG_JSON_PATH"])
            assert json.loads(private.read_text())["BackendConfig"]["ScheduleConfig"]["maxIterTimes"] == 1024
        server.stop(signal.SIGKILL)
        eventually(
            lambda: (
                [path.name for path in installed.parent.iterdir()] == ["config.json"]
                and installed.read_text() == stock
            )
        )
