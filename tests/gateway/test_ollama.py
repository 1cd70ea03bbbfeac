"""Ollama's API, in front of stand-in engines. test_agents.py and test_ollama_peer.py have real ones."""

import base64
import io
import json
import shutil
from datetime import datetime, timezone

import ollama
import pytest
from PIL import Image
from support.commands import QUESTION, Server, eventually, request, scripted
from support.models import write_model
from support.playback import OVERFLOW, texts

from launcher.backend.api import Api, TokenRoutes
from launcher.backend.api.description import ALL_SAMPLING
from launcher.gateway.dialects.ollama import generate
from launcher.models.answer_rules import NEUTRAL_SAMPLING, AnswerRules
from launcher.models.presets import Presets
from launcher.models.templates.reasoning import Reasoning

API = Api(extensions=frozenset({"chat_template_kwargs", "continue_final_message"}), sampling=ALL_SAMPLING)
TOOLS = [{"function": {"name": name, "description": None, "parameters": {"required": None}}} for name in "ab"]
# What Ollama's documentation lists, at its defaults. Some clients always send all of it.
HABITS = json.loads(
    """{"num_keep": 4, "seed": -1, "num_predict": -1, "typical_p": 1.0, "repeat_last_n": 64, "tfs_z": 1,
    "repeat_penalty": 1.1, "mirostat": 0, "mirostat_tau": 5.0, "mirostat_eta": 0.1, "penalize_newline": true,
    "stop": [], "numa": false, "num_ctx": 131072.0, "num_batch": 512, "num_gpu": -1, "main_gpu": 0, "top_k": 40.0,
    "low_vram": false, "f16_kv": true, "use_mmap": true, "use_mlock": false, "num_thread": 8, "min_p": null}"""
)


def post(rig, route="chat", **fields):
    asked = {"messages": QUESTION} if route == "chat" else {"prompt": "Hi"}
    return request(f"{rig.gateway.url}/api/{route}", {**asked, "stream": False, **fields})


def sent(rig, route="chat", **fields):
    """What the engine gets for this request."""
    rig.engine.replies.append(texts("Yes."))
    reply = post(rig, route, **fields)
    assert reply.status == 200, reply.text
    body = rig.engine.received[-1]
    return {name: body[name] for name in body.keys() - {"model", "stream", "stream_options"}}


def lines_of(reply):
    return [json.loads(line) for line in reply.text.splitlines()]


def call(name, arguments, index=0):
    return {"tool_calls": [{"index": index, "function": {"name": name, "arguments": arguments}}]}


def test_habitual_options_pass_and_only_those_that_matter_reach_the_engine(rig):
    rig.add(API)
    nulls = dict.fromkeys(("tools", "format", "think", "keep_alive"))
    messages = [{**QUESTION[0], "images": None, "tool_calls": [], "thinking": None}]
    assert sent(rig, messages=messages, options=HABITS, **nulls) == {
        "messages": QUESTION,
        "repetition_penalty": 1.1,
        "top_k": 40,
    }


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("chat", {"options": {"mirostat": 2}}, "mirostat"),
        ("chat", {"options": {"typical_p": 0.5}}, "typical_p"),
        ("chat", {"options": {"temprature": 1}}, "temprature"),
        ("chat", {"options": {"temperature": "hot"}}, "temperature"),
        ("chat", {"options": {"num_ctx": "big"}}, "options.num_ctx"),
        ("chat", {"options": {"n": 2}}, "one reply"),
        ("chat", {"options": {"repeat_penalty": 1.2, "repeat_last_n": 8}}, "repeat_last_n"),
        ("chat", {"options": []}, "options"),
        ("chat", {"format": "yaml"}, "format"),
        ("chat", {"think": "hard"}, "think"),
        ("chat", {"top_logprobs": 2}, "logprobs: true"),
        ("chat", {"keep_alive": "5 minutes"}, "keep_alive"),
        ("chat", {"keep_alive": True}, "keep_alive"),
        ("chat", {"messages": [{"content": "Hi"}]}, "messages.0.role"),
        ("chat", {"messages": [{"role": "user", "images": ["/home/me/cat.png"]}]}, "base64"),
        ("chat", {"messages": [{"role": "user", "images": ["http://127.0.0.1/cat.png"]}]}, "base64"),
        ("generate", {"template": "{{ .System }}"}, '"raw": true'),
        ("generate", {"raw": True, "images": ["AAAA"]}, "images"),
        ("generate", {"context": [1, 2, 3]}, "earlier reply of this server"),
        ("generate", {"raw": True, "options": {"messages": [1]}}, "messages"),
        ("generate", {"suffix": "}"}, "fill-in-the-middle"),
    ],
)
def test_what_cannot_be_honoured_is_refused(rig, route, fields, words):
    rig.add(API)
    reply = post(rig, route, **fields)
    assert (reply.status, rig.engine.received) == (400, [])
    assert words in reply.json["error"]


