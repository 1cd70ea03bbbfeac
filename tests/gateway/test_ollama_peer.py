"""Ollama's API beside a real Ollama that serves the same store, and under Ollama's own command."""

import json
import os
import subprocess
from datetime import datetime

import pytest
from langchain_ollama import OllamaEmbeddings
from support.commands import QUESTION, TIMEOUT, Server, request, scripted
from support.engines import WITH_ENGINES
from support.ollama import real_ollama

from launcher.gateway.pooling.vectors import cosine
from launcher.models.formats.gguf_task import GgufTask

pytestmark = pytest.mark.slow

CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)
# agent_template.jinja, in Go
AGENT_TEMPLATE = """{{ if .Tools }}<|im_start|>system
Tools:{{ range .Tools }} {{ .Function.Name }}{{ end }}<|im_end|>
{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}{{ if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}{{ end }}
</tool_call>{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
{{ if and .IsThinkSet (not .Think) }}<think>

</think>

{{ end }}"""
GREEDY = {"temperature": 0, "repeat_penalty": 1, "num_predict": 40}
WEATHER = [{"role": "user", "content": "What is the weather in Rome?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
CAPITAL = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
COUNTING = "1, 2, 3, 4, 5, 6,"
SHORT_MEMORY = {"repeat_penalty": 5, "repeat_last_n": 1, "num_predict": 9}  # too short to stop the counting
# We name no path, our templates are Jinja, and the name and the context are those that are served.
OURS_BY_DESIGN = ("modelfile", "parent_model", "template", "general.basename", "llama.context_length")
# Each differs from run to run, or is opaque to a client.
VARYING = {"created_at", "modified_at", "expires_at", "id", "digest", "context"}


@pytest.fixture(scope="module")
def pair(smollm_gguf, agent_model, minilm, as_gguf, tmp_path_factory):
    """Our address and Ollama's."""
    folder = tmp_path_factory.mktemp("ollama")
    with real_ollama(folder) as (theirs, create):
        lines = [f"FROM {smollm_gguf}", f'TEMPLATE """{CHATML}"""', "SYSTEM You are a helpful assistant."]
        create("smol", "\n".join([*lines, "PARAMETER stop Zebra", "PARAMETER num_ctx 512"]))
        agent = as_gguf(agent_model, "--dtype", "float16")
        lines = [f"FROM {agent}", f'TEMPLATE """{AGENT_TEMPLATE}"""', "PARAMETER temperature 0"]
        create("me/agent:v1", "\n".join([*lines, "PARAMETER num_ctx 512"]))
        own_key = GgufTask.KEY.encode()  # Without it, the file is like those of Ollama's library.
        converted = as_gguf(minilm, "--dtype", "float16").read_bytes()
        (folder / "mini.gguf").write_bytes(converted.replace(own_key, own_key.upper(), 1))
        create("mini", f"FROM {folder / 'mini.gguf'}")
        env = {**WITH_ENGINES, **only_these_stores(folder), "STOKER_HOME": str(folder / "home")}
        with Server("--on-demand", env=env) as server:
            yield server.url, theirs


def only_these_stores(folder):
    return {"OLLAMA_MODELS": str(folder / "store"), "HF_HUB_CACHE": str(folder / "hub"), "HOME": str(folder)}


def both(pair, route, body=None):
    if isinstance(body, dict) and route in ("/api/chat", "/api/generate", "/api/embed", "/api/embeddings"):
        # Ollama counts the machine's cores, and its threads would spin against each other on this worker's.
        body = {**body, "options": {"num_thread": 1, **(body.get("options") or {})}}
    ours, theirs = (request(url + route, body) for url in pair)
    assert ours.status == theirs.status, (ours.text, theirs.text)
    assert ours.headers.get_content_type() == theirs.headers.get_content_type()
    return [[json.loads(line) for line in reply.text.splitlines()] for reply in (ours, theirs)]


def comparable(value, key=""):
    """The same JSON, with only the type of what must vary."""
    if key.endswith("_at"):
        assert datetime.fromisoformat(value[:19]).year >= 2020
    if key.endswith("_duration"):
        assert value > 0
    if key in VARYING or key.endswith("_duration"):
        return type(value)
    if isinstance(value, dict):
        return {name: comparable(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(comparable, value))
    return value


def joined(lines):
    """A stream's last document with all that the others held. Servers may cut the text at other places."""
    whole = {}
    for line in lines:
        assert {"model", "created_at", "done"} <= line.keys()
        assert line["done"] == (line is lines[-1])
        written = line.get("message", line)
        for name in written.keys() & {"content", "response", "thinking", "tool_calls"}:
            whole[name] = whole[name] + written[name] if name in whole else written[name]
    last = lines[-1]
    return {**last, "message": {**last["message"], **whole}} if "message" in last else {**last, **whole}


GENERATIONS = {
    "chat": ("chat", {"messages": QUESTION}),
    "system": ("chat", {"messages": [{"role": "system", "content": "Be brief."}, *QUESTION]}),
    "length": ("chat", {"messages": QUESTION, "options": {**GREEDY, "num_predict": 3}}),
    "latest": ("chat", {"model": "smol:latest", "messages": QUESTION, "think": False, "tools": None}),
    "generate": ("generate", {"prompt": "What is the capital of Italy?", "system": "Be brief."}),
    "raw": ("generate", {"prompt": COUNTING, "raw": True, "options": {**GREEDY, "num_predict": 9}}),
    "window": ("generate", {"prompt": COUNTING, "raw": True, "options": {**GREEDY, **SHORT_MEMORY}}),
    "think": ("chat", {"model": "me/agent:v1", "messages": [{"role": "user", "content": "Describe Rome."}]}),
    "call": ("chat", {"model": "me/agent:v1", "messages": WEATHER, "tools": TOOLS, "think": False}),
    "load": ("generate", {}),
    "load by chat": ("chat", {"messages": []}),
    "unload": ("generate", {"model": "me/agent:v1", "keep_alive": 0}),
    "unload by chat": ("chat", {"model": "me/agent:v1", "keep_alive": "0s"}),
}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("case", GENERATIONS)
def test_the_real_ollama_generates_the_same_fields(pair, case, stream):
    route, body = GENERATIONS[case]
    asked = {"model": "smol", "options": GREEDY, "stream": stream, **body}
    ours, theirs = (comparable(joined(lines)) for lines in both(pair, f"/api/{route}", asked))
    for reply in (ours, theirs):  # Ollama keeps the new line that ends a thought.
        if "thinking" in reply.get("message", ()):
            reply["message"]["thinking"] = reply["message"]["thinking"].strip()
    assert ours == theirs


def test_the_real_ollama_stops_formats_and_truncates_alike(pair):
    def chat(**fields):
        asked = {"model": "smol", "messages": QUESTION, "stream": False, "options": GREEDY, **fields}
        return [lines[0] for lines in both(pair, "/api/chat", asked)]

    ours, theirs = chat(options={**GREEDY, "stop": ["Paris"]})
    assert (ours["message"], ours["done_reason"]) == (theirs["message"], "stop")
    for reply in chat(format=CAPITAL):
        assert json.loads(reply["message"]["content"]) == {"city": "Paris"}
    turns = [{"role": role, "content": "Hello there. " * 10} for role in ("user", "assistant") * 12]
    ours, theirs = chat(messages=turns + QUESTION, truncate=True, options={**GREEDY, "num_ctx": 256})
    assert ours["prompt_eval_count"] <= 256
    assert abs(ours["prompt_eval_count"] - theirs["prompt_eval_count"]) < 40  # one turn
    assert "Paris" in ours["message"]["content"]
    assert all("error" in reply for reply in chat(messages=turns + QUESTION, truncate=False))


@pytest.mark.parametrize("raw", [False, True])
def test_the_real_ollama_gives_the_same_log_probabilities(pair, raw):
    asked = {
        "model": "smol",
        "prompt": COUNTING,
        "raw": raw,
        "stream": False,
        "logprobs": True,
        "top_logprobs": 2,
    }
    replies = both(pair, "/api/generate", {**asked, "options": {**GREEDY, "num_predict": 3}})
    ours, theirs = (lines[0]["logprobs"] for lines in replies)
    for one, other in zip(ours, theirs, strict=True):
        assert one.keys() == other.keys()
        for entry, expected in zip([one, *one["top_logprobs"]], [other, *other["top_logprobs"]], strict=True):
            assert entry["logprob"] == pytest.approx(expected["logprob"], abs=0.1)
        assert (one["token"], one["bytes"]) == (other["token"], other["bytes"])
        assert one["top_logprobs"][0].keys() == other["top_logprobs"][0].keys()


@pytest.mark.parametrize(
    "fields",
    [
        {"input": "A cat."},
        {"input": ["A cat.", "Rain"], "dimensions": 32},
        {"input": []},
        {"input": "cat " * 900},
    ],
    ids=["one", "shortened", "none", "too long"],
)
def test_the_real_ollama_embeds_alike(pair, fields):
    (ours,), (theirs,) = both(pair, "/api/embed", {"model": "mini", **fields})
    for one, other in zip(ours.pop("embeddings"), theirs.pop("embeddings"), strict=True):
        assert one == pytest.approx(other, abs=0.01)
    assert comparable(ours) == comparable(theirs)


def test_the_real_ollama_points_the_same_way_on_the_older_route(pair):
    (ours,), (theirs,) = both(pair, "/api/embeddings", {"model": "mini", "prompt": "A cat."})
    assert ours.keys() == theirs.keys()
    assert cosine(ours["embedding"], theirs["embedding"]) > 0.999


def assert_has_all_of(ours, theirs, differing=()):
    """We may say more, as later releases of Ollama do."""
    for key, expected in theirs.items():
        if key in differing:
            assert type(ours[key]) is type(expected), key
        elif isinstance(expected, dict):
            assert_has_all_of(ours[key], expected, differing)
        else:
            assert comparable(ours[key], key) == comparable(expected, key), key


def test_the_real_ollama_lists_and_shows_alike(pair):
    def by_name(route):
        return [{each["name"]: each for each in lines[0]["models"]} for lines in both(pair, route)]

    ours, theirs = by_name("/api/tags")
    assert ours.keys() == theirs.keys() == {"smol:latest", "me/agent:v1", "mini:latest"}
    assert_has_all_of(ours, theirs, ["size"])
    assert ours["smol:latest"]["size"] == pytest.approx(theirs["smol:latest"]["size"], rel=0.001)

    both(pair, "/api/generate", {"model": "smol"})
    ours, theirs = by_name("/api/ps")
    assert_has_all_of(ours["smol:latest"], theirs["smol:latest"], ["size"])

    for name in ("smol", "me/agent:v1", "mini"):
        (ours,), (theirs,) = both(pair, "/api/show", {"name": name})
        assert set(ours.pop("capabilities")) - {"insert"} == set(theirs.pop("capabilities"))
        assert set(theirs.pop("parameters", "").splitlines()) <= set(ours["parameters"].splitlines())
        assert_has_all_of(ours, theirs, OURS_BY_DESIGN)
    (ours,), (theirs,) = both(pair, "/api/version")
    assert ours.keys() == theirs.keys()


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat", {"model": "absent", "messages": QUESTION}),
        ("show", {"model": "absent"}),
        ("show", {}),
        ("embed", {"model": "absent", "input": "a"}),
        ("embed", {"model": "mini", "input": [1]}),
        ("embed", {"model": "mini", "input": "cat " * 900, "truncate": False}),
        ("chat", {"model": "mini", "messages": QUESTION}),
        ("chat", {"model": "smol", "messages": QUESTION, "think": True}),
        ("chat", {"model": "smol", "messages": QUESTION, "tools": TOOLS}),
        ("chat", {"model": "smol", "messages": QUESTION, "keep_alive": "soon"}),
        ("chat", {"model": "smol", "messages": "Hi"}),
        ("generate", {"model": "smol", "prompt": "a", "suffix": "b"}),
        ("generate", {"model": "smol", "prompt": "a", "raw": True, "system": "b"}),
    ],
)
def test_the_real_ollama_refuses_with_the_same_status(pair, route, body):
    (ours,), (theirs,) = both(pair, f"/api/{route}", body)
    assert ours.keys() == theirs.keys() == {"error"}
    for words in ("not found", "does not support thinking", "does not support tools"):
        assert (words in ours["error"]) == (words in theirs["error"])


@pytest.fixture
def command(pair, tmp_path):
    """Runs Ollama's own command against our server, or against another one that a test has started."""

    def run(*words, text="", url=pair[0], succeeds=True):
        env = {**os.environ, "OLLAMA_HOST": url, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
        done = subprocess.run(
            ["ollama", *words], input=text, env=env, capture_output=True, text=True, timeout=TIMEOUT
        )
        assert (done.returncode == 0) == succeeds, done.stderr
        return done.stdout if succeeds else done.stderr

    return run


def test_the_real_ollama_command_lists_runs_and_stops(command):
    listed = {line.split()[0] for line in command("list").splitlines()[1:]}
    assert listed == {"smol:latest", "me/agent:v1", "mini:latest"}
    shown = " ".join(command("show", "smol").split())
    assert "architecture llama parameters 134.52M context length 512" in shown
    assert "You are a helpful assistant." in shown

    assert "Rome" in command("run", "me/agent:v1", "Describe Rome.", "--keepalive", "-1s")
    assert "Thinking..." in command("run", "me/agent:v1", text="Describe Rome.")
    assert "Thinking..." not in command("run", "me/agent:v1", "--think=false", text="Describe Rome.")
    (row,) = [line for line in command("ps").splitlines() if line.startswith("me/agent:v1")]
    assert row.split()[-4:] == ["100%", "CPU", "512", "Forever"]
    command("stop", "me/agent:v1")
    assert "me/agent" not in command("ps")

    assert len(json.loads(command("run", "mini", "A cat."))) == 384
    command("stop", "mini")
    assert "--allow-pull" in command("run", "absent", "Hi", succeeds=False)
    assert "--allow-delete" in command("rm", "smol", succeeds=False)
    assert "does not create or copy" in command("cp", "smol", "other", succeeds=False)
    command("pull", "smol")


def test_the_real_ollama_command_pulls_and_removes(command, hub, tiny, serve, tmp_path):
    hub.repos["org/tiny"] = tiny
    env = {**only_these_stores(tmp_path), **hub.env, **scripted()}
    url = serve("--on-demand", "--allow-pull", "--allow-delete", env=env).url
    command("pull", "hf.co/org/tiny", url=url)
    assert "org/tiny:latest" in command("list", url=url)
    assert "word word" in command("run", "org/tiny", "Hi", url=url)
    command("rm", "org/tiny:latest", url=url)
    assert "org/tiny" not in command("list", url=url)
    assert not list(tmp_path.glob("hub-cache/*/blobs/*"))


def test_the_real_ollama_and_we_give_langchain_the_same_vectors(pair):
    texts = ["A cat sat on the mat.", "Rain is likely."]
    ours, theirs = (OllamaEmbeddings(model="mini", base_url=url).embed_documents(texts) for url in pair)
    assert min(map(cosine, ours, theirs)) > 0.999
