"""llama.cpp, built by the product, and GGUF files."""

import mmap
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from support.bodies import malformed_requests
from support.commands import Server, run, succeed
from support.commands import request as http
from support.engines import OUT, WITH_ENGINES, checkpoint, reference_answer
from support.real_shapes import shape

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Monday, Tuesday,",
    "Once upon a time,",
    "1, 2, 3,",
    "naïve café 你好 🙂 isn't\n\n  spaced",
]


@pytest.fixture(autouse=True)
def _with_engines(monkeypatch):
    monkeypatch.setenv("STOKER_SHARED_HOME", WITH_ENGINES["STOKER_SHARED_HOME"])


@pytest.fixture(scope="module")
def server(smollm_gguf):
    with Server(smollm_gguf, env=WITH_ENGINES) as running:
        yield running


@pytest.mark.parametrize("model", ["smollm", "distilgpt2"])
def test_a_converted_model_tokenises_and_answers_like_the_original(
    serve, request, as_gguf, engine_python, model
):
    folder = request.getfixturevalue(model)
    home = as_gguf(folder, "--dtype", "float16").parents[2]
    server = serve(folder, "--dtype", "float16", env={"STOKER_HOME": str(home)})
    assert server.plan["backend"] == "llamacpp"
    engine = psutil.Process(server.ready["engine_pid"])
    port, key = engine.cmdline()[engine.cmdline().index("--port") + 1], engine.environ()["LLAMA_API_KEY"]
    references = reference_answer(engine_python, "greedy_until_a_tie", folder, PROMPTS, 4)
    assert sum(reference["length"] for reference in references) >= 16, references
    for prompt, expected in zip(PROMPTS, references, strict=True):
        tokens = http(
            f"http://127.0.0.1:{port}/tokenize",
            {"content": prompt, "add_special": True},
            {"Authorization": f"Bearer {key}"},
        )
        assert tokens.json["tokens"] == expected["prompt"]
        assert server.complete(prompt, max_tokens=4)["text"].startswith(expected["text"].rstrip("\ufffd"))
    assert server.chat().status == 200


def test_what_it_cannot_convert_goes_to_the_next_engine(llama_server, opt):
    plan = succeed("plan", opt)
    assert (
        plan["backend"],
        {"backend": "llamacpp", "cause": "architecture-unsupported"}.items()
        <= next(r for r in plan["rejected"] if r["backend"] == "llamacpp").items(),
    ) == ("transformers", True)


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
@pytest.mark.parametrize("size", ["100m", "200m"], ids=["in the converter", "in the quantiser"])
def test_a_disk_that_fills_during_a_conversion_is_called_full(llama_server, smollm, home, size):
    home.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", home], check=True)
    try:
        result = run("prepare", smollm, "--backend", "llamacpp", "--quantize", "4bit", "--force", "--json")
    finally:
        subprocess.run(["umount", home], check=True)
    assert (result.code, result.error["cause"], result.error["phase"]) == (3, "disk-full", "prepare")


def test_a_checkpoint_without_its_prediction_heads_converts(llama_server, engine_python, smollm, home):
    config = shape(
        "qwen3_5_text", 4, 256, 4, 2, 256, 49152, 512, linear_num_key_heads=2, linear_num_value_heads=4
    )
    qwen = checkpoint(engine_python, "make_full_size", smollm, OUT, config)
    with Server(qwen, "--backend", "llamacpp") as server:
        assert server.complete("Hello", max_tokens=2, ignore_eos=True)["finish_reason"] == "length"


def test_a_gguf_is_planned_from_its_header(smollm_gguf, smollm):
    ours, original = (succeed("plan", model)["model"] for model in (smollm_gguf, smollm))
    assert [ours[key] for key in ("parameters", "kv_bytes_per_token", "context")] == [
        original[key] for key in ("parameters", "kv_bytes_per_token", "context")
    ]


def test_a_gguf_installs_its_engine_unasked(smollm_gguf, home):
    plan = succeed("plan", smollm_gguf, env={"STOKER_SHARED_HOME": "", "PATH": "/usr/bin:/bin"})
    assert (plan["backend"], len(plan["install"])) == ("llamacpp", 1)