def test_the_window_of_the_penalties(rig):
    rig.add(Api(extensions=frozenset({"repeat_last_n"})))
    assert sent(rig, options={"repeat_penalty": 1.2, "repeat_last_n": 8})["repeat_last_n"] == 8
    assert "repeat_last_n" not in sent(rig, options={"repeat_penalty": 1.2, "repeat_last_n": 2**30})
    assert sent(rig, options={"repeat_penalty": 1.2, "repeat_last_n": 0})["repetition_penalty"] == 1


@pytest.mark.parametrize(
    ("stated", "preset", "expected"),
    [({}, {}, (0.8, 40)), ({"top_p": 0.5}, {}, (1, 0)), ({}, {"temperature": 1}, (1, 40))],
)
def test_ollamas_defaults_hold_only_where_the_model_has_none(rig, stated, preset, expected):
    presets = Presets("a Modelfile", defaults={**preset, "max_tokens": 7})
    rig.add(API, rules=AnswerRules(sampling={**NEUTRAL_SAMPLING, **stated}, presets=presets))
    body = sent(rig)
    assert (body["temperature"], body["top_k"], body["max_tokens"]) == (*expected, 7)
    assert sent(rig, options={"num_predict": -1})["max_tokens"] == 100


@pytest.mark.parametrize(("think", "is_on"), [(None, True), (True, True), ("low", True), (False, False)])
def test_a_model_thinks_unless_it_is_told_not_to(rig, think, is_on):
    rig.add(API, reasoning=Reasoning(switches=("enable_thinking",), is_off_by_default=True))
    assert sent(rig, think=think)["chat_template_kwargs"] == {"enable_thinking": is_on}


@pytest.mark.parametrize(
    ("results", "answered"),
    [
        ([{}, {}], "ab"),
        ([{"tool_name": "b"}, {}], "ba"),
        ([{"tool_call_id": "second"}, {"tool_call_id": "lost"}], "ba"),
    ],
)
def test_results_are_paired_with_their_calls(rig, results, answered):
    rig.add(API)
    calls = [{"function": {"name": "a", "arguments": {"x": 1}}}, {"id": "second", "function": {"name": "b"}}]
    turns = [{"role": "assistant", "tool_calls": calls}, *({"role": "tool", **each} for each in results)]
    body = sent(rig, messages=QUESTION + turns, tools=TOOLS)
    _, asking, *answers = body["messages"]
    names = {each["id"]: each["function"]["name"] for each in asking["tool_calls"]}
    assert "".join(names[each["tool_call_id"]] for each in answers) == answered
    assert body["tools"][0] == {"type": "function", "function": {"name": "a", "parameters": {}}}


