"""A GGUF file's task and pooling, from its header."""

import pytest

from launcher.errors import StokerError
from launcher.models.formats.gguf_header import Header
from launcher.models.formats.gguf_shape import read_gguf_shape
from launcher.models.formats.gguf_task import GgufTask, read_gguf_task
from launcher.models.formats.tensors import Tensor
from launcher.models.pooling import Dense, Pooling

NOT_CAUSAL = {"attention.causal": False}


def header(kind, keys=(), has_classifier=False):
    keys = {"embedding_length": 64, "block_count": 2, "attention.head_count": 2, **dict(keys)}
    metadata = {"general.architecture": kind, **{f"{kind}.{key}": value for key, value in keys.items()}}
    return Header(metadata, [Tensor("cls.weight" if has_classifier else "output.weight", "0", (1000,), 4000)])


def embeds(mode, is_assumed=False):
    return GgufTask("embed", Pooling((mode,), normalize=True, dimensions=64, is_assumed=is_assumed))


def reranks(activation):
    return GgufTask("rerank", Pooling((), dimensions=1, activation=activation))


@pytest.mark.parametrize(
    ("found", "asked", "expected"),
    [
        (header("llama"), None, GgufTask("generate")),
        (header("llama"), "embed", embeds("lasttoken", is_assumed=True)),
        (header("qwen3", {"pooling_type": 3}), None, embeds("lasttoken")),
        (header("qwen3", {"pooling_type": 3}), "generate", GgufTask("generate")),
        (header("qwen3", {"pooling_type": 4}), None, reranks("Identity")),
        (header("nomic-bert", {"pooling_type": 1, **NOT_CAUSAL}), None, embeds("mean")),
        (header("bert", {"pooling_type": 2, **NOT_CAUSAL}), "embed", embeds("cls")),
        (header("bert", NOT_CAUSAL), None, embeds("mean", is_assumed=True)),
        (header("bert", NOT_CAUSAL, has_classifier=True), None, reranks("Sigmoid")),
    ],
)
def test_the_header_gives_the_task(found, asked, expected):
    assert read_gguf_task("model", found, asked) == expected


@pytest.mark.parametrize(
    ("found", "asked", "words"),
    [
        (header("bert", NOT_CAUSAL), "generate", "does not generate text"),
        (header("llama"), "rerank", "has no head"),
        (
            header("bert", {"classifier.output_labels": ["yes", "no"]}, has_classifier=True),
            None,
            "bert model",
        ),
        (header("llada", NOT_CAUSAL), None, "llada model"),
        (header("t5encoder"), None, "t5encoder model"),
    ],
)
def test_what_a_file_cannot_do_is_refused(found, asked, words):
    with pytest.raises(StokerError, match=words):
        read_gguf_task("model", found, asked)


def test_our_own_conversion_keeps_what_a_header_has_no_place_for():
    pooling = Pooling(dense=(Dense("2_Dense", 64, 8, "Tanh"),), prompts={"query": "Q: "}, dimensions=8)
    found, ours = header("bert", {"pooling_type": 4}), GgufTask("embed", pooling, 128)
    found.metadata[GgufTask.KEY] = ours.to_json()
    assert read_gguf_task("model", found, None) == ours


def test_an_encoder_keeps_no_cache():
    shape = read_gguf_shape(header("bert"))
    assert (shape.caches, shape.states, shape.kv_bytes_per_token) == ((), (), 0)
