"""One round of the fault test: kill, stop or break something at a random moment, and see what is left."""

import os
import random
import signal
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException

import psutil

from launcher.server.site import free_port
from support.commands import Server, eventually, is_alive, scripted
from support.hub import FakeHub
from support.models import SEVEN_B, with_random_weights, write_model
from support.packages import wheelhouse

BREAK = signal.SIGUSR1  # The scripted engine then lives on, and answers only errors.
FAULTS = [
    *(
        ("launcher", number)
        for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGSTOP)
    ),
    *(("engine", number) for number in (signal.SIGKILL, signal.SIGSTOP, BREAK)),
    ("keeper", signal.SIGKILL),
]
# Each step before the start: the words that announce it, and about how many seconds it takes.
STEPS = {
    "install": ("Installing", 0.6),
    "download": ("Downloading org/tiny (", 1.4),
    "convert": ("Converting", 0.4),
}
UNFINISHED = ("hub/*/stoker-partial*", "hub/*/blobs/*.*", "home/prepared/.*/*")


@dataclass
class Round:
    victim: str
    signal: str
    problems: list = field(default_factory=list)


def play_round_in_step(seed, step, folder):
    """A real install by uv, a download from a Hub on loopback, or a conversion that only copies."""
    (words, seconds), model = STEPS[step], with_random_weights(write_model(folder / "tiny"), 1.5)
    env = scripted() | wheelhouse(folder / "wheels") | {"STOKER_HOME": str(folder / "home")}
    env |= {"SCRIPTED_STEPS": step, "SCRIPTED_WEIGHTS": str(model / "model.safetensors")}
    with FakeHub(folder / "hub") as hub:
        hub.repos["org/tiny"], hub.pause = model, 0.03
        named = "org/tiny" if step == "download" else model
        outcome = play_round(seed, named, env=env | hub.env, latest=seconds, after=words)
    outcome.problems += [f"left {path}" for pattern in UNFINISHED for path in folder.glob(pattern)]
    outcome.problems += ["an engine was given damaged weights"] * (folder / "home/met-damage").exists()
    return outcome


def play_round_of_swaps(seed, folder):
    """Two models that do not fit together, with a client each, so that a load or an eviction is under way."""
    models = [write_model(folder / name, **SEVEN_B) for name in ("a", "b")]
    env = scripted("talk:0.3") | {"STOKER_HOME": str(folder / "home")}
    env |= dict.fromkeys(("HF_HUB_CACHE", "OLLAMA_MODELS", "LMSTUDIO_HOME"), str(folder / "nothing"))
    flags = ("--on-demand", "--profile", "rtx-3090", "--prefer", "quality")
    return play_round(seed, *models, *flags, env=env, latest=1.5, after="make room", names=("a", "b"))


def play_round(seed, model, *arguments, env=None, latest=2.5, after="", names=(None,)):
    """The fault comes up to `latest` seconds after these words in the launcher's output.

    Each of `names` is a model that a client keeps asking for.
    """
    dice = random.Random(seed)
    (victim, number), moment = dice.choice(FAULTS), dice.uniform(0, latest)
    outcome, mark = Round(victim, number.name), uuid.uuid4().hex
    arguments = (model, "--stall-timeout", "2", "--drain-timeout", "1", "--lock-timeout", "20", *arguments)
    server = Server(*arguments, env={**(env or {}), "FAULT_ROUND": mark}, port=free_port())
    done = threading.Event()
    clients = [
        threading.Thread(target=_keep_asking, args=(server, name, done), daemon=True) for name in names
    ]
    for client in clients:
        client.start()
    try:
        eventually(lambda: after in server.log)
        time.sleep(moment)
        _send_signal(server, victim, number)
        _check(
            outcome,
            "neither served nor exited",
            lambda: server.process.poll() is not None or _answers(server, names),
        )
        server.process.terminate()
        _check(outcome, "did not stop", lambda: server.process.poll() is not None)
        _check(outcome, "left an orphan", lambda: not _marked(mark), timeout=10)
        done.set()
        _check(outcome, "left a client hanging", lambda: not any(client.is_alive() for client in clients))
        if "Traceback" in server.log and (after or moment > 0.2):
            outcome.problems.append(server.log)
    finally:
        done.set()
        for process in _marked(mark):
            process.kill()
        server.close()
    try:
        with Server(*arguments, env=env) as following:
            assert _answers(following, names), following.log
    except AssertionError as failure:
        outcome.problems.append(f"the next start did not answer: {failure}")
    return outcome


def _send_signal(server, victim, number):
    if victim == "launcher":
        server.process.send_signal(number)
        if number == signal.SIGSTOP:
            time.sleep(3)  # Longer than the stall timeout.
            server.process.send_signal(signal.SIGCONT)
        return

    def was_sent():
        with suppress(psutil.Error):  # A short step may end first. Then the next one gets the signal.
            for keeper in server.descendants:
                if "keeper" in keeper.cmdline() and (children := keeper.children()):
                    (keeper if victim == "keeper" else children[0]).send_signal(number)
                    return True
        return False

    eventually(was_sent)


def _keep_asking(server, name, done):
    """Beside another model's client, it pauses for longer than a load, or there would be few swaps."""
    while not done.wait(0.6 if name else 0.05):
        with suppress(OSError, HTTPException):
            server.chat(model=name, stream=True, max_tokens=8)


def _answers(server, names):
    with suppress(OSError, HTTPException):
        return all(server.chat(model=name, max_tokens=2).status == 200 for name in names)


def _marked(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if (
                process.pid != os.getpid()
                and process.environ().get("FAULT_ROUND") == mark
                and is_alive(process)
            ):
                found.append(process)
    return found


def _check(outcome, problem, condition, timeout=90):
    try:
        eventually(condition, timeout)
    except AssertionError:
        outcome.problems.append(problem)
