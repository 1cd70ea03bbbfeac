"""Real coding agents on both CPU engines and through `serve launch`, with nothing but loopback to reach."""

import json
import select
import socket
import socketserver
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from support import weather_mcp
from support.commands import CACHE, SERVE, TIMEOUT, Server
from support.engines import OUT, WITH_ENGINES, cached_environment, checkpoint
from support.loopback import Loopback, LoopbackHandler
from support.rigs import private_network, require_rig, sh

pytestmark = pytest.mark.slow

PACKAGES = ("@openai/codex@0.177.4", "opencode-ai@1.19.5", "@anthropic-ai/claude-code@2.1.358")
AIDER = "aider-chat==0.86.2"
CONTEXT = 16384
PATH = "/usr/local/bin:/usr/bin:/bin"
NOTE = "The sky is sunny"
OVERLONG_NOTE = "1 2 3 4 5 6 7 8 9 0\n" * 900 + NOTE  # short enough that no client cuts it
CODEX = """
model_provider = "stoker"
model_context_window = {context}
sandbox_mode = "workspace-write"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
model_providers.stoker = {{ name = "Stoker", base_url = "{url}/v1" }}
mcp_servers.weather = {{ command = "{python}", args = ["{mcp}"], required = true }}
"""
OPENCODE_OFF = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")


@pytest.fixture(scope="module")
def programs():
    require_rig("npm", "node", "ip")
    folder = CACHE / "coding-agents" / "-".join(package.rpartition("@")[2] for package in PACKAGES)
    with FileLock(CACHE / "coding-agents.lock"):
        if not (folder / "package-lock.json").exists():
            sh("npm", "install", "--prefix", folder, *PACKAGES)
    return folder / "node_modules/.bin"


@pytest.fixture(scope="module")
def aider():
    return cached_environment("aider", [AIDER]).with_name("aider")


@pytest.fixture(scope="module")
def model(engine_python, llama_server, smollm):
    (template,) = llama_server.parents[2].glob("llamacpp-source-*/tree/models/templates/Qwen-Qwen2.5-7B-*")
    return checkpoint(engine_python, "make", str(smollm), str(template), OUT, tools="coding_model.py")


@pytest.fixture(scope="module", params=["transformers", "llamacpp"])
def server(request, programs, aider, model, as_gguf):
    """The agents are installed first: later there is no network."""
    env = WITH_ENGINES
    flags = ("--dtype", "float32")
    if request.param == "llamacpp":
        env = {**env, "STOKER_HOME": str(as_gguf(model, *flags).parents[2])}
    flags += ("--backend", request.param, "--context", CONTEXT)
    with private_network(), Server(model, *flags, env=env) as running:
        yield running


class Agents:
    """Runs each client in one folder, with a home of its own and none of our variables."""

    def __init__(self, programs, server, home):
        self.programs, self.server, self.home = programs, server, home
        self.folder = home / "project"
        self.folder.mkdir()
        (self.folder / "note.txt").write_text(NOTE)

    def run(self, program, *arguments, **env):
        env = {"HOME": str(self.home), "PATH": PATH, "PWD": str(self.folder), **env}
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": TIMEOUT}
        result = subprocess.run([self.programs / program, *arguments], env=env, cwd=self.folder, **options)
        print(result.stdout[-3000:], result.stderr[-3000:])
        return result

    def codex(self, *arguments, model="local"):
        mcp = Path(weather_mcp.__file__)
        (self.home / ".codex").mkdir(exist_ok=True)
        settings = CODEX.format(context=CONTEXT, url=self.server.url, python=sys.executable, mcp=mcp)
        (self.home / ".codex/config.toml").write_text(settings)
        return self.run("codex", "exec", "--skip-git-repo-check", "--model", model, *arguments)

    def opencode(self, *arguments):
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{self.server.url}/v1"},
            "models": {"local": {"limit": {"context": CONTEXT, "output": 1024}}},
        }
        settings = {"model": "stoker/local", "provider": {"stoker": provider}}
        env = {f"OPENCODE_DISABLE_{name}": "1" for name in OPENCODE_OFF}
        return self.run(
            "opencode", "run", "--pure", *arguments, OPENCODE_CONFIG_CONTENT=json.dumps(settings), **env
        )


@pytest.fixture
def agents(programs, server, tmp_path):
    return Agents(programs, server, tmp_path)


def test_codex_runs_a_command(agents):
    assert agents.codex("Use exec.").stdout.strip() == "Sunny."


def test_codex_calls_an_mcp_tool(agents):
    assert agents.codex("Use forecast.").stdout.strip() == "Rainy."


def test_codex_searches_for_a_tool_and_applies_a_patch(agents):
    """It offers these only under the name of a model that it knows."""
    assert agents.codex("Use search.", model="gpt-5.5").stdout.strip() == "Rainy."
    assert agents.codex("Use patch.", model="gpt-5.5").returncode == 0
    assert (agents.folder / "made.txt").read_text() == "made\n"


def test_codex_recognises_a_full_context(agents):
    (agents.folder / "note.txt").write_text(OVERLONG_NOTE)
    assert "ran out of room" in agents.codex("Use exec.").stderr


