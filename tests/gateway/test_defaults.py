"""A model's system prompt, sampling defaults and truncation, from its settings."""

import json

import pytest
from support.commands import in_process
from support.engines import WITH_ENGINES
from support.models import SEVEN_B, write_embedder, write_model
from support.ollama import write_stored_model
from support.sentence_transformers_reference import MINILM

PROMPT = 'You are a pirate.\nSay "arr" for 100% of $(HOME).'
ASKED = [{"role": "user", "content": "Tell me a long story."}]
FLAGS = ("--system-prompt", PROMPT, "--temperature", "0", "--max-tokens", "9")
A_CARD = ("--profile", "a100-80gb")


def defaults_in(plan):
    return [(change["to"], change["why"]) for change in plan["changes"] if change["what"] == "defaults"]


def test_the_plan_lists_them_without_the_prompt(tiny, tmp_path, monkeypatch):
    embedder = write_embedder(tmp_path / "embedder")
    tables = f'[[models]]\nmodel = "{tiny}"\ntop_k = 5\n[[models]]\nmodel = "{embedder}"\ntruncate = true\n'
    (tmp_path / "models.toml").write_text(f'system_prompt = "You are a pirate."\ntop_k = 9\n{tables}')
    monkeypatch.setenv("STOKER_TEMPERATURE", "0")
    plan = in_process("plan", "--config", tmp_path / "models.toml", "--max-tokens", "1k", *A_CARD)
    assert list(map(defaults_in, plan["models"])) == [
        [("a system prompt, temperature 0, top_k 5, max_tokens 1024", "from the settings")],
        [("long inputs are truncated", "from the settings")],
    ]
    assert "pirate" not in json.dumps(plan)
    assert defaults_in(in_process("plan", embedder, *A_CARD)) == [
        ("not used", "this model does not generate")
    ]


def test_they_win_over_a_modelfile(tmp_path, monkeypatch):
    layers = {"system": "Count.", "params": {"temperature": 0.2, "top_k": 3}}
    write_stored_model(tmp_path, "registry.ollama.ai/library/phi/latest", layers=layers)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    plan = in_process("plan", "ollama://phi", "--temperature", "1.5", "--system-prompt", "", *A_CARD)
    assert defaults_in(plan) == [("temperature 1.5, top_k 3", "from the settings and Ollama's Modelfile")]


@pytest.mark.parametrize(
    "wrong", ["--temperature=-1", "--temperature=nan", "--top-p=0", "--top-k=0.5", "--system-prompt=\x1b"]
)
def test_a_wrong_value_is_refused(tiny, wrong):
    error = in_process("plan", tiny, wrong)["error"]
    assert (error["cause"], wrong[2:].partition("=")[0].replace("-", "_") in error["message"]) == (
        "usage",
        True,
    )


@pytest.mark.parametrize(
    ("backend", "flag"),
    [("lmdeploy", "--presence-penalty"), ("tgi", "--min-p"), ("tgi", "--repetition-penalty")],
)
def test_an_engine_that_cannot_follow_one_is_refused(tmp_path, backend, flag):
    model = write_model(tmp_path / "seven", **SEVEN_B)
    assert in_process("plan", model, "--backend", backend, *A_CARD)["ok"]
    error = in_process("plan", model, "--backend", backend, flag, "0.5", *A_CARD)["error"]
    assert (error["cause"], flag in error["message"]) == ("sampling-unsupported", True)


def test_a_pod_and_a_service_get_them(tiny, tmp_path):
    pod = (*FLAGS, *A_CARD, "--image", "stoker:1")
    deployment, _ = in_process("k8s", tiny, *pod)["manifests"]
    (server,) = deployment["spec"]["template"]["spec"]["containers"]
    assert {PROMPT.replace("$", "$$"), "--temperature", "--max-tokens"} <= set(server["args"])

    files, *_ = in_process("k8s", tiny, write_model(tmp_path / "second"), *pod)["manifests"]
    (tmp_path / "pod.toml").write_text(files["data"]["settings.toml"])
    for plan in in_process("plan", "--config", tmp_path / "pod.toml", *A_CARD)["models"]:
        assert defaults_in(plan) == [("a system prompt, temperature 0, max_tokens 9", "from the settings")]

    unit = in_process("service", tiny, *FLAGS, *A_CARD)["text"]
    assert (
        r'--system-prompt "You are a pirate.\u000aSay \"arr\" for 100%% of $$(HOME)." --temperature 0.0'
        in unit
    )


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["llamacpp", "transformers"])
def test_a_real_engine_follows_them_in_every_dialect(engine, serve, request):
    model = request.getfixturevalue("smollm_gguf" if engine == "llamacpp" else "smollm")
    request.getfixturevalue("engine_python")
    exact = (
        ("--dtype", "float32") if engine == "transformers" else ()
    )  # In 16 bits, a cache can change a word.
    server = serve(model, "--backend", engine, *exact, "--context", "1k", *FLAGS, env=WITH_ENGINES)

    def reply(route, **body):
        answer = server.request(route, {"model": "any", **body})
        assert answer.status == 200, answer.text
        return answer.json

    def chat(**fields):
        document = reply("/v1/chat/completions", **{"messages": ASKED, **fields})
        return document["choices"][0]["message"]["content"], document["usage"]

    spelt_out = [{"role": "system", "content": PROMPT}, *ASKED]
    text, usage = chat(messages=spelt_out, temperature=0, max_tokens=9)
    counts = (usage["prompt_tokens"], 9)
    by_default, usage = chat()
    assert (by_default, usage["prompt_tokens"], usage["completion_tokens"]) == (text, *counts)
    assert reply("/v1/messages", messages=ASKED, max_tokens=9)["content"][0]["text"] == text
    assert reply("/v1/responses", input=ASKED)["output"][0]["content"][0]["text"] == text
    ollama = reply("/api/chat", messages=ASKED, stream=False)
    assert (ollama["message"]["content"], ollama["prompt_eval_count"], ollama["eval_count"]) == (
        text,
        *counts,
    )
    completion = reply("/v1/completions", prompt="Once upon a")
    assert completion["usage"]["completion_tokens"] == 9
    assert reply("/generate", inputs="Once upon a")["generated_text"] == completion["choices"][0]["text"]

    # A request's own values win.
    assert chat(max_tokens=12)[1]["completion_tokens"] == 12
    assert chat(messages=[{"role": "system", "content": "Sing."}, *ASKED])[1]["prompt_tokens"] < counts[0]
    assert chat(temperature=50, seed=1)[0] != text


@pytest.mark.slow
def test_a_real_embedder_truncates_unless_the_request_forbids_it(engine_python, serve):
    server = serve(MINILM, "--backend", "transformers", "--truncate", env=WITH_ENGINES)
    long = {"input": "word " * 2000}
    assert server.request("/v1/embeddings", long).json["usage"]["prompt_tokens"] == server.plan["context"]
    assert server.request("/v1/embeddings", {**long, "truncate": False}).status == 400