def test_calls_come_whole_and_one_that_is_no_object_is_an_error(rig):
    rig.add(API, [call("a", '{"x"'), call(None, ": 1}"), call("b", "", 1)], [call("a", "[1")])
    first, last = lines_of(post(rig, tools=TOOLS, stream=True))
    assert [each["function"] for each in first["message"]["tool_calls"]] == [
        {"index": 0, "name": "a", "arguments": {"x": 1}},
        {"index": 1, "name": "b", "arguments": {}},
    ]
    assert (first["done"], last["done_reason"]) == (False, "stop")
    assert post(rig, tools=TOOLS).status == 502


def test_an_error_in_a_stream_is_its_last_line(rig):
    rig.add(API, [*texts("One"), OVERFLOW])
    reply = post(rig, stream=None)
    first, last = lines_of(reply)
    assert (reply.status, reply.headers["Content-Type"]) == (200, "application/x-ndjson")
    assert (first["message"]["content"], list(last)) == ("One", ["error"])


def test_a_last_message_of_the_assistant_is_continued(rig):
    rig.add(API)
    assert sent(rig, messages=[*QUESTION, {"role": "assistant", "content": "It"}])["continue_final_message"]
    assert sent(rig, messages=[*QUESTION, {"role": "assistant", "content": ""}]) == {"messages": QUESTION}


def test_a_chat_takes_the_fields_of_generate_that_clients_send_along(rig):
    rig.add(API)
    system, _ = sent(rig, system="Be brief.", raw=False, template="", context=[])["messages"]
    assert system == {"role": "system", "content": "Be brief."}


def test_an_image_gets_its_type_and_comes_before_the_text(rig):
    rig.add(API)
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG")
    encoded = base64.b64encode(file.getvalue()).decode()
    image, text = sent(rig, "generate", images=[encoded])["messages"][0]["content"]
    assert (image["image_url"]["url"], text["text"]) == (f"data:image/jpeg;base64,{encoded}", "Hi")


def test_a_context_continues_the_conversation(rig):
    rig.add(API, texts("Grüezi"))
    context = post(rig, "generate", system="Be Swiss.").json["context"]
    assert max(context) < 2**31
    turns = sent(rig, "generate", prompt="Again", context=context)["messages"]
    assert [turn["content"] for turn in turns] == ["Be Swiss.", "Hi", "Grüezi", "Again"]
    assert post(rig, "generate", context=context[:-2]).status == 400


class CountsMessages(TokenRoutes):
    """A token for each character of a chat."""

    async def encode(self, ask, text, add_special_tokens):
        return [0] * len(text)

    async def decode(self, ask, tokens):
        return ""

    async def encode_chat(self, ask, chat):
        return [0] * sum(len(message["content"]) for message in chat["messages"])


def test_truncation_keeps_the_system_prompt_the_question_and_whole_calls(rig):
    rig.add(Api(token_routes=CountsMessages()))

    def kept(*turns, **options):
        messages = [{"role": "system", "content": "S" * 10}]
        for role, text in turns:
            calls = [{"function": {"name": "a"}}] if role == "call" else None
            messages.append({"role": "assistant" if calls else role, "content": text, "tool_calls": calls})
        body = sent(rig, messages=messages, truncate=True, options=options)
        return "".join(message["content"] for message in body["messages"]).removeprefix("S" * 10)

    chat = [("user", "a" * 30), ("assistant", "b" * 30), ("user", "c" * 20)]
    assert kept(*chat) == "b" * 30 + "c" * 20  # A quarter of the context is left for the reply,
    assert kept(*chat, num_predict=5) == "a" * 30 + "b" * 30 + "c" * 20  # unless that needs less.
    assert kept(*chat, num_ctx=40) == "c" * 20
    loop = [("user", "q"), ("call", "1" * 50), ("tool", "r" * 5), ("call", "2" * 20), ("tool", "s" * 5)]
    assert kept(*loop) == "q" + "2" * 20 + "s" * 5
    assert kept(("user", "a" * 80)) == "a" * 80  # The question is cut only if it cannot fit.
    assert kept(("user", "a" * 200 + "end")) == "a" * 62 + "end"


