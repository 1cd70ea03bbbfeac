"""Build locks, with real torch, a real compiler and real signals."""

import fcntl
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.commands import SERVE, eventually, is_alive, run, succeed
from support.engines import cached_environment

from launcher.process.jit import locks
from launcher.process.jit.builders import Builder

pytestmark = pytest.mark.slow

TINY = '#include <pybind11/pybind11.h>\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("answer", [] { return 42; }); }\n'
LOAD = "from torch.utils.cpp_extension import load; print(load('tiny', ['tiny.cpp']).answer())"
HOLD = "import sys, time; file = open(sys.argv[1]); print(flush=True); time.sleep(600)"


@pytest.fixture(autouse=True)
def lock(tmp_path, monkeypatch, home):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "builds"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "builds/tiny").mkdir(parents=True)
    return tmp_path / "builds/tiny/lock"


@pytest.fixture
def owner(lock, spawn):
    lock.touch()
    process = spawn(sys.executable, "-c", HOLD, lock, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


@pytest.fixture
def torch_load(engine_python, tmp_path, monkeypatch):
    (tmp_path / "tiny.cpp").write_text(TINY)
    monkeypatch.setenv("PATH", f"{cached_environment('ninja', ['ninja']).parent}:{os.environ['PATH']}")
    return engine_python, "-c", LOAD


def states():
    return {entry["path"]: (entry["state"], entry["pid"]) for entry in succeed("locks")["locks"]}


def compilers(process):
    return [
        child
        for child in psutil.Process(process.pid).children(recursive=True)
        if is_alive(child) and child.name() == "cc1plus"
    ]


def test_only_locks_without_an_owner_are_cleaned_however_old(lock, owner, tmp_path):
    os.utime(lock, (0, 0))
    dead = tmp_path / "cache/torch_extensions/py311_cu121/op/lock"
    dead.parent.mkdir(parents=True)
    dead.touch()
    assert states() == {str(lock): ("live", owner.pid), str(dead): ("stale", None)}
    assert str(dead) in succeed("doctor")["problems"][-1]["message"]
    succeed("locks", "--clean")
    assert (lock.exists(), dead.exists()) == (True, False)


def test_what_torch_2_14_leaves_is_free_unless_it_is_flocked(lock, tmp_path):
    lock.touch()
    (tmp_path / "my env/torch").mkdir(parents=True)
    (tmp_path / "my env/torch/version.py").write_text("__version__ = '2.14.1+cu130'")
    lock.with_name("build.ninja").write_text(f"cflags = -isystem '{tmp_path}/my env/torch/include' -O3")
    assert locks.examine(lock).state == "free"
    with open(lock) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert states() == {str(lock): ("live", os.getpid())}


def test_without_a_lease_a_pod_cannot_tell_that_a_lock_is_stale(lock, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(locks.fcntl, "fcntl", refuse)
    monkeypatch.setattr("launcher.process.probe.CONTAINER_MARKS", ())
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    lock.touch()
    assert locks.examine(lock).state == "stale"
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert locks.examine(lock).state == "unknown"


def test_a_lock_on_a_network_file_system_is_unknown(lock, monkeypatch):
    lock.touch()
    monkeypatch.setattr(locks, "_file_system", lambda path: "nfs4")
    assert locks.examine(lock).state == "unknown"


def test_there_it_is_stale_once_every_launcher_has_disowned_it(lock, owner, monkeypatch):
    monkeypatch.setattr(locks, "_file_system", lambda path: "nfs4")
    monkeypatch.setattr(locks, "_owners", lambda path: iter(()))  # The owner is on another machine.
    folder, engine = lock.parents[1], [psutil.Process(owner.pid)]
    (folder / "guard-of-a-dead-launcher").touch()
    with Builder(folder) as loading, Builder(folder) as building:
        os.utime(lock, (1, 1))  # It is taken now.
        with Builder(folder) as ours:

            def state():
                return locks.find_locks([folder], ours.is_disowned)[0].state

            loading.disown_others(list)
            building.disown_others(lambda: engine)
            assert (ours.is_disowned(lock), state()) == (False, "unknown")
            owner.kill()
            owner.wait()
            assert state() == "unknown"
            building.disown_others(lambda: engine)
            assert state() == "stale"
    assert list(folder.glob("guard*")) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="a PID namespace needs root")
def test_an_owner_in_another_container_is_unknown_and_left_alone(lock, owner):
    inside = ("unshare", "--pid", "--fork", "--mount-proc")
    assert succeed("locks", "--clean", prefix=inside)["locks"][0]["state"] == "unknown"
    assert lock.exists()


def test_a_waiter_gives_up_with_the_owners_pid(lock, owner):
    result = run("guard", "--lock-timeout", "0.5", "--", "true")
    assert (result.code, f"pid {owner.pid}" in result.err, lock.exists()) == (5, True, True)


def test_guard_passes_on_input_output_and_the_exit_code():
    result = run(
        "guard", "--", "sh", "-c", 'read line; echo "$line $1"; exit 7', "sh", "--json", input="hello\n"
    )
    assert (result.code, result.out) == (7, "hello --json\n")
    assert "No such file" in run("guard", "--", "no-such-program").err


def test_a_program_that_only_sleeps_is_not_restarted_for_a_strangers_lock(lock):
    result = run(
        "guard",
        "--",
        sys.executable,
        "-c",
        f"import time; open({str(lock)!r}, 'w').close(); print('once'); time.sleep(4)",
    )
    assert (result.code, result.out) == (0, "once\n")


def test_killed_mid_build_the_bare_rerun_hangs_and_the_guarded_one_completes(torch_load, lock, spawn):
    first = spawn(*torch_load)
    eventually(lambda: compilers(first))
    first.kill()
    bare = spawn(
        *torch_load, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    eventually(
        lambda: states()[str(lock)][0] == "stale" and psutil.Process(bare.pid).cpu_percent(1) < 5, timeout=180
    )
    bare.send_signal(signal.SIGINT)
    assert succeed("explain", "-", input=bare.communicate()[1].decode())["cause"] == "jit-lock-stale"
    assert run("guard", "--", *torch_load).out == "42\n"

    os.truncate(lock.with_name("tiny.so"), 5000)
    repaired = run("guard", "--", *torch_load)
    assert (repaired.out, "half-written" in repaired.err) == ("42\n", True)

    leaves_a_lock_once = f"import os; os.path.exists('left') or [open(name, 'w').close() for name in ('left', {str(lock)!r})]; {LOAD}"
    restarted = run(
        "guard", "--", torch_load[0], "-c", f"import sys; sys.tracebacklimit = 0; {leaves_a_lock_once}"
    )
    assert (restarted.out, "start it again" in restarted.err) == ("42\n", True)


def test_a_live_build_keeps_its_lock_and_dies_whole_with_its_guard(torch_load, lock, spawn):
    guard = spawn(SERVE, "guard", "--", *torch_load, stderr=subprocess.DEVNULL)
    (compiler,) = eventually(lambda: compilers(guard))
    compiler.suspend()
    family = psutil.Process(guard.pid).children(recursive=True)
    assert run("guard", "--lock-timeout", "1", "--", *torch_load).code == 5
    assert succeed("locks", "--clean")["locks"][0]["state"] == "live"
    guard.kill()
    eventually(lambda: not any(map(is_alive, family)))
    assert run("guard", "--", *torch_load).out == "42\n"
