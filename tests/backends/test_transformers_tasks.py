"""Embedding, reranking and encoder-decoders on the transformers engine, against the libraries' own results."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from launcher.backends.transformers import PROCESS
from launcher.backends.transformers.memory import TEXT_AND_REPLIES
from support.commands import Server, in_process
from support.engines import WITH_ENGINES, in_torch, reference_answer
from support.models import write_model
from support.sentence_transformers_reference import cosine, reference, tiny_embedder, with_modules

pytestmark = pytest.mark.slow

ON_TRANSFORMERS = ("--backend", "transformers")
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Hi",
    "  The Metropolitan Museum of Art is in New York.\n",
    "柏林有多少人？ Ça dépend.",
    "An old fisherman mended his nets by the sea. " * 7,
    "Berlin is well known for its museums.",
]
TOO_LONG = "One word follows another, and then another. " * 80
TINY = ("first_token_with_dense", "last_token_decoder", "every_mode_without_the_prompt")


def serving(model):
    return Server(model, *ON_TRANSFORMERS, env=WITH_ENGINES)


def embed(server, texts, **fields):
    return [
        each.embedding for each in server.client.embeddings.create(model="any", input=texts, **fields).data
    ]


def assert_same_vectors(found, expected):
    assert min(cosine(*pair) for pair in zip(found, expected, strict=True)) >= 0.999
    assert found == [pytest.approx(vector, abs=2e-4) for vector in expected]  # A cosine overlooks the length.


@pytest.fixture(scope="module")
def folders(sentence_transformers_python, minilm):
    return {"minilm": minilm, **{name: tiny_embedder(sentence_transformers_python, name) for name in TINY}}


@pytest.fixture(scope="module")
def expected(sentence_transformers_python, folders, ms_marco):
    texts = [*TEXTS, TOO_LONG]
    cases = {name: {"model": folder, "texts": texts} for name, folder in folders.items()}
    cases["scores"] = {"model": ms_marco, "query": QUERY, "texts": texts}
    return reference(sentence_transformers_python, **cases)


@pytest.mark.parametrize("name", ["minilm", *TINY])
def test_vectors_are_those_of_sentence_transformers(name, folders, expected):
    *vectors, truncated = expected[name]
    with serving(folders[name]) as server, ThreadPoolExecutor(12) as pool:
        assert (server.plan["task"], server.plan["memory"]["kv_cache"]) == ("embed", 0)
        assert_same_vectors(embed(server, TEXTS), vectors)
        alone = pool.map(lambda text: embed(server, text, encoding_format="float")[0], TEXTS * 4)
        assert_same_vectors(list(alone), vectors * 4)

        refused = server.request("/v1/embeddings", {"input": ["Hi", TOO_LONG]})
        assert (refused.status, refused.json["error"]["code"]) == (400, "context_length_exceeded")
        cut = {"truncate_prompt_tokens": server.plan["context"]}
        assert_same_vectors(embed(server, TOO_LONG, extra_body=cut), [truncated])


def test_scores_are_those_of_the_cross_encoder(ms_marco, expected):
    body = {"query": QUERY, "documents": [*TEXTS, TOO_LONG]}
    with serving(ms_marco) as server:
        assert server.request("/v1/rerank", body).json["error"]["code"] == "context_length_exceeded"
        results = server.request("/v1/rerank", {**body, "truncate_prompt_tokens": 512}).json["results"]
    scores = {each["index"]: each["relevance_score"] for each in results}
    assert scores == pytest.approx(dict(enumerate(expected["scores"])), abs=1e-3)
    assert results[0]["index"] == 0


def test_an_encoder_decoder_writes_what_transformers_does(engine_python):
    folder = with_modules("google/flan-t5-small")
    prompts = ["translate English to German: How old are you?", f"Summarize: {TEXTS[4]}"]
    texts = reference_answer(engine_python, "greedy_from_encoder", folder, prompts, 16)
    with Server(folder, env=WITH_ENGINES) as server:
        assert [server.complete(prompt, max_tokens=16)["text"] for prompt in prompts] == texts
        messages = [{"role": "user", "content": prompts[0]}]
        assert server.answer(messages=messages) == texts[0]
        pieces = [
            event["choices"][0]["delta"] for event in server.chat(messages=messages, stream=True).events[:-1]
        ]
        assert len(pieces) > 3
        assert "".join(piece.get("content") or "" for piece in pieces) == texts[0]

        endless = server.complete(prompts[0], max_tokens=20, ignore_eos=True, repetition_penalty=1.2)
        assert endless["finish_reason"] == "length"
        fills_the_context = server.complete([5] * 511 + [1], max_tokens=4, ignore_eos=True, logprobs=1)
        assert len(fills_the_context["logprobs"]["tokens"]) == 4
        for fields in ({"prompt": [5] * 513}, {"echo": True, "logprobs": 1}, {"guided_choice": ["a", "b"]}):
            assert server.request("/v1/completions", {"prompt": "Hello", **fields}).status == 400
        assert "DOUBTFUL" not in server.log


def test_the_plan_covers_what_a_batch_allocates(engine_python, home, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    t5 = {"model_type": "t5", "d_model": 128, "d_ff": 512, "d_kv": 32, "num_layers": 2, "num_heads": 4}
    t5 |= {"is_encoder_decoder": True, "n_positions": 512, "decoder_start_token_id": 0}
    decoder = {
        "model_type": "qwen3",
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 4096,
    }
    special = {"pad_token_id": 0, "max_position_embeddings": 1024}
    cases = {
        "fused attention": ({**sizes, "model_type": "bert"}, "embed"),
        "plain attention": ({**sizes, "model_type": "mpnet"}, "embed"),
        "relative attention": (
            {**sizes, "model_type": "deberta-v2", "relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
            "embed",
        ),
        "windows": ({**sizes, **special, "model_type": "modernbert"}, "embed"),
        "decoder": ({**sizes, **decoder}, "embed"),
        "T5's encoder": (t5, "embed"),
        "T5": (t5, "generate"),
    }
    planned, asked = [], []
    for name, (config, task) in cases.items():
        config = {**config, "vocab_size": 1000}
        (write_model(tmp_path / name) / "config.json").write_text(json.dumps(config))
        made = in_process("plan", tmp_path / name, *ON_TRANSFORMERS, "--task", task, "--profile", "cpu-16gb")
        command, fixed = made["command"], PROCESS + (TEXT_AND_REPLIES if task == "embed" else 0)
        batch = int(command[command.index("--batch-tokens") + 1]) if task == "embed" else 0
        planned.append(made["memory"]["kv_cache"] + made["memory"]["overhead"] - fixed)
        asked.append([config, made["context"], batch])
    peaks = in_torch(engine_python, "batch_peaks", asked, tools="worker_tools.py")
    ratios = {name: ours / peak for name, ours, peak in zip(cases, planned, peaks, strict=True)}
    assert all(1 <= ratio < 2.5 for ratio in ratios.values()), ratios
