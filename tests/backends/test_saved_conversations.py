"""Real engines go on with their conversations after an unload, and answer as if they had never stopped."""

import os
import random
import shutil
from pathlib import Path

import pytest
from support.commands import Server, eventually, is_alive, succeed
from support.engines import OUT, WITH_ENGINES, checkpoint, snapshot
from support.images import about, plain_png
from support.small_families import small_families

from launcher.files import folder_size

pytestmark = pytest.mark.slow

LOG = " ".join(f"On day {day} we sailed {3 * day} miles." for day in range(12))
KEEPING = ("--state-memory", "1GiB")
BYTES = range(100, 126)


def unload(server):
    engine = server.engine
    succeed("unload", server.plan["name"])
    eventually(lambda: not is_alive(engine))


def opening(ship):
    return [{"role": "user", "content": f"The log of the {ship}. {LOG} What is the ship's name?"}]


def unlike_the_others(ship):
    """Upstream gives conversations that begin alike the same slot."""
    return [{"role": "system", "content": ship}, *opening(ship)]


def take_turn(server, messages, **fields):
    """The conversation with the answer and a new question, the prompt's tokens, and the cached ones."""
    reply = server.chat(messages=messages, max_tokens=8, **fields)
    assert reply.status == 200, reply.text
    usage = reply.json["usage"]
    answer = {"role": "assistant", "content": reply.json["choices"][0]["message"]["content"]}
    longer = [*messages, answer, {"role": "user", "content": "How far did it sail?"}]
    return longer, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def three_turns(server, ships, between):
    """Each conversation's text, and the tokens that its later turns found in the cache."""
    conversations = {ship: take_turn(server, opening(ship))[0] for ship in ships}
    cached = []
    for stranger in ("Name a colour.", "Name a river."):
        between(server)
        take_turn(server, [{"role": "user", "content": stranger}])
        for ship in ships:
            conversations[ship], _, tokens = take_turn(server, conversations[ship])
            cached.append(tokens)
    return conversations, cached


def assert_unloads_change_nothing(ships, *arguments, env=WITH_ENGINES):
    with Server(*arguments, "--context", 1024, *KEEPING, env=env) as server:
        swapped, cached = three_turns(server, ships, unload)
    with Server(*arguments, "--context", 1024, env=env) as server:
        assert (swapped, cached) == three_turns(server, ships, lambda _: None)
    assert min(cached) > 150


def test_llamacpp_keeps_several_conversations(smollm_float32_gguf):
    assert_unloads_change_nothing(["Heron", "Otter", "Tern"], smollm_float32_gguf)


def test_the_ready_build_keeps_them_too(ready_server, smollm_float32_gguf):
    env = {"PATH": f"{ready_server.parent}:{os.environ['PATH']}"}
    with Server(smollm_float32_gguf, "--context", 1024, "--force", *KEEPING, env=env) as server:
        firsts = [take_turn(server, unlike_the_others(ship)) for ship in ("Heron", "Otter")]
        unload(server)
        seconds = [take_turn(server, messages) for messages, _, _ in firsts]
        for (messages, tokens, _), (longer, _, cached) in zip(firsts, seconds, strict=True):
            assert cached >= tokens
            assert longer == take_turn(server, messages, cache_prompt=False)[0]


def test_transformers_keeps_several_conversations(engine_python, smollm):
    assert_unloads_change_nothing(
        ["Heron", "Otter"], smollm, "--backend", "transformers", "--dtype", "float32"
    )


@pytest.mark.parametrize("backend", ["llamacpp", "transformers"])
def test_an_image_is_kept_and_another_is_not_taken_for_it(llama_server, backend):
    model = snapshot("HuggingFaceTB/SmolVLM-256M-Instruct")
    with Server(model, "--backend", backend, "--dtype", "float32", *KEEPING, env=WITH_ENGINES) as server:
        messages, tokens, _ = take_turn(server, about(plain_png(255, 0, 0)))
        unload(server)
        messages[-1]["content"] = "Say that color again."
        longer, _, cached = take_turn(server, messages)
        assert cached >= tokens - 1
        assert "red" in longer[-2]["content"].lower()
        unload(server)
        assert "blue" in take_turn(server, about(plain_png(0, 0, 255)))[0][-2]["content"].lower()