def test_a_truncated_gguf(smollm_gguf, tmp_path):
    for length in (10**8, 10**5):
        with open(smollm_gguf, "rb") as whole:
            (tmp_path / "cut.gguf").write_bytes(whole.read(length))
        assert run("plan", tmp_path / "cut.gguf", "--json").error["cause"] == "weights-corrupt"


def test_from_a_repository_only_the_chosen_file_is_downloaded(
    serve, hub, as_gguf, smollm, smollm_gguf, tmp_path
):
    repo = hub.repos["org/smol-GGUF"] = tmp_path / "repo"
    repo.mkdir()
    (repo / "smol-f16.gguf").symlink_to(smollm_gguf)
    four_bit = as_gguf(smollm, "--quantize", "4bit")
    (repo / "smol-Q4_K_M.gguf").symlink_to(four_bit)
    assert succeed("plan", "org/smol-GGUF", env=hub.env)["quantization"] is None
    (tmp_path / "small.toml").write_text('cores = 2\nmemory = "1 GiB"\nmemory_free = "290 MiB"')
    assert (
        succeed("plan", "org/smol-GGUF", "--profile", tmp_path / "small.toml", env=hub.env)["quantization"]
        == "Q4_K_M"
    )
    assert "Q4_K_M" in run("plan", "org/smol-GGUF:Q4_K_N", "--json", env=hub.env).error["fix"]
    assert "Paris" in serve("org/smol-GGUF:q4_k_m", env=hub.env).answer()
    assert hub.downloaded == ["smol-Q4_K_M.gguf"]


def test_a_split_gguf(serve, engine_python, llama_server, smollm, tmp_path):
    (converter,) = llama_server.parents[2].glob("llamacpp-source-*/tree/convert_hf_to_gguf.py")
    subprocess.run(
        [
            engine_python,
            converter,
            smollm,
            "--outfile",
            tmp_path / "smol.gguf",
            "--split-max-tensors",
            "150",
            "--outtype",
            "f16",
        ],
        check=True,
        capture_output=True,
    )
    first, second = sorted(tmp_path.glob("*.gguf"))
    server = serve(second)
    assert ("Paris" in server.answer(), server.plan["model"]["parameters"]) == (True, 134515008)
    second.unlink()
    assert run("plan", first, "--json").error["cause"] == "weights-missing"


def test_a_users_own_binary_gets_only_the_flags_that_it_has_and_a_slow_one_is_called_out(
    llama_server, smollm, smollm_gguf, home, tmp_path
):
    wrapper = tmp_path / "bin/llama-server"
    wrapper.parent.mkdir()
    wrapper.write_text(
        f'#!/bin/sh\n"{llama_server}" "$@" 2>&1 | grep -v -e --cache-ram | sed "s/AVX2 = 1\\|NEON = 1//"\n'
    )
    wrapper.chmod(0o755)
    env = {"STOKER_SHARED_HOME": "", "PATH": f"{wrapper.parent}:{os.environ['PATH']}"}
    plan = succeed("plan", smollm_gguf, env=env)
    assert (plan["command"][0], "--kv-unified" in plan["command"], "--cache-ram" in plan["command"]) == (
        str(wrapper),
        True,
        False,
    )
    assert "vector instructions" in plan["changes"][-1]["why"]
    assert succeed("plan", smollm, env=env)["backend"] == "transformers"


@pytest.mark.parametrize(
    ("text", "stream"),
    [("The quick brown fox jumps over the lazy dog. " * 14, False), ("7" * 240, True)],
    ids=["prose", "a token for each byte"],
)
def test_requests_that_together_outgrow_the_cache_take_turns(serve, smollm_gguf, text, stream):
    server = serve(smollm_gguf, "--context", "512", "--cache-tokens", "512")
    body = {"max_tokens": 32, "ignore_eos": True, "stream": stream}
    with ThreadPoolExecutor(5) as pool:
        replies = list(
            pool.map(lambda n: server.request("/v1/completions", {"prompt": f"{n} {text}", **body}), range(5))
        )
    assert [reply.text for reply in replies if reply.status != 200 or '"error"' in reply.text] == []
    assert server.metric("stoker_generated_tokens_total") == 5 * 32


