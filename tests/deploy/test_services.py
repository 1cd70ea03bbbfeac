"""`serve service` and the compose example: checked by systemd's and Compose's own parsers, and then run."""

import json
import os
import plistlib
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml
from support.commands import CACHE, ROOT, eventually, in_process, request, run, scripted
from support.rigs import require_rig, sh

from launcher.config import Settings
from launcher.server.registry import STOP_TIMEOUT

slow = pytest.mark.slow
CPU, MAC = ("--profile", "cpu-16gb"), ("--profile", "apple-m4-48gb")
AWKWARD = ["100%h", "$HOME ${X}", "a \"b\" 'c'", "模型", "one\nExecStartPost=/bin/false", "\\n\\", ";", ""]
COMPOSE = ROOT / "examples/compose.yaml"


@pytest.fixture(autouse=True)
def _own_folders(home, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def supervisor_socket():
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as ours:
        ours.bind(f"{folder}/notify")
        ours.settimeout(60)
        yield ours


def values(unit, key):
    return re.findall(f"^{key}=(.*)", unit, re.M)


def command_and_variables(unit):
    variables = dict(shlex.split(line)[0].split("=", 1) for line in values(unit, "Environment"))
    return shlex.split(values(unit, "ExecStart")[0]), variables


def verify(unit, folder, scope, **variables):
    """It only warns of most faults, so any output is a rejection."""
    (folder / "checked.service").write_text(unit)
    command = ["systemd-analyze", scope, "verify", folder / "checked.service"]
    env = {**os.environ, "XDG_RUNTIME_DIR": str(folder), **variables}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


@slow
@pytest.mark.parametrize("scope", ["--user", "--system"])
def test_systemd_accepts_the_unit_and_reads_text_as_it_was_given(tiny, tmp_path, monkeypatch, scope):
    require_rig("systemd-analyze")
    folder = shutil.copytree(tiny, tmp_path / '我的 "100%" $X/model').parent
    monkeypatch.chdir(folder)
    monkeypatch.setenv("STOKER_HOME", "home")
    monkeypatch.setattr(sys, "executable", str(folder / "python"))
    made = in_process("service", "model", *CPU, scope, "--name", "a\n%n\\", "--", *AWKWARD)
    assert verify(made["text"], tmp_path, scope) == (0, "")
    assert values(made["text"], "User") == (["root"] if scope == "--system" else [])

    dump = verify(made["text"], tmp_path, scope, SYSTEMD_LOG_LEVEL="debug")[1]
    assert f"WorkingDirectory: {folder}\n" in dump
    assert f"Environment: STOKER_HOME={folder}/home\n" in dump
    (line,) = re.findall(r"Command Line: (.*)", dump)
    words = [quoted or plain for quoted, plain in re.findall(r'"((?:\\.|[^"\\])*)"|(\S+)', line)]
    # The dump has C's escapes. systemd turns $$ into $ only when it starts the command.
    words = [re.sub(r"\\(.)", lambda m: m[1].replace("n", "\n"), word) for word in words]
    assert not any("$" in word.replace("$$", "") for word in words)
    words = [word.replace("$$", "$") for word in words]
    assert words[words.index("run") + 1] == str(folder / "model")
    assert words[words.index("--") + 1 :] == AWKWARD

    assert verify(made["text"].replace("ExecStart=/", "ExecStart=/missing/"), tmp_path, scope)[0] != 0
    assert "blended" in verify(made["text"].replace("=mixed", "=blended"), tmp_path, scope)[1]


@slow
def test_the_units_command_is_ready_when_the_model_is(hub, tiny, home, spawn, supervisor_socket):
    hub.repos["org/gated"], hub.tokens["org/gated"] = tiny, "hf_private"
    secrets = {"STOKER_API_KEY": "sesame", "HF_TOKEN": "hf_private"}
    env = {**hub.env, **scripted("meet"), **secrets}
    printed = run("service", "org/gated", "--user", "--port", "0", env=env)
    assert not any(secret in printed.out + printed.err for secret in secrets.values())
    command, variables = command_and_variables(printed.out)
    variables |= {"SCRIPTED": "meet", "FALLBACK": "absent", "NOTIFY_SOCKET": supervisor_socket.getsockname()}

    without_key = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
    assert [str(without_key.returncode)] == values(printed.out, "RestartPreventExitStatus")
    steps = [line[9:] for line in printed.err.splitlines() if line.startswith("Run") and "ctl " not in line]
    sh("sh", "-ec", "\n".join(steps), env={**os.environ, **env})
    assert Path("config/systemd/user/stoker-gated.service").read_text() == printed.out
    assert [path.stat().st_mode & 0o777 for path in Path("config/stoker").iterdir()] == [0o600] * 2

    def until(text):
        heard = ""
        while text not in heard:
            heard += supervisor_socket.recv(4096).decode() + "\n"
        return heard

    server = spawn(*command, env=variables)
    loading = until("STATUS=Starting scripted: loading")
    assert ("READY" in loading, "EXTEND_TIMEOUT_USEC=" in loading) == (False, True)
    (listed,) = in_process("ps")["servers"]
    assert request(f"{listed['url']}/readyz").status == 503
    with open(home / "scripted-starts", "a") as starts:
        starts.write("The engine waits for a second line here.\n" * 2)
    until("READY=1")
    completions, body = f"{listed['url']}/v1/completions", {"prompt": "a", "max_tokens": 4}
    assert [request(completions, body, {"x-api-key": key}).status for key in ("sesame", "")] == [200, 401]
    children = psutil.Process(server.pid).children(recursive=True)
    assert {"NOTIFY_SOCKET" in child.environ() for child in children} == {False}

    with ThreadPoolExecutor() as pool:
        slowly = {**body, "stream": True, "pause": 0.3}
        running = pool.submit(request, completions, slowly, {"x-api-key": "sesame"})
        eventually(lambda: re.search(r"in_flight(\{.*\})? 1", request(f"{listed['url']}/metrics").text))
        server.terminate()
        until("STOPPING=1")
        assert (running.result().events[-1], server.wait(60)) == ("[DONE]", 0)


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has abstract sockets")
def test_an_engine_that_listens_and_answers_nothing_is_never_ready(tiny):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as ours:
        ours.bind("")  # The kernel picks an abstract name.
        env = {**scripted("say:"), "NOTIFY_SOCKET": "@" + ours.getsockname()[1:].decode()}
        with ThreadPoolExecutor() as pool:
            ending, heard = pool.submit(run, tiny, "--port", "0", "--strict", env=env), b""
            ours.settimeout(0.1)
            while True:
                try:
                    heard += ours.recv(4096)
                except TimeoutError:
                    if ending.done():
                        break
    assert (ending.result().code, b"STATUS=" in heard, b"READY" in heard) == (4, True, False)


@slow
def test_a_mac_gets_a_property_list_that_gives_up_on_wrong_usage(tiny, home, monkeypatch):
    monkeypatch.setenv("stoker_api_key", "sesame")
    made = in_process("service", tiny, *MAC, "--user", "--drain-timeout", "7.5", "--", *AWKWARD, "<&>")
    job = plistlib.loads(made["text"].encode())
    assert job["ProgramArguments"][-len(AWKWARD) - 1 :] == [*AWKWARD, "<&>"]
    assert (job["KeepAlive"], job["ExitTimeOut"]) == ({"SuccessfulExit": False}, 8 + STOP_TIMEOUT)
    assert (made["path"].endswith("LaunchAgents/stoker-tiny.plist"), "sesame" in str(made)) == (True, False)

    (home / "logs").mkdir(parents=True)
    with open(job["StandardErrorPath"], "a") as log:
        ended = subprocess.run(
            job["ProgramArguments"], env=job["EnvironmentVariables"], stderr=log, timeout=60
        )
    assert (ended.returncode, run("logs").out.count("Cannot read the key file")) == (0, 1)


def test_settings_stay_where_they_are_and_secrets_stay_out(tiny, monkeypatch):
    Path("two.toml").write_text(
        f"api_key='sesame'\n[[models]]\nmodel='{tiny}'\nname='one'\nengine_args=['-x']"
    )
    monkeypatch.setenv("STOKER_CONFIG", "two.toml")
    for name, value in {"https_proxy": "me:sesame@127.0.0.1:9", "STOKER_ENGINE_KEY": "sesame"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    made = in_process("service", *CPU, "--host", "0.0.0.0", "--unit", "llm.service", "--system")
    command, variables = command_and_variables(made["text"])
    assert command[1:] == ["run", *CPU, "--host", "0.0.0.0", "--config", os.path.abspath("two.toml")]
    assert (variables["CUDA_VISIBLE_DEVICES"], "sesame" in str(made)) == ("1", False)
    assert made["path"] == "/etc/systemd/system/llm.service"
    assert all(word in made["notes"][0] for word in ("https_proxy", *values(made["text"], "EnvironmentFile")))


def test_the_variables_of_engines_and_stores_are_carried(tiny, monkeypatch):
    carried = {"VLLM_USE_V1": "1", "GGML_VK_VISIBLE_DEVICES": "0", "OLLAMA_MODELS": "/models", "HF_XET": "0"}
    for name, value in {**carried, "EDITOR": "vi"}.items():
        monkeypatch.setenv(name, value)
    _, variables = command_and_variables(in_process("service", tiny, *CPU)["text"])
    assert carried.items() <= variables.items()
    assert "EDITOR" not in variables


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--context", "999999"], "context-too-long"),
        (["--host", "0.0.0.0"], "auth-required"),
        (["--api-key-file", "missing"], "Cannot read the key file"),
        (["--unit", "../other"], "cannot be a service's name"),
        (["--nodes", "2"], "--node-rank"),
        (["--", "--hf-token", "hf_private"], "holds a key"),
        (["--", "caf\udce9"], "not UTF-8"),
        ([*MAC, "--", "a\rb"], "control code"),
    ],
)
def test_what_could_not_run_safely_is_refused_now(tiny, arguments, words):
    assert words in " ".join(map(str, in_process("service", tiny, *CPU, *arguments)["error"].values()))


