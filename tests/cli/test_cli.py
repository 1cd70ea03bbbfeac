"""Daily use, settings, and the Python API."""

import asyncio
import json
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest
from support.commands import ROOT, SERVE, in_process, is_alive, request, run, scripted, succeed
from support.models import write_thinking_model

import launcher
from launcher.config import load_settings

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["doctro"], "Did you mean doctor?"),
        (["m/m", "--contxt", "5"], "--context"),
        (["plan", "m/m", "--context", "lots"], "'lots' is not valid for context"),
        pytest.param(["plan"], "MODEL", marks=slow),
        pytest.param(["plan", "m/m", "--dtype", "int3"], "float16", marks=slow),
        pytest.param(["explain", "/no/such.log"], "No such file", marks=slow),
        pytest.param(["m/m", "--nodes", "2"], "--node-rank", marks=slow),
    ],
)
def test_wrong_usage_is_exit_2_with_one_json_document(arguments, said):
    result = run(*arguments, "--json")
    assert (result.code, result.json["ok"], said in result.err) == (2, False, True), result.err


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    file = tmp_path / "设置.toml"
    file.write_text(
        "port = 1\nContext = 100\nstall-timeout = 5\ndevices = [1, 0]\ndtype = 'BF16'",
        "utf-8-sig",
        newline="\r\n",
    )
    for name, value in {
        "STOKER_CONTEXT": "200",
        "STOKER_STALL_TIMEOUT": "6",
        "STOKER_PORT": "tcp://127.0.0.1:8000",
    }.items():
        monkeypatch.setenv(name, value)
    settings = load_settings({"stall_timeout": "7", "context": None}, file)
    assert (settings.port, settings.context, settings.stall_timeout, settings.devices, settings.dtype) == (
        1,
        200,
        7,
        (1, 0),
        "bfloat16",
    )


@pytest.mark.parametrize(
    ("stated", "fix"), [('"1"', None), ("2", "Upgrade Stoker."), ('"one"', "Write `format = 1`.")]
)
def test_only_a_later_format_asks_for_an_upgrade(tmp_path, stated, fix):
    (tmp_path / "settings.toml").write_text(f"format = {stated}")
    assert in_process("profiles", "--config", tmp_path / "settings.toml").get("error", {}).get("fix") == fix


@slow
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("sesame\n", "utf-8"),
        ("sesame\r\n", "utf-16"),
        ("# ours\r\n[ann]\r\n  sesame\t# a laptop\r\n[bob]\r\nother", "utf-8-sig"),
        ('[ann]\n"open sesame"\n', "utf-8"),
    ],
)
def test_the_printed_curl_line_works_with_any_key_file(serve, tiny, tmp_path, text, encoding):
    (file := tmp_path / "my 密钥").write_bytes(text.encode(encoding))
    server = serve(tiny, "--api-key-file", file, env=scripted())
    (line,) = [line[3:] for line in server.log.splitlines() if line.startswith("Try ")]
    assert "choices" in json.loads(subprocess.run(["sh", "-c", line], capture_output=True).stdout)
    assert "sesame" not in server.log