@pytest.mark.parametrize("build", ["llama_server", "ready_server"])
def test_a_larger_cache_is_shared_and_each_request_keeps_to_the_context(serve, smollm_gguf, request, build):
    program = request.getfixturevalue(build)
    env = {"STOKER_SHARED_HOME": "", "PATH": f"{program.parent}:{os.environ['PATH']}"}
    server = serve(smollm_gguf, "--context", "96", "--cache-tokens", "512", env=env)
    assert server.plan["command"][0] == str(program)

    assert server.request("/v1/completions", {"prompt": "7" * 100, "max_tokens": 1}).status == 400
    endless = server.request("/v1/completions", {"prompt": "7" * 92, "max_tokens": None, "ignore_eos": True})
    assert endless.json["usage"]["total_tokens"] <= 96
    client, arrivals = server.client, []

    def stream(digit):
        body = {"prompt": digit * 60, "max_tokens": 30, "extra_body": {"ignore_eos": True}}
        for _ in client.completions.create(model="m", stream=True, **body):
            arrivals.append(digit)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(stream, "12"))
    # Had they taken turns, one's tokens would all come before the other's.
    assert sum(before != after for before, after in pairwise(arrivals)) > 10


def huge_bytes(pid):
    return 1024 * int(re.search(r"FilePmdMapped:\s*(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1])


@pytest.mark.skipif(not os.path.exists("/sys/kernel/mm/transparent_hugepage"), reason="no huge pages here")
def test_weights_that_were_cached_in_small_pages_are_mapped_in_huge_ones(serve, smollm_gguf, tmp_path):
    with open(tmp_path / "hole", "w+b") as hole:
        hole.truncate(2**23)
        with mmap.mmap(hole.fileno(), 0, prot=mmap.PROT_READ) as mapped:
            before = huge_bytes("self")
            mapped.madvise(mmap.MADV_HUGEPAGE)
            if mapped[0] == 0 and huge_bytes("self") == before:
                pytest.skip("this kernel or file system does not cache files in huge pages")
    with open(smollm_gguf, "rb") as original, open(tmp_path / "copy.gguf", "wb") as copy:
        shutil.copyfileobj(original, copy, 2**16)
        copy.flush()
        os.fsync(copy.fileno())
    server = serve(tmp_path / "copy.gguf")
    assert huge_bytes(server.ready["engine_pid"]) >= 2**24
    assert "Paris" in server.answer()


def test_a_choice_is_the_answer_though_the_prompt_has_opened_a_thought(serve, as_gguf, agent_model, tmp_path):
    template = Path(__file__).parents[1].joinpath("support/agent_template.jinja").read_text()
    (tmp_path / "always.jinja").write_text(
        template.partition("{%- if enable_thinking")[0] + "{{ '<think>\\n' }}{% endif %}"
    )
    server = serve(
        as_gguf(agent_model, "--dtype", "float16"), "--", "--chat-template-file", tmp_path / "always.jinja"
    )
    asked = {"messages": [{"role": "user", "content": "Describe Rome."}], "max_tokens": 40}
    assert (server.answer(**asked), server.answer(**asked, guided_choice=["Rome"])) == (
        "Rome is a city.",
        "Rome",
    )


def test_tools_that_the_model_would_never_see_are_refused(server):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    assert [server.chat(tools=tools, tool_choice=choice).status for choice in ("required", "none")] == [
        400,
        200,
    ]


def test_embeddings_pass_through(server):
    reply = server.request("/v1/embeddings", {"input": "hi"})  # It must be started for them.
    assert (reply.status, reply.json["error"]["code"]) == (400, "wrong_task")


@settings(max_examples=300)
@given(malformed_requests())
def test_no_body_gives_a_500(server, sample):
    reply = server.request(*sample)
    assert reply.status < 500, reply.text
