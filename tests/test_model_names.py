"""Which of a machine's models a name stands for."""

import pytest

from launcher.model_names import best_matches, same_family

QWEN = "Qwen/Qwen3-8B"
GGUF = "unsloth/Qwen3-8B-GGUF"
OLLAMA = "ollama://qwen3:8b"
BASE = "meta-llama/Llama-3.2-3B"
INSTRUCT = "meta-llama/Llama-3.2-3B-Instruct"


@pytest.mark.parametrize(
    ("asked", "meant", "others"),
    [
        ("a/Model", "a/Model", ["a/model", "Model"]),
        ("A/MODEL", "a/model", ["model", "modelscope://a/model"]),
        ("a/model", "modelscope://a/model", ["model", "b/model"]),
        ("a/model:latest", "a/model", ["b/model"]),
        ("hf.co/a/model", "a/model", ["modelscope://a/model"]),
        ("a/model", "model", ["b/model"]),
        ("model", "/srv/models/model/", ["model-2"]),
        ("mistral", "ollama://mistral:latest", ["ollama://mistral:7b", "a/mistral"]),
        ("library/qwen3:8b", OLLAMA, [QWEN]),
        ("hf.co/a/b-GGUF:Q8_0", "ollama://hf.co/a/b-GGUF:Q8_0", ["a/b-GGUF"]),
        ("qwen3:8b", OLLAMA, [QWEN, GGUF, "ollama://someone/qwen3:8b"]),
        ("qwen3:8b", QWEN, [GGUF, "Qwen/Qwen3-8B-Base", "Qwen/Qwen3-0.8B", "Qwen/Qwen3-VL-8B-Instruct"]),
        ("qwen3:8b", GGUF, [f"{GGUF}:Q4_K_M", "Qwen/Qwen3-Embedding-8B"]),
        (GGUF, f"{GGUF}:Q4_K_M", [QWEN]),
        ("qwen3:8b", "bartowski/Qwen_Qwen3-8B-GGUF", []),
        ("qwen3:8b", "/models/qwen3-8b.Q4_K_M.gguf", []),
        ("qwen3:8b-q8_0", f"{GGUF}:Q8_0", [QWEN, GGUF, f"{GGUF}:Q4_K_M"]),
        ("Qwen3-8B-GGUF:Q8_0", f"{GGUF}:Q8_0", [GGUF]),
        ("qwen3:30b", "Qwen/Qwen3-30B-A3B", ["Qwen/Qwen3-Coder-30B-A3B-Instruct"]),
        ("llama3.2:3b", INSTRUCT, [BASE]),
        ("llama3.2:3b", "bartowski/Llama-3.2-3B-Instruct-GGUF", [BASE]),
        ("llama3.2:3b", BASE, ["meta-llama/Llama-3.2-1B-Instruct"]),
        ("llama3.2:3b-text", BASE, [INSTRUCT, "ollama://llama3.2:3b"]),
        ("Llama-3.2-3B", BASE, [INSTRUCT]),
        ("llama3.1:8b", "NousResearch/Meta-Llama-3.1-8B-Instruct", ["meta-llama/Meta-Llama-3-8B-Instruct"]),
        ("gemma3:4b", "google/gemma-3-4b-it", ["google/gemma-3-4b-pt", "google/gemma-3n-E4B-it"]),
        ("mistral:7b", "mistralai/Mistral-7B-Instruct-v0.3", ["mistralai/Mistral-7B-v0.3"]),
        ("phi4-mini", "microsoft/Phi-4-mini-instruct", ["microsoft/phi-4"]),
    ],
)
def test_a_name_finds_the_closest_model(asked, meant, others):
    assert best_matches(asked, [*others, meant]) == [meant]


@pytest.mark.parametrize(
    ("asked", "name"),
    [
        ("qwen3:4b", QWEN),
        ("qwen3:4b", OLLAMA),
        ("qwen3", QWEN),
        ("qwen:8b", QWEN),
        ("qwen3:8b", "Qwen/Qwen3-8B-Base"),
        ("qwen3:8b", "someone/Qwen3-8B-abliterated"),
        ("qwen3:8b-q8_0", f"{GGUF}:Q4_K_M"),
        (QWEN, GGUF),
        (QWEN, OLLAMA),
        (QWEN, f"{QWEN}-AWQ"),
        ("Qwen/Qwen3-4B-Instruct", "Qwen/Qwen3-4B-Instruct-2507"),
        ("someone/qwen3:8b", OLLAMA),
        ("ollama://qwen3:8b", QWEN),
        ("modelscope://a/model", "lmstudio://a/model"),
        (BASE, INSTRUCT),
        ("Llama-3.2-3B", INSTRUCT),
        ("llama3.2:3b-instruct", BASE),
        ("gpt2", "openai-community/gpt2-medium"),
        ("", "/"),
    ],
)
def test_a_name_never_finds_another_model(asked, name):
    assert best_matches(asked, [name]) == []


def test_equally_close_names_are_all_returned():
    copies = [GGUF, "lmstudio://lmstudio-community/Qwen3-8B-GGUF"]
    assert best_matches("qwen3:8b", [*copies, INSTRUCT]) == copies


def test_a_family_has_every_size():
    assert same_family("qwen3:4b", [QWEN, INSTRUCT, OLLAMA]) == [QWEN, OLLAMA]
