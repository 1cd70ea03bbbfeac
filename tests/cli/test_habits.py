"""The words, flags and names that users bring from Ollama and llama.cpp."""

import re

import pytest
from launcher.backends.llamacpp import flag_hints
from support.commands import flags_of, in_process, run, scripted, succeed
from support.gguf_files import write_model_file
from support.models import write_model
from support.ollama import write_stored_model

from launcher.cli.main import _run

LAPTOP = ("--profile", "rtx-3090")
ONE_ENGINE = ("--backend", "transformers")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(own_stores, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def publish(hub, tmp_path):
    def publish(name, *gguf_types):
        folder = hub.repos[name] = tmp_path / "published" / name
        if not gguf_types:
            return write_model(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for number, kind in enumerate(gguf_types):
            stem = folder.name.removesuffix("-GGUF")
            write_model_file(
                folder / f"{stem}-{kind}.gguf", layers=2, hidden=512, **{"general.name": str(number)}
            )
        return folder

    return publish


def pull(name):
    assert in_process("pull", name, *LAPTOP)["ok"]


def test_a_short_name_finds_the_model_that_is_here_and_says_which(publish, tmp_path):
    for name in ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B-Base", "Qwen/Qwen3-4B"):
        publish(name)
        pull(name)
    for short in ("qwen3:8b", "Qwen3-8B"):
        result = run("plan", short, *LAPTOP, "--json")
        assert result.json["model"]["name"] == "Qwen/Qwen3-8B"
        assert f"{short} is Qwen/Qwen3-8B, which is on this machine" in result.err
    assert " run Qwen/Qwen3-8B " in in_process("service", "qwen3:8b", *LAPTOP)["text"]

    write_stored_model(tmp_path / "ollama", "registry.ollama.ai/library/qwen3/8b")
    assert in_process("plan", "qwen3:8b", *LAPTOP)["model"]["format"] == "gguf"
    write_model(tmp_path / "qwen3:8b", num_hidden_layers=3)
    assert in_process("plan", "qwen3:8b", *LAPTOP)["model"]["format"] == "safetensors"  # A folder wins.


def test_a_short_name_gets_its_table_and_serves(publish, serve, tmp_path):
    publish("Qwen/Qwen3-8B")
    pull("Qwen/Qwen3-8B")
    (tmp_path / "models.toml").write_text('[[models]]\nmodel = "Qwen/Qwen3-8B"\ncontext = "2k"\n')
    server = serve("qwen3:8b", "--config", "models.toml", env=scripted())
    assert (server.plan["context"], server.chat(model="qwen3:8b").status) == (2048, 200)


def test_a_short_name_keeps_to_the_gguf_file_that_is_here(publish):
    publish("unsloth/Qwen3-8B-GGUF", "Q8_0", "Q4_K_M")
    pull("unsloth/Qwen3-8B-GGUF:Q4_K_M")
    for short in ("qwen3:8b", "qwen3:8b-q4_K_M", "Qwen3-8B-GGUF:Q4_K_M"):
        plan = in_process("plan", short, *LAPTOP)
        assert (plan["quantization"], plan["download_bytes"]) == ("Q4_K_M", 0)
    assert in_process("plan", "qwen3:8b-q8_0", *LAPTOP)["error"]["cause"] == "model-not-found"


def test_several_models_of_one_short_name_are_listed(publish):
    for name in ("one/tiny", "two/tiny"):
        publish(name)
        pull(name)
    assert "one/tiny, two/tiny" in in_process("plan", "tiny")["error"]["message"]


def test_an_absent_model_gets_suggestions_and_no_download(publish, hub, tmp_path):
    for name in ("a/Qwen3-8B-Base", "unsloth/Qwen3-8B-GGUF", "Qwen/Qwen3-8B", "Qwen/Qwen3-4B"):
        publish(name)
    pull("Qwen/Qwen3-4B")
    hub.downloaded.clear()
    for short in ("qwen3:8b", "Qwen3-8B"):
        refusal = in_process("pull", short)
        assert refusal["error"]["cause"] == "model-not-found"
        assert refusal["suggestions"] == ["Qwen/Qwen3-4B", "Qwen/Qwen3-8B", "unsloth/Qwen3-8B-GGUF"]
    assert hub.downloaded == []


@pytest.mark.parametrize("fault", ["hangs", "absent", "offline"])
def test_without_a_search_the_error_still_says_what_to_do(hub, fault):
    hub.search_fault = fault
    error = in_process("plan", "llama3.2:3b", *(["--offline"] if fault == "offline" else []))["error"]
    assert error["cause"] == "model-not-found"
    assert "search=llama+3.2+3b" in error["fix"]
    assert "ollama pull llama3.2:3b" in error["fix"]
    assert hub.searches == (fault != "offline")


def test_an_old_hub_id_without_an_owner_still_works(publish):
    publish("gpt2")
    publish("someone/gpt2")
    pull("gpt2")
    pull("someone/gpt2")
    assert in_process("plan", "gpt2", *LAPTOP)["model"]["name"] == "gpt2"


def test_other_words_for_our_commands(capsys):
    def printed(*words):
        assert _run(words) == 0
        return capsys.readouterr().out

    for theirs, ours in [
        ("help", "--help"),
        ("help ls", "list --help"),
        ("help rm", "rm --help"),
        ("ls", "list"),
        ("--json ls", "list --json"),
        ("status", "ps"),
        ("version", "--version"),
    ]:
        assert printed(*theirs.split()) == printed(*ours.split()) != ""
    assert succeed("version")["version"] in printed("version")


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("show qwen3", "serve plan MODEL"),
        ("serve", "--on-demand"),
        ("start", "--on-demand"),
        ("cp a b", "[[models]]"),
        ("delete a", "serve rm MODEL"),
        ("help create", "[[models]]"),
        ("statsu", "Did you mean status?"),
    ],
)
def test_a_command_that_we_lack_gets_a_pointer(words, fix, tmp_path):
    (tmp_path / "serve").touch()  # as in a clone
    result = run(*words.split(), "--json")
    assert (result.code, fix in result.error["fix"]) == (2, True)