@slow
def test_compose_accepts_the_example(tmp_path):
    require_rig(compose := CACHE / "compose/bin/docker-compose")
    service = json.loads(sh(compose, "-f", COMPOSE, "config", "--format", "json"))["services"]["stoker"]
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert service["command"][-1] == f"/run/secrets/{service['secrets'][0]['source']}"
    dockerfile = Path(service["build"]["context"], "Dockerfile").read_text()
    assert all(f"ARG {name}=" in dockerfile for name in service["build"]["args"])
    (tmp_path / "compose.yaml").write_text(COMPOSE.read_text().replace("stop_grace", "stop_graze"))
    assert subprocess.run([compose, "config"], capture_output=True).returncode != 0


@slow
def test_the_examples_healthcheck_follows_readiness(serve, tiny, home):
    service = yaml.safe_load(COMPOSE.read_text())["services"]["stoker"]
    assert service["stop_grace_period"] == f"{Settings().drain_timeout + STOP_TIMEOUT:g}s"
    Path("key").write_text("sesame\n")
    server = serve(tiny, "--api-key-file", "key", env=scripted("meet"), wait=False)
    eventually((home / "scripted-starts").exists)
    port = in_process("ps")["servers"][0]["url"].rpartition(":")[2]
    check = [word.replace("8000", port) for word in service["healthcheck"]["test"][1:]]
    assert subprocess.run(check).returncode == 1
    with open(home / "scripted-starts", "a") as starts:
        starts.write("go on\n" * 2)
    server.wait()
    assert subprocess.run(check).returncode == 0
