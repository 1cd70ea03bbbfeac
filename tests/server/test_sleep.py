"""An engine sleeps in place of a stop, until another model needs its memory."""

import signal

import pytest
from support.commands import STAND_INS, Server, eventually, in_process, is_alive, request, scripted, succeed
from support.engines import WITH_ENGINES
from support.models import SEVEN_B, write_model

pytestmark = pytest.mark.slow

PLUGINS = {"PYTHONPATH": f"{STAND_INS / 'plugin'}:{STAND_INS / 'swapping'}"}
ABSENT = dict.fromkeys(("SCRIPTED", "FALLBACK", "SLEEPY", "FORGETFUL"), "absent")
ONE_FITS = ("--profile", "rtx-3090", "--prefer", "quality", "--context", 4096)  # of SEVEN_B's size


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    return [write_model(folder / name, **SEVEN_B) for name in ("a", "b")]


@pytest.fixture
def two_models(serve, large, own_stores):
    def start(sleeper_gib=1, copy_gib=2, backend="sleepy"):
        sizes = {"SLEEPER_GIB": str(sleeper_gib), "COPY_GIB": str(copy_gib), backend.upper(): "healthy"}
        env = scripted() | PLUGINS | ABSENT | sizes
        return serve("--on-demand", *large, *ONE_FITS, "--backend", backend, env=env)

    return start


def ask(server, name):
    """The engine that answered."""
    reply = server.chat(model=name)
    assert reply.status == 200, reply.text
    (engine,) = [
        child
        for child in server.descendants
        if child.cmdline()[-1:] == [name] and "keeper" not in child.cmdline()
    ]
    return engine


def test_two_engines_take_turns_without_a_new_start(two_models):
    server = two_models()
    a, b = ask(server, "a"), ask(server, "b")
    assert [ask(server, name) for name in "abab"] == [a, b, a, b]
    assert server.request("/readyz").json["models"]["a"]["stage"] == "unloaded"
    succeed("unload", "a")
    succeed("unload", "b")
    assert not any(map(is_alive, (a, b)))


@pytest.mark.parametrize("sizes", [{"sleeper_gib": 12}, {"copy_gib": 4096}], ids=["card", "host"])
def test_it_is_stopped_before_another_starts_if_it_would_not_fit(two_models, sizes):
    server = two_models(**sizes)
    first = ask(server, "a")
    ask(server, "b")
    assert not is_alive(first)
    assert ask(server, "a") != first


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGKILL], ids=["refuses", "killed"])
def test_an_engine_that_does_not_wake_costs_no_request(two_models, number):
    server = two_models()
    first = ask(server, "a")
    ask(server, "b")
    first.send_signal(number)
    assert ask(server, "a") != first
    assert not is_alive(first)


def test_a_restore_that_kills_the_engine_costs_no_request(two_models):
    server = two_models(backend="forgetful")
    for name in "abab":
        ask(server, name)
    assert server.log.count("could not restore its conversations") == 2


def test_the_plan_has_vllm_sleep_only_where_that_can_help(large):
    def plan(profile, *flags):
        return in_process("plan", large[0], "--backend", "vllm", "--profile", profile, *flags)

    alone, sleeping = plan("l40s", "--concurrency", 64), plan("l40s", "--concurrency", 64, "--on-demand")
    assert "--enable-sleep-mode" in sleeping["command"]
    assert sleeping["context"] == alone["context"]
    assert alone["memory"]["total"] - sleeping["memory"]["total"] > 2 * 2**30
    for made in (alone, plan("l40s", "--on-demand", "--state-memory", 0), plan("dgx-spark", "--on-demand")):
        assert "--enable-sleep-mode" not in made["command"]


def test_the_real_vllm_sleeps_and_wakes_and_has_no_route_without_its_key(vllm_python, smollm, home):
    flags = ("--backend", "sleepy-vllm", "--engine-python", vllm_python, "--context", 256, "--idle-unload", 1)
    with Server(smollm, *flags, env=WITH_ENGINES | PLUGINS | ABSENT) as server:
        answer = server.answer()
        engine = server.engine
        eventually(lambda: "Asleep" in server.log)
        command = engine.cmdline()
        private = f"http://127.0.0.1:{command[command.index('--port') + 1]}"
        key = {"Authorization": f"Bearer {engine.environ()['VLLM_API_KEY']}"}
        assert 'sleep_state="awake"} 0.0' in request(f"{private}/metrics").text
        assert request(f"{private}/v1/stoker/wake", {}).status == 401
        for route in ("/sleep", "/wake_up", "/collective_rpc"):
            assert request(private + route, {}, key).status == 404
        assert server.request("/v1/stoker/wake", {}).status == 404
        assert server.answer() == answer
        assert server.engine == engine
