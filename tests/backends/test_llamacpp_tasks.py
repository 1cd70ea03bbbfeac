"""Embeddings and rerank scores from the real llama.cpp, against those of sentence-transformers."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import cohere
import openai
import pytest
from support.commands import Server
from support.engines import WITH_ENGINES
from support.ollama import write_stored_model
from support.sentence_transformers_reference import cosine, reference, tiny_embedder

from launcher.backend import GgufTask

pytestmark = pytest.mark.slow

LONG = "Berlin has many museums, and " + "its people like to walk along the river. " * 70
TEXTS = ["A man is eating food.", "Berlin has 3,520,031 inhabitants.", "Ünïcode, 你好 and 🙂", " ", LONG]
QUERY = "How many people live in Berlin?"


@pytest.fixture(scope="module")
def models(minilm, ms_marco, sentence_transformers_python):
    return {
        "mean": minilm,
        "dense": tiny_embedder(sentence_transformers_python, "first_token_with_dense"),
        "decoder": tiny_embedder(sentence_transformers_python, "last_token_decoder"),
        "reranker": ms_marco,
    }


@pytest.fixture(scope="module")
def expected(models, sentence_transformers_python):
    cases = {name: {"model": model, "texts": TEXTS} for name, model in models.items()}
    cases["reranker"]["query"] = QUERY
    return reference(sentence_transformers_python, **cases)


@pytest.fixture(scope="module")
def start(models, llama_server):
    with ExitStack() as stack:
        yield cache(
            lambda name: stack.enter_context(Server(models[name], "--backend", "llamacpp", env=WITH_ENGINES))
        )


def embed(server, texts=TEXTS, **options):
    reply = server.client.embeddings.create(
        model="any", input=texts, extra_body={"truncate": True}, **options
    )
    return [entry.embedding for entry in reply.data]


def converted_file(server):
    command = server.engine.cmdline()
    return Path(command[command.index("--model") + 1])


def as_somebody_elses(path, copy):
    """Without the key and the tokenizer that our conversion adds."""
    copy.write_bytes(path.read_bytes().replace(GgufTask.KEY.encode(), GgufTask.KEY.upper().encode(), 1))
    return copy


@pytest.mark.parametrize("name", ["mean", "dense", "decoder"])
def test_vectors_are_those_of_sentence_transformers(start, expected, name):
    server = start(name)
    for ours, theirs in zip(embed(server), expected[name], strict=True):
        assert cosine(ours, theirs) >= 0.999
        assert sum(value**2 for value in ours) == pytest.approx(sum(value**2 for value in theirs), rel=0.01)
    assert server.ready["sanity"] == ("ok" if name == "mean" else "doubtful")  # The others are random.
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        server.client.embeddings.create(model="any", input=LONG)


def test_a_decoders_cache_does_not_overflow(start, expected):
    server = start("decoder")
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: embed(server, [LONG] * 24), range(4)))
    assert min(cosine(vector, expected["decoder"][-1]) for reply in replies for vector in reply) >= 0.999


def test_scores_are_those_of_the_cross_encoder(start, expected):
    server = start("reranker")
    client = cohere.ClientV2("none", base_url=server.url)
    results = client.rerank(model="any", query=QUERY, documents=TEXTS, max_tokens_per_doc=4096).results
    assert (results[0].index, server.ready["sanity"]) == (1, "ok")
    scores = {result.index: result.relevance_score for result in results}
    assert scores == pytest.approx(dict(enumerate(expected["reranker"])), abs=0.02)


def test_a_converted_file_serves_by_itself(start, expected, tmp_path):
    converted = converted_file(start("dense"))
    for path in (converted, converted.with_name(GgufTask.TOKENIZER)):
        shutil.copy(path, tmp_path)
    with Server(tmp_path / converted.name, env=WITH_ENGINES) as server:
        assert embed(server)[-1] == pytest.approx(expected["dense"][-1], abs=0.01)


def test_an_embedder_in_ollamas_store_is_tokenized_by_the_engine(start, expected, tmp_path):
    blob = write_stored_model(tmp_path, "registry.ollama.ai/library/minilm/latest")
    as_somebody_elses(converted_file(start("mean")), blob)
    env = {**WITH_ENGINES, "OLLAMA_MODELS": str(tmp_path)}
    with Server("ollama://minilm", "--context", 256, env=env) as server:
        assert (server.plan["task"], server.ready["sanity"]) == ("embed", "ok")
        assert min(map(cosine, embed(server), expected["mean"])) >= 0.999


def test_somebody_elses_reranker_gets_texts_that_fit(start, tmp_path):
    path = as_somebody_elses(converted_file(start("reranker")), tmp_path / "reranker.gguf")
    with Server(path, "--context", 64, env=WITH_ENGINES) as server:
        assert [change["to"] for change in server.plan["changes"]] == ["approximate"]
        asked = {"query": QUERY, "documents": [LONG]}
        assert server.request("/rerank", asked).json["error"]["code"] == "context_length_exceeded"
        reply = server.request("/rerank", {**asked, "truncate": True}).json
        assert (reply["usage"]["prompt_tokens"], 0 < reply["results"][0]["relevance_score"] < 1) == (64, True)