def scores_after(server, prompt, **fields):
    """The log-probabilities of the likeliest next tokens, and the cached tokens."""
    body = {"prompt": prompt, "max_tokens": 1, "logprobs": 5, "temperature": 0, "logit_bias": {"100": 100}}
    reply = server.request("/v1/completions", body | fields)
    assert reply.status == 200, reply.text
    scores = sorted(reply.json["choices"][0]["logprobs"]["top_logprobs"][0].values())
    return scores, reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_scores_survive(arguments, length, with_stranger=True, env=WITH_ENGINES):
    """Random weights write no text, so this compares the scores with and without an unload."""
    dice = random.Random(0)
    first = dice.choices(BYTES, k=length)
    second = [*first, 100, *dice.choices(BYTES, k=9)]
    stranger = first[:40] + dice.choices(BYTES, k=30)
    found = []
    for between in (unload, lambda _: None):
        with Server(*arguments, "--force", *KEEPING, env=env) as server:
            scores_after(server, first)
            between(server)
            if with_stranger:
                scores_after(server, stranger)
            found.append(scores_after(server, second))
    (restored, cached), (expected, _) = found
    assert cached >= length
    assert restored == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("family", "flags"),
    [("gemma3", ()), ("qwen3.5", ()), ("mamba", ()), ("deepseek", ()), ("llama", ("--cache-bits", 8))],
)
def test_llamacpp_keeps_windows_and_states(engine_python, llama_server, family, flags):
    model = small_families(engine_python, llama_server) / f"{family}.gguf"
    assert_scores_survive((model, "--context", 2048, *flags), 1400)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("gemma2", {"sliding_window": 8, "head_dim": 16}),
    ],
)
def test_transformers_keeps_a_cache_that_it_cannot_batch(engine_python, smollm, kind, sizes):
    model = checkpoint(engine_python, "make_random", smollm, OUT, kind, sizes)
    assert_scores_survive((model, "--backend", "transformers"), 100, with_stranger=False)


def test_the_ready_build_keeps_windows(engine_python, llama_server, ready_server):
    model = small_families(engine_python, llama_server) / "gemma3.gguf"
    env = {"PATH": f"{ready_server.parent}:{os.environ['PATH']}"}
    assert_scores_survive((model, "--context", 2048), 1400, with_stranger=False, env=env)


def test_a_draft_goes_on_guessing(smollm_float32_gguf, smollm_gguf):
    assert_unloads_change_nothing(["Heron"], smollm_float32_gguf, "--draft", smollm_gguf)


def files_in_memory(server):
    descriptors = Path(f"/proc/{server.process.pid}/fd").iterdir()
    return [path.stat().st_size for path in descriptors if "memfd:conversation" in os.path.realpath(path)]


@pytest.mark.parametrize("build", ["llama_server", "ready_server"])
def test_only_the_newest_are_kept_within_the_bound(request, build, smollm_gguf, home):
    env = {"PATH": f"{request.getfixturevalue(build).parent}:{os.environ['PATH']}"}
    with Server(smollm_gguf, "--context", 1024, "--state-memory", "16MiB", "--force", env=env) as server:
        turns = [take_turn(server, unlike_the_others(ship)) for ship in "ABCDE"]
        before = folder_size(home)
        unload(server)
        sizes = files_in_memory(server)
        assert 2 <= len(sizes) < 5
        assert sum(sizes) <= 16 * 2**20
        assert folder_size(home) - before < min(sizes) // 10
        assert "lack of room" in server.log
        assert take_turn(server, turns[-1][0])[2] >= turns[-1][1]
        assert take_turn(server, turns[0][0])[2] < 50
        assert not files_in_memory(server)


def test_a_folder_outlives_the_server_but_not_damage_or_a_change(smollm_gguf, tmp_path):
    model = shutil.copy(smollm_gguf, tmp_path / "model.gguf")
    folder = tmp_path / "state"

    def ask_new_server(messages, *flags):
        with Server(model, "--context", 1024, "--state-folder", folder, *flags, env=WITH_ENGINES) as server:
            return take_turn(server, messages)

    messages, tokens, _ = ask_new_server(opening("Heron"))
    longer, _, cached = ask_new_server(messages)
    assert cached >= tokens
    (file,) = folder.glob("*/*")
    with open(file, "r+b") as opened:
        opened.seek(file.stat().st_size // 2)
        opened.write(bytes(64))
    assert ask_new_server(messages)[::2] == (longer, 0)
    assert ask_new_server(messages, "--cache-bits", 8)[2] == 0
    os.utime(model)
    assert ask_new_server(messages)[2] == 0


def test_a_swap_within_a_tight_limit_keeps_it_until_the_other_model_fills_its_cache(
    smollm_gguf, hub, tmp_path
):
    sizes = ("--context", 2048, "--cache-tokens", 2048, "--cache-bits", 16, "--no-speculation")
    planned = succeed("plan", smollm_gguf, *sizes, env=WITH_ENGINES)["memory"]["total"]
    limit = f"{planned // 2**20 + 176}MiB"  # The server's own processes take 168 MiB.
    tables = "".join(f"[[models]]\nmodel='{smollm_gguf}'\nname='{name}'\n" for name in "ab")
    (tmp_path / "models.toml").write_text(f"on_demand=true\n{tables}")
    flags = ("--config", tmp_path / "models.toml", "--max-memory", limit, *sizes)
    with Server(*flags, env=hub.env | WITH_ENGINES) as server:
        messages, tokens, _ = take_turn(server, [{"role": "user", "content": 4 * LOG}], model="a")
        server.answer(model="b")
        assert server.request("/readyz").json["models"]["a"]["stage"] == "unloaded"
        assert max(files_in_memory(server)) > 8 * 2**20
        assert take_turn(server, messages, model="a")[2] >= tokens
        server.answer(model="b")
        server.complete([100] * 2000, model="b", max_tokens=1)
        eventually(lambda: sum(files_in_memory(server)) < 8 * 2**20, timeout=5)
