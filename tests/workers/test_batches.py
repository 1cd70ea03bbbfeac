"""How the worker batches inputs across requests, and drops those whose client has left."""

import http.client
import json
from array import array
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from support.commands import eventually

from launcher.server.site import free_port
from launcher.workers.openai_api.batches import PADDING_SHARE, BatchQueue, Input, Submission
from launcher.workers.openai_api.http_server import KEY_VARIABLE, serve_in_background
from launcher.workers.openai_api.pooling_service import PoolingService


def submit(queue, *lengths):
    queue.submit(submission := Submission([Input(array("i", [5] * length)) for length in lengths]))
    return submission


def lengths(batch):
    return [input.length for _, input in batch]


@given(
    st.lists(st.lists(st.integers(1, 300), min_size=1, max_size=12), min_size=1, max_size=5),
    st.integers(1, 4),
)
def test_each_input_is_in_one_batch_within_the_limits(requests, concurrency):
    queue = BatchQueue(256, concurrency)
    submissions = [submit(queue, *each) for each in requests]
    while not all(submission.ended.is_set() for submission in submissions):
        batch = queue.take()
        padded = len(batch) * max(lengths(batch))
        assert len(batch) == 1 or padded <= min(256, sum(lengths(batch)) + 256 * PADDING_SHARE)
        assert len({submission for submission, _ in batch}) <= concurrency
        for submission, input in batch:
            assert not input.result
            submission.finish(input, b"done")
    assert all(input.result for submission in submissions for input in submission.inputs)


def test_inputs_of_like_length_share_a_batch_across_requests():
    queue = BatchQueue(1024, 8)
    for each in ((10, 200), (198, 9), (11, 199)):
        submit(queue, *each)
    assert [lengths(queue.take()) for _ in range(3)] == [[200, 199, 198], [9], [11, 10]]


def test_a_query_does_not_wait_for_a_large_request():
    queue = BatchQueue(1024, 8)
    submit(queue, *[256] * 100)
    submit(queue, 8)
    assert [lengths(queue.take()) for _ in range(2)] == [[256] * 4, [8]]


def test_the_inputs_of_a_client_that_left_are_dropped(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "key")
    queue, port = BatchQueue(8, 8), free_port()
    options = SimpleNamespace(name="model", context=8, task="embed", pooling={"includes_prompt": True})
    builder = SimpleNamespace(tokenizer=SimpleNamespace(), vocabulary=10)
    serve_in_background(PoolingService(options, builder, queue).routes(), port)
    client = http.client.HTTPConnection("127.0.0.1", port)
    client.request(
        "POST", "/v1/embeddings", json.dumps({"input": [[5] * 8] * 3}), {"Authorization": "Bearer key"}
    )
    ((submission, _),) = queue.take()
    client.close()
    eventually(submission.ended.is_set)
    submit(queue, 2)
    assert lengths(queue.take()) == [2]