@pytest.mark.parametrize("path", ["/api/chat", "/api/generate"])
def test_a_heartbeat_is_an_empty_chunk(path):
    line = generate.DIALECT.heartbeat(path, {"model": "m"})
    if path == "/api/chat":
        chunk = ollama.ChatResponse.model_validate_json(line)
        assert (chunk.message.role, chunk.message.content) == ("assistant", "")
    else:
        chunk = ollama.GenerateResponse.model_validate_json(line)
        assert chunk.response == ""
    assert (chunk.model, chunk.done, bool(chunk.created_at), line[-1:]) == ("m", False, True, b"\n")
    assert generate.DIALECT.heartbeat(path, {"stream": False}) is None


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    """Serves `tiny` and `coder` on demand."""
    folder = tmp_path_factory.mktemp("on-demand")
    coder = write_model(folder / "coder")
    tokens = {str(id): {"content": f"<fim_{name}>"} for id, name in enumerate(("prefix", "suffix", "middle"))}
    (coder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": tokens}))
    env = {**scripted(), "HOME": str(folder), "HF_HUB_CACHE": str(folder), "OLLAMA_MODELS": str(folder)}
    with Server("--on-demand", tiny, coder, "--context", 256, env=env) as running:
        yield running


def loaded(server):
    return {each.model: each for each in ollama.Client(server.url).ps().models}


def test_clients_learn_all_that_they_need_without_a_load(server):
    client = ollama.Client(server.url)
    client.generate("coder", keep_alive=0)
    assert tuple(map(int, server.request("/api/version").json["version"].split("."))) >= (0, 6, 4)
    listed = {each["name"]: each for each in server.request("/api/tags").json["models"]}
    assert listed.keys() == {"tiny:latest", "coder:latest"}
    for name, each in listed.items():
        assert (each["model"], len(each["digest"]), each["size"] > 0) == (name, 64, True)
        assert all(
            each["details"][key] for key in ("format", "family", "parameter_size", "quantization_level")
        )
    shown = server.request("/api/show", {"name": "coder:latest"}).json
    info = shown["model_info"]
    assert (info[f"{info['general.architecture']}.context_length"], info["general.basename"]) == (
        256,
        "coder",
    )
    assert (shown["capabilities"], ".Suffix" in shown["template"]) == (["completion", "insert"], True)
    assert shown["parameters"].split()[:2] == ["num_ctx", "256"]
    assert ".Suffix" not in client.show("tiny").template
    assert "coder:latest" not in loaded(server)
    assert client.generate("coder", "def f(", suffix="):", options={"num_predict": 20}).eval_count == 20


def test_a_refused_request_loads_nothing(server):
    ollama.Client(server.url).generate("tiny", keep_alive=0)
    for fields in ({"think": True}, {"keep_alive": "soon"}, {"format": 1}):
        assert server.request("/api/chat", {"model": "tiny", "messages": QUESTION, **fields}).status == 400
    assert "tiny:latest" not in loaded(server)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (1800, 1800),
        (90.5, 90),
        ("300", 300),
        ("600s", 600),
        ("1h30m", 5400),
        (".5h", 1800),
        (-1, None),
        ("-1m", None),
    ],
)
def test_keep_alive_in_each_form(server, given, seconds):
    assert ollama.Client(server.url).chat("tiny:latest", keep_alive=given).done_reason == "load"
    left = loaded(server)["tiny:latest"].expires_at - datetime.now(timezone.utc)
    if seconds is None:
        assert left.days > 20 * 365
    else:
        assert left.total_seconds() == pytest.approx(seconds, abs=30)


