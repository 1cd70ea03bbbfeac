"""Embeddings and reranking in the gateway, in front of an engine that shows what it was sent."""

import base64
import json
import math
import threading
from array import array
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.commands import request
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from launcher.backend.api import Api, PoolingApi
from launcher.config import Settings
from launcher.gateway.limits import MOST_INPUTS
from launcher.gateway.pooling.lengths import Limit
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.server import Gateway
from launcher.gateway.upstream import Upstream
from launcher.models.pooling import Pooling
from launcher.report import Reporter
from launcher.server.sanity.generation import NotSane, find_doubts
from launcher.workspace import Workspace

WORDS = ["[UNK]", "[CLS]", "[SEP]", "a", "b", "c", "query"]
PROMPTS = {"query": "Query ", "document": "", "passage": "Passage ", "other": "Other "}
POOLING = Pooling(normalize=True, dimensions=3, prompts=PROMPTS, default_prompt="other", lower_case=True)
TOKEN_API = Api(pooling=PoolingApi(raw={"raw": True}, normalized={"raw": False}))


class Engine(BaseHTTPRequestHandler):
    """A vector is fixed, and a score is the document's length."""

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append(body)
        vector = base64.b64encode(array("f", self.server.vector)).decode()
        texts = body.get("documents", ())
        reply = {
            "data": [{"index": at, "embedding": vector} for at in range(len(body.get("input", ())))],
            "results": [{"index": at, "relevance_score": len(text)} for at, text in enumerate(texts)][::-1],
            "usage": {"prompt_tokens": 5},
        }
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(reply).encode())


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    made = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    made.save(str(path := tmp_path_factory.mktemp("model") / "tokenizer.json"))
    return path


@pytest.fixture(scope="module")
def running_engine():
    with ThreadingHTTPServer(("127.0.0.1", 0), Engine) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def engine(running_engine, tokenizer):
    def upstream(task, api=Api(), pooling=POOLING):  # noqa: B008
        facts = {"context": 8, "vocabulary": len(WORDS), "takes_images": False, "tokenizer": tokenizer}
        url = f"http://127.0.0.1:{running_engine.server_port}"
        return Upstream(url, "", "/", "theirs", "engine", api, task=task, pooling=pooling, **facts)

    running_engine.received, running_engine.vector, running_engine.upstream = [], [0.36, 0.48, 0.8], upstream
    return running_engine


@contextmanager
def gateway(upstream):
    workspace = Workspace(Settings(port=0), Reporter())
    proxy = EngineProxy("ours", {}, workspace)
    with Gateway(workspace) as running:
        running.add_model(proxy)
        running.open(proxy, upstream, {}, "ok")
        yield lambda route, **body: request(running.url + route, body)


@pytest.fixture
def embed(engine):
    with gateway(engine.upstream("embed")) as post:
        yield lambda **body: post("/v1/embeddings", **body)


def test_vectors_come_as_floats_or_base64_and_are_normalised_again_when_cut(embed):
    whole = embed(input=["a", "b"]).json
    assert [entry["index"] for entry in whole["data"]] == [0, 1]
    assert (whole["model"], whole["usage"]) == ("ours", {"prompt_tokens": 5, "total_tokens": 5})
    assert whole["data"][1]["embedding"] == pytest.approx([0.36, 0.48, 0.8])
    (short,) = embed(input="a", dimensions=2, encoding_format="base64").json["data"]
    assert list(array("f", base64.b64decode(short["embedding"]))) == pytest.approx([0.6, 0.8])


def test_prompts_and_lower_case(embed, engine):
    for fields in (
        {},
        {"prompt_name": "query"},
        {"input_type": "search_document"},
        {"prompt_name": "document"},
    ):
        assert embed(input="Text", **fields).status == 200
    sent = [(body["input"], body.get("prompt_text")) for body in engine.received]
    prompts = ["other ", "query ", "passage ", ""]
    assert sent == [([prompt + "text"], prompt or None) for prompt in prompts]


def test_bad_requests_never_reach_the_engine(embed, engine):
    for fields, words in [
        ({"input": []}, "at least 1 item"),
        ({"input": ["a", [1]]}, "input"),
        ({"input": ["a"] * (MOST_INPUTS + 1)}, "at most 2048 items"),
        ({"input": "\ud800"}, "surrogate"),
        ({"input": "a" * 300_000}, "maximum context length is 8 tokens"),
        ({"input": [1] * 9}, "input 0 has 9 tokens"),
        ({"input": [7]}, "below 7"),
        ({"input": [1], "prompt_name": "query"}, "needs text"),
        ({"dimensions": 4}, "at most 3"),
        ({"encoding_format": "int8"}, "'float' or 'base64'"),
        ({"prompt_name": "qery"}, "it has query, document"),
        ({"input_type": "image"}, "input_type is one of"),
        ({"late_chunking": True}, "late_chunking is not supported"),
        ({"truncate": "START"}, "truncate"),
        ({"truncate": False, "truncate_prompt_tokens": 4}, "forbids"),
    ]:
        reply = embed(**{"input": "a", **fields})
        assert (reply.status, words in reply.json["error"]["message"]) == (400, True), reply.text
    assert not engine.received


def test_the_longest_list_fits_in_a_body(embed):
    assert len(embed(input=["a" * 5000] * MOST_INPUTS, truncate=True).json["data"]) == MOST_INPUTS