@slow
@pytest.mark.parametrize("program", [ROOT / "serve", SERVE])
def test_ctrl_c_during_the_imports_prints_no_traceback(spawn, program):
    """Python names each import as it ends, which shows how far it has come."""
    env = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    for module in ("hashlib", "launcher.errors", "typer"):
        process = spawn(program, "doctor", stderr=subprocess.PIPE, text=True, env=env)
        assert any(line.rpartition("|")[2].strip() == module for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert ("Traceback" in process.stderr.read(), process.wait() in (130, -signal.SIGINT)) == (
            False,
            True,
        )


def test_a_misspelt_setting_gets_a_suggestion(tmp_path):
    (tmp_path / "settings.toml").write_text("concurency = 4")
    with pytest.raises(launcher.StokerError) as raised:
        load_settings({}, tmp_path / "settings.toml")
    assert raised.value.fix == "Did you mean concurrency?"
    assert load_settings({}, ROOT / "examples/settings.toml").concurrency == 4


def test_the_rank_comes_from_the_controller(monkeypatch, tiny):
    monkeypatch.setenv("LWS_WORKER_INDEX", "1")
    monkeypatch.setenv("LWS_LEADER_ADDRESS", "head")
    assert " ".join(launcher.plan(tiny, profile="h100", nodes=2).command).endswith(
        "--node-rank 1 --master-addr head --headless"
    )


def test_the_plan_for_people(tiny):
    def labels(*flags):
        lines = run("plan", tiny, "--profile", "rtx-3060-laptop", *flags).out.splitlines()
        return {line[:9].strip() for line in lines}

    short = labels()
    assert {"Machine", "Model", "Engine", "Memory", "Install", "Wait", "Prefer"} <= short
    assert {"Fallback", "Rejected", "Command"} <= labels("-v") - short


@pytest.mark.slow
def test_doctor_finds_the_laptops_problems_and_saves_this_machine(tmp_path):
    problems = {
        problem["cause"]: problem["fix"]
        for problem in succeed("doctor", "--profile", "rtx-3060-laptop")["problems"]
    }
    assert ("in Windows" in problems["driver-too-old"], "toolkit-mismatch" in problems) == (True, True)
    here = succeed("doctor", "--save-profile", tmp_path / "here.toml")["machine"]
    assert succeed("doctor", "--profile", tmp_path / "here.toml")["machine"]["cpu_flags"] == here["cpu_flags"]


def test_explain(tmp_path):
    (tmp_path / "log").write_text("\x1b[31mOSError: [Errno 28] No space left on device\x1b[0m\r\n", "utf-16")
    found = succeed("explain", tmp_path / "log")
    assert (found["cause"], found["evidence"]) == (
        "disk-full",
        ["OSError: [Errno 28] No space left on device"],
    )
    assert succeed("explain", "-", input="all is well")["cause"] == "none"


@slow
def test_detach_ps_logs_chat_and_stop(home, tiny):
    failed = run(tiny, "--detach", "--port", "0", "--json", env=scripted("crash"))
    assert (failed.code, failed.error["cause"]) == (4, "engine-failed")
    started = succeed(tiny, "--detach", "--port", "0", env=scripted("talk:0.1"))
    try:
        assert [(server["url"], server["state"]) for server in succeed("ps")["servers"]] == [
            (started["url"], "ready")
        ]
        assert run("chat", "--max-tokens", "2", input="hi\n/clear\nagain\n").out == "word word \n" * 2
        following = subprocess.Popen([SERVE, "logs", "-f", "tiny"], stdout=subprocess.PIPE, text=True)
        following.stdout.readline()
    finally:
        succeed("stop", "--all")
    followed = following.stdout.read()
    assert ("loaded shard 0" in followed, "Stopped" in followed, following.wait()) == (True, True, 0)
    assert (succeed("ps")["servers"], run("stop", "--json").error["cause"]) == ([], "server-not-found")


@slow
def test_a_reused_pid_is_never_signalled(serve, home, tiny, spawn):
    serve(tiny, env=scripted()).stop(9)
    (record,) = home.glob("servers/*.json")
    stranger = spawn("sleep", "600")
    record.write_text(json.dumps({**json.loads(record.read_text()), "pid": stranger.pid}))
    assert (succeed("stop", "--all")["stopped"], stranger.poll()) == ([], None)


@slow
def test_closing_the_terminal_ends_everything(home, tiny):
    pid, terminal = pty.fork()
    if not pid:
        os.execve(
            SERVE, [SERVE, str(tiny), "--port", "0"], {**os.environ, **scripted("talk:1"), "TERM": "xterm"}
        )
    seen = b""
    while b"curl" not in seen:
        seen += os.read(terminal, 4096)
    family = psutil.Process(pid).children(recursive=True)
    os.close(terminal)
    assert (os.waitpid(pid, 0)[1], b"\x1b[" in seen, any(map(is_alive, family))) == (0, True, False)


def test_completion_and_version():
    completing = {"_SERVE_COMPLETE": "complete_bash", "COMP_WORDS": "serve do", "COMP_CWORD": "1"}
    assert run(env=completing).out.split() == ["doctor"]
    assert subprocess.check_output([sys.executable, "-m", "launcher", "--version"], text=True).startswith(
        "stoker 0."
    )


@pytest.mark.slow
def test_python_api_inside_a_running_loop(home, tiny, monkeypatch):
    for name, value in scripted().items():
        monkeypatch.setenv(name, value)

    async def notebook():
        with launcher.serve(tiny, api_key="sesame", context=100, engine_args=["--a"]) as server:
            assert (
                request(f"{server.url}/v1/models", headers={"x-api-key": "sesame"}).json["data"][0][
                    "max_model_len"
                ]
                == 100
            )
            return psutil.Process(server.engine_pid)

    assert not is_alive(asyncio.run(notebook()))
    with pytest.raises(launcher.StokerError) as raised, launcher.serve(tiny, context=10**6):
        pass
    assert (raised.value.cause, raised.value.exit_code) == ("context-too-long", 3)


def test_the_reference_is_current():
    subprocess.run([sys.executable, ROOT / "scripts/write_docs.py", "--check"], check=True)


def test_a_stop_signal_during_an_import_is_raised_after_it(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, time; os.kill(os.getpid(), 15); time.sleep(0.1); print('whole')"
    )
    program = (
        "from launcher.cli.signals import *; interrupt_on_stop_signals(); import slow, time; time.sleep(600)"
    )
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (result.stdout, result.stderr.split()[-1]) == ("whole\n", "KeyboardInterrupt")


@pytest.mark.slow
def test_chat_keeps_the_thought_off_stdout(serve, tmp_path):
    server = serve(write_thinking_model(tmp_path / "model"), env=scripted("say:<think>Hm.</think>Yes."))
    result = run("chat", server.url, "--max-tokens", "1", input="hi\n")
    assert (result.out, result.err.partition("Warning  The reply was cut")[0]) == ("Yes.\n", "Hm.\n")
