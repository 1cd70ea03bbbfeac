"""serve launch, with a stand-in for the agent. tests/gateway/test_coding_agents.py runs the real ones."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import SERVE, Server, in_process, run, scripted, succeed
from support.models import EIGHT_B, write_embedder, write_model
from support.terminal import CTRL_C, Terminal

from launcher.cli.agents.table import AGENTS
from launcher.cli.connect.agent_plan import flags_for_agent
from launcher.cli.connect.requirements import Requirements
from launcher.config import load_settings
from launcher.errors import StokerError
from launcher.facts.gather import gather_facts
from launcher.planning.planner import make_plan

slow = pytest.mark.slow
WITH_TOOLS = "{{ messages }}{{ tools }} <tool_call>"
KEY = "our-secret-key"
CODEX = Requirements("Codex", "launch codex", True, 16384, 65536)
AGENT = """#!{python}
import json, os, signal, sys
files = {{word: open(word).read() for word in sys.argv[1:] if os.path.isfile(word)}}
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
if "wait" in sys.argv:
    print("waiting on a terminal" if sys.stdin.isatty() else "waiting", flush=True)
    while True:
        print("got", signal.sigwait([signal.SIGINT, signal.SIGUSR1]).name, flush=True)
print(json.dumps({{"arguments": sys.argv[1:], "env": dict(os.environ), "files": files}}))
sys.exit(7)
"""


@pytest.fixture(autouse=True)
def _agents(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name in AGENTS:
        (tmp_path / "bin" / name).write_text(AGENT.format(python=sys.executable))
        (tmp_path / "bin" / name).chmod(0o755)
    for name, value in {**scripted(), "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    return write_model(
        tmp_path_factory.mktemp("models") / "coder", WITH_TOOLS, max_position_embeddings=131072
    )


@pytest.fixture(scope="module")
def _server_and_home(coder, tiny, tmp_path_factory):
    env = {"STOKER_HOME": str(tmp_path_factory.mktemp("home")), "STOKER_API_KEY": KEY}
    with Server(tiny, coder, env=env | scripted()) as server:
        yield server, env


@pytest.fixture
def server(_server_and_home, monkeypatch):
    """It has a key, a model that no agent can use, and `coder` with 32768 tokens."""
    server, env = _server_and_home
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    return server


@slow
@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_is_told_of_the_running_model(server, agent):
    result = run("launch", agent, "--", "--help", "two words", env={"no_proxy": "intranet"})
    told = result.json
    assert (result.code, told["arguments"][-2:]) == (7, ["--help", "two words"])
    assert KEY not in str(told["arguments"]) + result.err
    context = "28672" if agent == "aider" else "32768"  # aider is told the part that a prompt may take.
    assert [word for word in (server.url, "coder", context, KEY) if word not in result.out] == []
    assert told["env"]["no_proxy"] == "intranet,127.0.0.1"
    assert [file for file in told["files"] if Path(file).parent.exists()] == []


@slow
def test_a_server_is_named_by_its_port_or_url(server):
    port = server.url.rpartition(":")[2]
    for where in ([port], [server.url + "/v1", "--model", "coder"]):
        assert "model_context_window=32768" in run("launch", "codex", *where).json["arguments"]
    assert "Choose one with --model" in run("launch", "codex", server.url).err
    assert "tiny has a context of 8192" in run("launch", "codex", server.url, "--model", "tiny").err
    assert "Set STOKER_API_KEY" in run("launch", "codex", env={"STOKER_API_KEY": ""}).err


@slow
def test_a_server_with_too_short_a_context_is_left_alone_and_so_is_its_port(serve, coder):
    running = serve(coder, "--context", "4096")
    assert "has a context of 4096 tokens, and Claude Code needs" in run("launch", "claude").err
    result = run("launch", "claude", coder, env={"STOKER_PORT": running.url.rpartition(":")[2]})
    told = result.json["env"]
    assert (result.code, told["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == (7, "65536")
    assert "DISABLE_AUTO_COMPACT" not in told
    assert "would free its memory" in result.err
    assert [each["url"] for each in succeed("ps")["servers"]] == [running.url] != [told["ANTHROPIC_BASE_URL"]]


@slow
def test_signals_reach_the_agent_once(server):
    with Terminal("launch", "codex", "--", "wait") as terminal:
        terminal.wait_for("waiting on a terminal")
        terminal.type(CTRL_C)
        terminal.wait_for("got SIGINT")
        terminal.process.send_signal(signal.SIGUSR1)
        terminal.wait_for("got SIGUSR1")
        terminal.process.terminate()
        assert (terminal.end(), terminal.text.count("got SIGINT")) == (128 + signal.SIGTERM, 1)
    command = [SERVE, "launch", "codex", "--", "wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "got SIGINT\n"
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 128 + signal.SIGHUP


@pytest.mark.parametrize(
    ("agent", "model", "flags", "said"),
    [
        ("codex", {"max_position_embeddings": 32768}, [], "org/model cannot call tools"),
        ("aider", {}, [], "--force runs it anyway"),
        ("codex", {"chat_template": WITH_TOOLS}, [], "a context of 8192 tokens, and Codex needs 16384"),
        ("aider", {"chat_template": WITH_TOOLS}, ["--context", "2048"], "a context of 2048 tokens"),
        ("claude", None, [], "The task of org/model is to embed"),
    ],
)
@slow
def test_an_unsuitable_model_is_refused_before_its_download(home, hub, tmp_path, agent, model, flags, said):
    folder = tmp_path / "model"
    hub.repos["org/model"] = write_embedder(folder) if model is None else write_model(folder, **model)
    result = run("launch", agent, "org/model", *flags, "--json", env=hub.env)
    assert (result.code, result.error["cause"], said in result.err) == (3, "model-unsuitable", True)
    assert "model.safetensors" not in hub.downloaded


@slow
def test_aider_can_be_forced_to_do_without_tools(server):
    assert "openai/tiny" in run("launch", "aider", "tiny", "--force").json["arguments"]


def test_an_agent_that_is_unknown_or_absent(home, monkeypatch):
    assert in_process("launch", "codx")["error"]["fix"] == "Did you mean codex?"
    assert "serve launch codex MODEL" in in_process("launch", "codex")["error"]["fix"]
    monkeypatch.setenv("PATH", "/nowhere")
    error = in_process("launch", "claude", "org/never-looked-up")["error"]
    assert (error["cause"], error["fix"]) == (
        "agent-not-installed",
        "Run: npm install -g @anthropic-ai/claude-code",
    )


def facts_on(profile, tmp_path, template=WITH_TOOLS, **flags):
    model = write_model(tmp_path / "8b", template, **EIGHT_B)
    return gather_facts(str(model), load_settings({"profile": profile, **flags}), to_run=False)


@pytest.fixture
def _real_engines(monkeypatch):
    monkeypatch.delenv("STOKER_NO_INSTALL")


@pytest.mark.usefixtures("_real_engines")
def test_the_context_grows_as_far_as_the_gpu_holds_it(tmp_path):
    assert flags_for_agent(facts_on("h100", tmp_path), CODEX) == {"context": 65536}
    facts = facts_on("rtx-4060-laptop", tmp_path)
    flags = flags_for_agent(facts, CODEX)
    plan = make_plan(facts.with_flags(**flags))
    assert CODEX.least_context <= flags["context"] < 65536
    assert (plan.setup.device.kind, plan.setup.cpu_layers) == ("cuda", 0)


@pytest.mark.usefixtures("_real_engines")
def test_an_engine_that_reads_the_models_calls_is_chosen(tmp_path):
    unusual = "{{ messages }}{{ tools }}"
    facts = facts_on("h100", tmp_path, unusual)
    assert "tools" in make_plan(facts).lacks
    assert "tools" not in make_plan(facts.with_flags(**flags_for_agent(facts, CODEX))).lacks
    with pytest.raises(StokerError, match="vllm has no parser"):
        flags_for_agent(facts_on("h100", tmp_path, unusual, backend="vllm"), CODEX)


@slow
def test_a_server_on_demand_loads_the_model_with_room_for_the_agent(
    serve, hub, coder, tiny, tmp_path, monkeypatch
):
    for name, value in (hub.env | {"HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    hub.repos["org/helper"] = coder
    server = serve("--on-demand", tiny, coder, "--context", "8192")

    def states():
        (running,) = succeed("ps")["servers"]
        return {model["name"]: model["state"] for model in running["models"]}

    assert "tiny cannot call tools" in run("launch", "codex", "tiny").err
    assert set(states().values()) == {"unloaded"}
    for model in ("coder", "org/helper"):
        arguments = run("launch", "codex", model).json["arguments"]
        assert {f'model="{model}"', "model_context_window=16384"} <= set(arguments)
        assert server.url in str(arguments)
    assert "Several models would do" in run("launch", "codex").err
    assert run("chat", "tiny", "--max-tokens", "1", input="hi\n").out == "word \n"
    assert states() == dict.fromkeys(["tiny", "coder", "org/helper"], "ready")