def test_another_engine_gets_token_ids_that_fit(engine):
    with gateway(engine.upstream("embed", TOKEN_API, Pooling())) as post:
        error = post("/v1/embeddings", input=["a", "a b c a b c a"]).json["error"]
        assert (error["code"], "input 1 has 9 tokens" in error["message"]) == (
            "context_length_exceeded",
            True,
        )
        post("/v1/embeddings", input=["a", "a b c a b c a"], truncate=True)
        post("/v1/embeddings", input="c b a", truncate_prompt_tokens=4)
    assert [body["input"] for body in engine.received] == [
        [[1, 3, 2], [1, 3, 4, 5, 3, 4, 5, 2]],
        [[1, 5, 4, 2]],
    ]
    assert engine.received[0]["raw"] is True


@pytest.mark.parametrize("spaces", [20_000, 2_000_000])
def test_truncation_keeps_the_words_after_a_long_run_of_spaces(engine, spaces):
    with gateway(engine.upstream("embed", TOKEN_API, Pooling())) as post:
        post("/v1/embeddings", input="a" + " " * spaces + "b c " * 100_000, truncate=True)
    assert engine.received[0]["input"] == [[1, 3, 4, 5, 4, 5, 4, 2]]


def test_a_pair_is_truncated_as_the_tokenizers_library_does(tokenizer):
    library = Tokenizer.from_file(str(tokenizer))
    for tokens in (8, 9):
        library.enable_truncation(tokens)
        for first, second in ((first, second) for first in range(1, 9) for second in range(1, 9)):
            ids = library.encode("a " * first, "b " * second).ids
            assert Limit(tokens, True).keep_pair(first, second, 3, "") == (ids.count(3), ids.count(4))


def test_documents_are_sorted_by_their_scores(engine):
    with gateway(engine.upstream("rerank")) as post:
        for route in ("/v1/rerank", "/v2/rerank", "/rerank"):
            assert post(route, query="q", documents=["b", {"text": "CCC"}, "aa"], top_n=2).json[
                "results"
            ] == [
                {"index": 1, "relevance_score": 3, "document": {"text": "CCC"}},
                {"index": 2, "relevance_score": 2, "document": {"text": "aa"}},
            ]
        short = post("/rerank", query="q", documents=["a b c"], max_tokens_per_doc=2, return_documents=False)
        assert short.json["results"] == [{"index": 0, "relevance_score": len("a b")}]
        assert post("/rerank", query="q", documents=["a"], rank_fields=["title"]).status == 400


def test_another_engine_ranks_texts_that_fit_and_the_gateway_activates(engine):
    with gateway(engine.upstream("rerank", TOKEN_API)) as post:
        pairs = {"query": "a a a a", "documents": ["b", "c c c c c c"]}
        assert "the query with document 1 has 13 tokens" in post("/rerank", **pairs).text
        results = post("/rerank", **pairs, truncate=True).json["results"]
    sent = [(body["query"], body["documents"]) for body in engine.received[1:]]
    assert sent == [("a a a a", ["b"]), ("a a", ["c c c"])]
    assert [each["relevance_score"] for each in results] == pytest.approx([0.99331, 0.73106], abs=1e-5)


@pytest.mark.parametrize(
    ("task", "route", "hint"),
    [
        ("embed", "/v1/chat/completions", "/v1/embeddings"),
        ("embed", "/rerank", "/v1/embeddings"),
        ("rerank", "/v1/embeddings", "/v1/rerank"),
        ("generate", "/v1/embeddings", "/v1/chat/completions"),
    ],
)
def test_the_wrong_task_names_the_right_route(engine, task, route, hint):
    with gateway(engine.upstream(task)) as post:
        reply = post(route, input="a")
    assert (reply.status, reply.json["error"]["code"], hint in reply.text) == (400, "wrong_task", True)


def test_the_sanity_check_wants_meaning_finite_values_and_the_right_size(engine):
    upstream = engine.upstream("embed")
    assert "The doctor treated" in find_doubts(upstream, 60, needs_chat=True)[0]  # Its vectors are all alike.
    for engine.vector, cause in (([1, math.nan, 0], "dtype-overflow"), ([1, 0], "engine-failed")):
        with pytest.raises(NotSane) as raised:
            find_doubts(upstream, 60, needs_chat=True)
        assert raised.value.cause == cause


def test_ollamas_route_normalises_and_truncates_unless_told_not_to(engine, monkeypatch):
    warnings = []
    monkeypatch.setattr(Reporter, "warn", lambda _, text: warnings.append(text))
    engine.vector = [3, 4, 12]
    with gateway(engine.upstream("embed", TOKEN_API, Pooling(dimensions=3))) as post:
        assert post("/api/embed", input="a", dimensions=2).json["embeddings"] == [pytest.approx([0.6, 0.8])]
        assert post("/api/embeddings", prompt="a").json == {"embedding": [3, 4, 12]}
        assert (post("/api/embed", input="a", dimensions=4).status, warnings) == (400, [])
        for _ in range(2):
            assert post("/api/embed", input=["a", "b " * 20], options={"num_ctx": 4}).status == 200
            assert list(map(len, engine.received[-1]["input"])) == [3, 8]
        assert ["only its start" in text for text in warnings] == [True]
        post("/api/embed", input="b " * 20, truncate=True, options={"num_ctx": 4})
        assert len(engine.received[-1]["input"][0]) == 4
        assert post("/api/embed", input="b " * 20, truncate=False).status == 400
        assert post("/api/embeddings", prompt="b " * 20).status == 400
