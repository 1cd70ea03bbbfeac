"""On real engines, a key reuses its own prompts and never another's."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from launcher.backends.mindie import daemon_config
from support import engine_rigs
from support.commands import Server, eventually, is_alive, succeed
from support.engines import OUT, WITH_ENGINES, checkpoint
from support.models import SEVEN_B, write_model

from launcher.backend import Environment, Site
from launcher.config import Settings
from launcher.facts.gather import gather_facts
from launcher.planning.planner import make_plan

pytestmark = pytest.mark.slow

KEYS = "[ann]\nann\n[bob]\nbob\n"
KEEPING = ("--state-memory", "1GiB")
LOG = " ".join(f"On day {day} we sailed {3 * day} miles." for day in range(12))
FEWEST_TOKENS = 100  # of such a prompt, in whole blocks of any engine


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys").write_text(KEYS)
    return tmp_path / "keys"


@contextmanager
def started(rig, request, keys, *flags):
    flags += ("--backend", rig.partition("_")[0])
    with (
        getattr(engine_rigs, rig)(request.getfixturevalue, keys.parent) as (arguments, env),
        Server(*arguments, "--context", 1024, "--api-key-file", keys, *flags, env=env) as server,
    ):
        yield server


def post(server, key, route, body):
    reply = server.request(route, body, headers={"x-api-key": key})
    assert reply.status == 200, reply.text
    return reply.json


def asking(ship):
    return [{"role": "user", "content": f"{ship}. {LOG} What is the ship's name?"}]


def cached(server, key, messages, **fields):
    body = {"messages": messages, "max_tokens": 2, "temperature": 0, **fields}
    usage = post(server, key, "/v1/chat/completions", body)["usage"]
    return (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def reuses(server, keys, ship="Heron", **fields):
    """For each key in turn, whether the prompt was cached. Not even its first tokens may be shared."""
    counts = [cached(server, key, asking(ship), **fields) for key in keys.split()]
    assert all(count == 0 or count > FEWEST_TOKENS for count in counts), counts
    return list(map(bool, counts))


def unload(server):
    engine = server.engine
    succeed("unload", server.plan["name"])
    eventually(lambda: not is_alive(engine))


@pytest.mark.parametrize("rig", ["transformers", "llamacpp", "llamacpp_ready", "vllm_on_cpu"])
def test_each_name_has_a_cache_of_its_own(rig, request, keys, llama_server):
    keeps = rig != "vllm_on_cpu"
    flags = ("--concurrency", 4, *(KEEPING if keeps else ()))
    if not rig.startswith("llamacpp"):
        flags += ("--dtype", "float32")  # which is faster on a CPU
    with started(rig, request, keys, *flags) as server:
        assert reuses(server, "ann bob ann bob") == [False, False, True, True]
        keys.write_text("[ann]\nnewer\n[bob]\nbob\n[cy]\ncy\n[di]\ndi\n[ed]\ned\n[flo]\nflo\n")
        assert reuses(server, "newer") == [True]
        if keeps:
            unload(server)
        usage = post(server, "cy", "/v1/messages", {"messages": asking("Heron"), "max_tokens": 1})["usage"]
        assert not usage.get("cache_read_input_tokens")
        assert reuses(server, "bob newer") == [True, True]
        with ThreadPoolExecutor() as pool:  # They run side by side, and take over the others' slots.
            at_once = pool.map(lambda key: reuses(server, key, logprobs=True), ["di", "ed", "flo"])
        assert list(at_once) == [[False]] * 3
        assert "Warning" not in server.log.partition("Ready")[2]
        if not rig.startswith("llamacpp"):
            assert reuses(server, "bob bob newer", cache_salt="ours") == [False, True, False]


def test_llamacpp_restarts_for_a_second_name_and_shares_nothing_meanwhile(request, keys, llama_server):
    keys.write_text("[ann]\nann\n")
    with started("llamacpp", request, keys, *KEEPING) as server, ThreadPoolExecutor() as pool:
        cached(server, "ann", asking("Heron"))
        assert reuses(server, "ann") == [True]
        engine = server.engine
        running = pool.submit(cached, server, "ann", asking("Otter"), max_tokens=200, ignore_eos=True)
        eventually(lambda: server.metric("stoker_requests_in_flight"))
        keys.write_text(KEYS)
        assert reuses(server, "bob") == [False]
        running.result()
        eventually(lambda: not is_alive(engine))
        assert reuses(server, "bob ann bob ann", "Otter") == [False, False, True, True]


def test_an_attached_llamacpp_reuses_nothing(serve, keys, smollm_gguf):
    ours = serve(smollm_gguf, "--context", 1024, env=WITH_ENGINES)
    words = ours.engine.cmdline()
    url = f"http://127.0.0.1:{words[words.index('--port') + 1]}"
    env = {"STOKER_ENGINE_KEY": ours.engine.environ()["LLAMA_API_KEY"]}
    server = serve("theirs", "--attach", url, "--api-key-file", keys, env=env)
    assert reuses(server, "ann bob") == [False, False]
    assert "no prompt is reused" in server.log


def test_transformers_keeps_names_apart_without_batching(serve, keys, engine_python, smollm):
    model = checkpoint(
        engine_python, "make_random", smollm, OUT, "lfm2", {"layer_types": ["conv", "full_attention"]}
    )
    server = serve(model, "--backend", "transformers", "--force", "--api-key-file", keys, env=WITH_ENGINES)
    counts = []
    for key, length in (("ann", 40), ("ann", 60), ("bob", 80), ("bob", 100)):
        body = {"prompt": [100] * length, "max_tokens": 1}
        counts.append(
            post(server, key, "/v1/completions", body)["usage"]["prompt_tokens_details"]["cached_tokens"]
        )
    assert counts == [0, 40, 0, 80]


def test_lmdeploy_runs_without_its_prefix_cache(request, keys, lmdeploy_python):
    with started("lmdeploy", request, keys) as server:
        assert reuses(server, "ann bob") == [False, False]
        assert "prefix cache" not in server.log


@pytest.mark.parametrize("names", [("ann",), ("ann", "bob")])
def test_tgi_and_mindie_are_told_to_keep_no_prefixes(home, tmp_path, names):
    model = write_model(tmp_path / "model", **SEVEN_B)
    site = Site(Environment(Path()), model, "m", 1, "", tmp_path, key_names=names)
    plan = make_plan(
        gather_facts(str(model), Settings(backend="tgi", profile="a10", home=home), to_run=False)
    )
    config = copy.deepcopy(engine_rigs.MINDIE_CONFIG)
    (weights,) = config["BackendConfig"]["ModelDeployConfig"]["ModelConfig"]
    weights["plugin_params"] = '{"plugin_type": "prefix_cache"}'
    daemon_config.fill(config, plan.job, plan.setup, site, 1)
    are_off = ["PREFIX_CACHING=0" in " ".join(plan.launch(site).command), "plugin_params" not in weights]
    assert are_off == [len(names) > 1] * 2
