"""What the real lmdeploy gets wrong by itself. The conformance and agent suites run on it too."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
from launcher.backends.lmdeploy import SERVER
from support.commands import ROOT, SERVE, Server, eventually
from support.engine_rigs import on_a_pretended_card
from support.models import write_model

import launcher
from launcher.server.site import free_port

DESCRIBE = [{"role": "user", "content": "Describe Rome."}]
PROSE = "Rome is a city."
ONLY_PARIS = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "strict": True, "parameters": ONLY_PARIS}}]
TEMPLATE = (Path(__file__).parents[1] / "support/agent_template.jinja").read_text()
# It shows tools as Qwen's template does, and has Llama 3's format for calls.
LIKE_LLAMA_3 = (
    TEMPLATE.replace("{{ tool.function.name }}", "{{ tool | tojson }}").replace("tool_call>", "call>")
    + "{# ipython #}"
)


def start(python, model, folder, *flags, **options):
    arguments = ("--backend", "lmdeploy", "--dtype", "float16", "--context", 512, "--concurrency", 4)
    return Server(model, *arguments, *on_a_pretended_card(python, folder), *flags, **options)


@pytest.fixture(scope="module")
def server(lmdeploy_python, agent_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lmdeploy")
    (folder / "chat.jinja").write_text(LIKE_LLAMA_3)
    with start(lmdeploy_python, agent_model, folder, "--chat-template", folder / "chat.jinja") as running:
        yield running


@pytest.mark.parametrize(("context", "given"), [(2048, '{"sliding_window": 1023}'), (1024, None)])
def test_a_sliding_window_is_one_token_shorter_for_its_kernels(tmp_path, context, given):
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 1024}
    model = write_model(tmp_path, **mistral, max_position_embeddings=4096)
    command = launcher.plan(model, backend="lmdeploy", profile="h100", context=context).command
    assert dict(pairwise(command)).get("--hf-overrides") == given


def tokens_of(server, text):
    return server.request("/tokenize", {"prompt": text}).json["count"]


def prompt_tokens(server, **fields):
    return server.chat(max_tokens=1, **fields).json["usage"]["prompt_tokens"]


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def test_the_template_gets_each_tool_as_the_client_wrote_it(server):
    expected = turn("system", f"Tools: {json.dumps(TOOLS[0])}") + turn("user", "Describe Rome.")
    assert prompt_tokens(server, messages=DESCRIBE, tools=TOOLS) == tokens_of(
        server, f"{expected}<|im_start|>assistant\n"
    )


def test_a_last_assistant_message_is_a_whole_turn_unless_it_is_to_be_continued(server):
    messages, asked = [*DESCRIBE, {"role": "assistant", "content": "Rome is"}], turn("user", "Describe Rome.")
    assert [
        prompt_tokens(server, messages=messages, continue_final_message=flag) for flag in (False, True)
    ] == [
        tokens_of(server, f"{asked}{turn('assistant', 'Rome is')}<|im_start|>assistant\n"),
        tokens_of(server, f"{asked}<|im_start|>assistant\nRome is"),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_in_llama_3s_format_is_forced_and_read(server, stream):
    asked = {"model": "m", "messages": DESCRIBE, "tools": TOOLS, "tool_choice": "required", "temperature": 0}
    asked |= {"reasoning_effort": "none", "max_tokens": 100}
    if stream:
        with server.client.chat.completions.stream(**asked) as chunks:
            reply = chunks.get_final_completion()
    else:
        reply = server.client.chat.completions.create(**asked)
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"stop": "ity"}, "Rome is a c"),  # inside a token
        ({"stop": "s a", "include_stop_str_in_output": True}, "Rome is a"),
        ({"stop": "<|im_end|>"}, PROSE),
        ({"top_k": -1}, PROSE),
    ],
)
def test_a_completion_ends_where_it_is_told_to(server, fields, ending):
    prompt = f"{turn('user', 'Describe Rome.')}<|im_start|>assistant\n"
    assert server.complete(prompt, max_tokens=40, **fields)["text"].endswith(f"\n{ending}")


def test_a_repeated_prompt_comes_from_the_cache(server):
    chat = {"messages": [{"role": "user", "content": "la " * 150}], "max_tokens": 1}
    usages = [server.chat(**chat).json["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 128]


def test_an_empty_prompt_is_one_token_as_on_other_engines_and_the_engine_lives(server):
    reply = server.request("/v1/completions", {"prompt": "", "max_tokens": 1})
    assert (reply.status, reply.json["usage"]["prompt_tokens"]) == (200, 1)
    assert server.answer(messages=DESCRIBE, max_tokens=40) == PROSE


def test_its_server_is_replaced_when_the_engine_behind_it_has_died(server):
    (engine,) = [child for child in server.engine.children() if child.name() == "ZMQMPEngine"]
    engine.kill()
    assert server.chat().status >= 500
    eventually(lambda: server.status() == 503)
    eventually(lambda: server.metric("stoker_engine_restarts_total") == 1, timeout=300)
    assert server.answer(messages=DESCRIBE, max_tokens=40) == PROSE


def test_the_published_server_can_be_attached_and_is_unready_once_its_loop_has_ended(
    lmdeploy_python, agent_model, serve, spawn
):
    port = free_port()
    flags = "--backend pytorch --dtype float16 --server-name 127.0.0.1 --session-len 512 --num-gpu-blocks 32"
    flags += f" --max-batch-size 4 --chat-template hf --reasoning-parser default --server-port {port}"
    # Its start would fail at random, so that one fault is mended.
    program = "from launcher.workers.importing import import_worker; import lmdeploy.cli as theirs; "
    program += f"import_worker({str(SERVER)!r}).keep_the_lock_manager(); theirs.run()"
    command = (lmdeploy_python, "-c", f"import sys; sys.path.append({str(ROOT)!r}); {program}")
    engine = spawn(SERVE, "guard", "--", *command, "serve", "api_server", agent_model, *flags.split())
    attached = serve(agent_model, "--attach", f"http://127.0.0.1:{port}", "--start-timeout", 240)
    assert attached.answer(messages=DESCRIBE, max_tokens=40) == PROSE
    assert attached.answer(messages=DESCRIBE, guided_choice=["Berlin"]) == "Berlin"
    assert attached.chat(messages=DESCRIBE, include_stop_str_in_output=True).status == 400
    assert attached.request("/v1/completions", {"prompt": ""}).status >= 500
    eventually(lambda: attached.status() == 503)
    assert engine.poll() is None


def test_its_own_triton_kernels_answer_in_the_interpreter(lmdeploy_python, agent_model, tmp_path):
    with start(lmdeploy_python, agent_model, tmp_path, "-v", env={"TRITON_INTERPRET": "1"}) as server:
        assert server.answer(messages=DESCRIBE, reasoning_effort="none") == PROSE
        assert "Triton interprets lmdeploy.pytorch.kernels.cuda.pagedattention" in server.log