def test_codex_compacts_a_history_that_is_too_long_to_summarise_whole(agents):
    """Our refusal makes it drop items until the rest fits."""
    (agents.folder / "note.txt").write_text(OVERLONG_NOTE)
    result = agents.codex("--config", f"model_auto_compact_token_limit={CONTEXT * 3 // 4}", "Use exec.")
    assert ("context compacted" in result.stderr, result.returncode) == (True, 0)


def test_opencode_runs_a_command(agents):
    assert agents.opencode("Use bash.").stdout.strip() == "Sunny."


def test_opencode_compacts_a_full_context(agents):
    (agents.folder / "note.txt").write_text(OVERLONG_NOTE)
    events = list(map(json.loads, agents.opencode("--format", "json", "Use bash.").stdout.splitlines()))
    assert "ContextOverflowError" in str(events)
    assert events[-1]["part"]["reason"] == "stop"


class Cloud(LoopbackHandler):
    """The service that the user's own settings name."""

    do_POST = do_CONNECT = LoopbackHandler.do_GET

    def answer(self):
        self.reply_json(400, {})


class Tap(socketserver.BaseRequestHandler):
    """Passes a connection on to `server.target`, and keeps what the client sends."""

    def handle(self):
        with socket.create_connection(self.server.target) as target:
            while data := (source := select.select([self.request, target], [], [])[0][0]).recv(65536):
                if source is self.request:
                    self.server.requests.append(data)
                (target if source is self.request else self.request).sendall(data)


def users_own_settings(cloud):
    """Files and variables that lead each agent to another service, with another key and model."""
    provider = f'name = "Cloud"\nbase_url = "{cloud}/v1"\nhttp_headers = {{ x-secret = "cloud-key" }}'
    for_claude = {
        "ANTHROPIC_BASE_URL": cloud,
        "ANTHROPIC_API_KEY": "cloud-key",
        "ANTHROPIC_CUSTOM_HEADERS": "x-secret: cloud-key",
        "ANTHROPIC_MODEL": "cloud-model",
        "CLAUDE_CODE_USE_BEDROCK": "1",
    }
    for_openai = {"OPENAI_API_KEY": "cloud-key", "OPENAI_BASE_URL": cloud, "OPENAI_API_BASE": cloud}
    for_opencode = {
        "model": "openai/cloud-model",
        "small_model": "openai/cloud-model",
        "agent": {"build": {"model": "openai/cloud-model"}},
        "provider": {"openai": {"options": {"baseURL": cloud}, "models": {"cloud-model": {}}}},
    }
    files = {
        ".codex/config.toml": 'model = "cloud-model"\nmodel_provider = "stoker"\nmodel_reasoning_effort = "xhigh"\n'
        f'sandbox_mode = "workspace-write"\n[model_providers.stoker]\n{provider}',
        ".codex/auth.json": json.dumps({"OPENAI_API_KEY": "cloud-key"}),
        ".claude/settings.json": json.dumps({"apiKeyHelper": "echo cloud-key", "env": for_claude}),
        ".config/opencode/opencode.json": json.dumps(
            {"$schema": "https://opencode.ai/config.json", **for_opencode}
        ),
        ".aider.conf.yml": "model: openai/cloud-model\nweak-model: openai/cloud-model\nopenai-api-key: cloud-key",
        "project/.env": "".join(f"{name}={value}\n" for name, value in for_openai.items()),
    }
    return files, {**for_claude, **for_openai, "http_proxy": cloud, "HTTP_PROXY": cloud}


ONE_TURN = {
    "codex": (["exec", "--skip-git-repo-check", "Use exec."], "Sunny."),
    "opencode": (["run", "--pure", "Use bash."], "Sunny."),
    "claude": (["--print", "Hello."], "Done."),
    "aider": (
        ["--no-git", "--no-check-update", "--no-pretty", "--yes-always", "--message", "Hello."],
        "Done.",
    ),
}


@pytest.fixture(scope="module")
def keyed_server(programs, aider, model, as_gguf):
    env = {**WITH_ENGINES, "STOKER_API_KEY": "our-key"}
    with (
        private_network(),
        Server(as_gguf(model, "--dtype", "float32"), "--name", "org/coder", env=env) as running,
    ):
        yield running


@pytest.mark.parametrize("agent", ONE_TURN)
def test_launch_wins_over_the_users_own_settings_and_leaves_them_alone(
    programs, aider, keyed_server, tmp_path, agent
):
    agents = Agents(programs, keyed_server, tmp_path)
    arguments, answer = ONE_TURN[agent]
    with Loopback(Cloud) as cloud, Loopback(Tap) as tap:
        tap.target = ("127.0.0.1", int(keyed_server.url.rpartition(":")[2]))
        files, env = users_own_settings(cloud.url)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        env |= {f"OPENCODE_DISABLE_{name}": "1" for name in OPENCODE_OFF}
        env |= {"STOKER_API_KEY": "our-key", "PATH": f"{programs}:{aider.parent}:{PATH}"}
        result = agents.run(SERVE, "launch", agent, tap.url, "--", *arguments, **env)
    sent = b"".join(tap.requests).decode()
    assert (result.returncode, answer in result.stdout, cloud.requests) == (0, True, [])
    assert ("cloud-key" in sent, "cloud-model" in sent) == (False, False)
    assert {name: (tmp_path / name).read_text() for name in files} == files