def test_keep_alive_0_unloads_after_the_reply_and_num_ctx_never_reloads(server):
    client = ollama.Client(server.url)
    client.generate("tiny", keep_alive=-1)
    engines = server.descendants
    for size in (128, 256, 32768):
        assert client.chat("tiny", QUESTION, options={"num_ctx": size}).message.content
    assert server.descendants == engines
    assert client.chat("tiny", QUESTION, keep_alive=0).message.content
    eventually(lambda: "tiny:latest" not in loaded(server))


@pytest.mark.parametrize(
    ("route", "model", "status", "words"),
    [
        ("pull", "tiny:latest", 200, "success"),
        ("pull", "org/other", 403, "--allow-pull"),
        ("delete", "tiny", 403, "--allow-delete"),
        ("delete", "other", 404, "not found"),
        ("show", "/etc", 404, "not found"),
        ("create", "new", 403, "[[models]]"),
        ("copy", "new", 403, "[[models]]"),
        ("push", "tiny", 403, "Ollama itself"),
    ],
)
def test_clients_do_not_change_the_models_unless_allowed(server, route, model, status, words):
    reply = server.request(f"/api/{route}", {"model": model}, method="DELETE" if route == "delete" else None)
    assert (reply.status, words in reply.text) == (status, True), reply.text


def test_an_only_model_answers_to_any_name_but_is_deleted_by_none(serve, tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "mine")
    client = ollama.Client(serve(model, "--allow-delete", "--pin", env=scripted()).url)
    assert client.chat("llama3", QUESTION).model == "llama3"
    for refused, status in [
        (lambda: client.delete("llama3"), 404),
        (lambda: client.pull("llama3"), 403),
        (lambda: client.generate("mine", keep_alive=0), 403),
    ]:
        with pytest.raises(ollama.ResponseError) as raised:
            refused()
        assert raised.value.status_code == status


def test_an_attached_engine_is_listed_and_answers(serve, tiny):
    client = ollama.Client(serve("tiny", "--attach", serve(tiny, env=scripted()).url, env=scripted()).url)
    assert [each.model for each in client.ps().models] == [each.model for each in client.list().models]
    assert "completion" in client.show("tiny:latest").capabilities
    assert client.generate("tiny", "Hi", keep_alive=0).response == "word word "
    assert client.ps().models[0].expires_at.year > 2100


def with_one_value_replaced(value, odd):
    """Each copy of the JSON that has `odd` in one place."""
    yield odd
    if isinstance(value, dict):
        for key, each in value.items():
            yield from ({**value, key: changed} for changed in with_one_value_replaced(each, odd))
    elif isinstance(value, list):
        for at, each in enumerate(value):
            yield from (
                [*value[:at], changed, *value[at + 1 :]] for changed in with_one_value_replaced(each, odd)
            )


CALL = {"id": "1", "function": {"name": "a", "arguments": {}}}
TURNS = [
    {"role": "assistant", "content": "", "thinking": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "content": "1", "tool_name": "a", "tool_call_id": "1", "images": []},
]
SHARED = {"model": "tiny", "stream": False, "truncate": True, "think": False, "format": "", "keep_alive": 99}
SHARED["options"] = {"num_ctx": 99, "num_predict": 2, "top_k": 1, "repeat_penalty": 1, "repeat_last_n": 9}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat", {**SHARED, "messages": QUESTION + TURNS, "tools": []}),
        ("generate", {**SHARED, "prompt": "Hi", "system": "Hm.", "context": [], "raw": False}),
        ("show", {"name": "tiny", "verbose": True, "system": "Hm.", "options": {"stop": ["a"]}}),
        ("pull", {"model": "tiny", "stream": False}),
    ],
)
def test_no_odd_value_fails_inside_the_server(server, route, body):
    assert server.request(f"/api/{route}", body).status == 200
    for odd in (None, True, -7, 1.5, 10**400, "", "\ud800", [], [None], [{}], {"a": [1]}):
        for changed in with_one_value_replaced(body, odd):
            reply = server.request(f"/api/{route}", changed)
            assert reply.status < 500, (changed, reply.text, server.log[-900:])