def test_token_counts_take_a_unit_everywhere(tiny, tmp_path, monkeypatch):
    (tmp_path / "cache.toml").write_text('cache_tokens = "16K"')
    monkeypatch.setenv("STOKER_CONTEXT", "1.5k")
    plan = in_process("plan", tiny, "--config", "cache.toml", *ONE_ENGINE)
    assert (plan["context"], plan["cache_tokens"]) == (1536, 16384)
    assert in_process("plan", tiny, "--context", "4k", *ONE_ENGINE)["context"] == 4096
    for wrong in ("32kb", "k", "-4k", "1e9k"):
        assert "such as 8192 or 32k" in in_process("plan", tiny, f"--context={wrong}")["error"]["fix"]


def test_a_gguf_type_chooses_that_file_or_is_refused(publish):
    publish("org/tiny-GGUF", "Q8_0", "Q4_K_S", "Q4_K_M", "IQ3_XXS")
    for asked in ("q4_k_s", "Q4_K_M", "IQ3_XXS"):
        plan = in_process("plan", "org/tiny-GGUF", "--quantize", asked, *LAPTOP)
        assert plan["quantization"] == asked.upper()
    absent = in_process("plan", "org/tiny-GGUF", "--quantize", "Q4_0", *LAPTOP)["error"]
    assert "no GGUF file of its model for Q4_0" in absent["message"]
    other = in_process("plan", "org/tiny-GGUF:Q4_K_S", "--quantize", "Q4_K_M", *LAPTOP)["error"]
    assert "asks for Q4_K_M, and the file of org/tiny-GGUF is Q4_K_S" in other["message"]


def test_a_gguf_type_is_converted_to_or_refused(publish):
    publish("org/tiny")

    def planned(asked, *more):
        return in_process("plan", "org/tiny", "--quantize", asked, *LAPTOP, *more)

    for asked in ("Q4_K_M", "Q4_0", "Q8_0"):
        plan = planned(asked)
        assert (plan["backend"], f"GGUF {asked}" in [each["to"] for each in plan["changes"]]) == (
            "llamacpp",
            True,
        )
    assert "does not convert this model to Q2_K" in planned("Q2_K")["error"]["message"]
    assert "does not support GGUF types" in planned("Q4_K_M", "--backend", "vllm")["error"]["message"]
    assert "such as Q4_K_M" in planned("Q4")["error"]["fix"]
    pod = in_process("k8s", "org/tiny", "--quantize", "Q4_0", *LAPTOP, "--image", "stoker:1")
    assert "'--quantize', 'Q4_0'" in str(pod["manifests"])

    publish("org/tiny", "Q2_K")  # beside the safetensors
    assert planned("Q2_K")["model"]["format"] == "gguf"


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        ("-c 4096", "Write --context 4096."),
        ("--ctx-size=4096", "Write --context 4096."),
        ("-np 4", "Write --concurrency 4."),
        ("-ngl 99", "the plan puts on the GPU all that fits"),
        ("-m a.gguf", "serve MODEL"),
        ("-hf org/model", "serve OWNER/NAME"),
        ("--jinja", "Leave it out"),
        ("-ctk q8_0", "--cache-bits 8"),
        ("--temp 0.2", "--temperature"),
        ("-ub 256", "serve MODEL --backend llamacpp -- -ub"),
    ],
)
def test_a_flag_of_llama_cpp_gets_our_spelling(given, fix):
    error = in_process("run", *given.split())["error"]
    assert ("llama.cpp" in error["message"], fix in error["fix"]) == (True, True), error


def test_hints_name_flags_that_we_have_for_flags_that_we_lack():
    ours = flags_of("run")
    assert set(re.findall(r"--\w[\w-]+", " ".join(flag_hints.OURS.values()))) <= ours
    assert not ours & {*flag_hints.OURS, *flag_hints.LONG, *flag_hints.WITHOUT_OURS}
