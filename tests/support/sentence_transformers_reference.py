"""What sentence-transformers itself computes, to compare an engine's vectors and scores with."""

import math
from pathlib import Path

import pytest
from filelock import FileLock

from support.commands import CACHE
from support.engines import OUT, cached_environment, checkpoint, reference_answer, site_packages

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
TOOLS = "sentence_transformers_tools.py"
PACKAGES = (["--no-deps", "sentence-transformers==6.3.0"], ["scikit-learn"])


def reference_environment(engine_python):
    """sentence-transformers, on the torch and transformers of the engine."""
    with FileLock(CACHE / "sentence-transformers.lock"):
        python = cached_environment("sentence-transformers", *PACKAGES)
        layer, wanted = site_packages(python) / "torch.pth", str(site_packages(engine_python))
        if not layer.exists() or layer.read_text() != wanted:
            layer.write_text(wanted)
    return python


def with_modules(repo):
    """The model's folder in the Hub cache, with the subfolders of its modules."""
    from huggingface_hub import hf_hub_download, list_repo_files

    for name in list_repo_files(repo):
        is_ours = "/" not in name or name[0].isdigit()
        if is_ours and name.endswith((".json", ".txt", ".model", "model.safetensors")):
            hf_hub_download(repo, name)
    return Path(hf_hub_download(repo, "config.json")).parent


def reference(python, **cases):
    """The answer to each case, by its name. One call answers them all, since the import takes seconds.

    {"model": folder, "texts": [...]} gives vectors; its other keys, such as prompt_name, go to `encode`.
    {"model": folder, "query": "...", "texts": [...]} gives a CrossEncoder's scores.
    """
    return reference_answer(python, "answer", cases, tools=TOOLS)


def tiny_embedder(python, function):
    """The model that this function of sentence_transformers_tools.py saves."""
    return checkpoint(python, "make", function, OUT, tools=TOOLS)


def cosine(one, other):
    return sum(a * b for a, b in zip(one, other, strict=True)) / (math.hypot(*one) * math.hypot(*other))


@pytest.fixture(scope="session")
def sentence_transformers_python(engine_python):
    return reference_environment(engine_python)


@pytest.fixture(scope="session")
def minilm():
    return with_modules(MINILM)


@pytest.fixture(scope="session")
def ms_marco():
    return with_modules(MS_MARCO)
