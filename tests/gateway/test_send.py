"""Which chunks of a stream may pass unparsed."""

from hypothesis import given
from hypothesis import strategies as st

from launcher.backend.api.events import payloads
from launcher.gateway.pipeline.send import _split

TEXT = b'data: {"choices": [{"delta": {"content": "a"}, "finish_reason": null}]}\n\n'
OTHERS = [
    b'data: {"choices": [{"finish_reason": "stop"}]}\n\n',
    b'data: {"usage": {}}\n\n',
    b"data: [DONE]\n\n",
]


@given(st.lists(st.sampled_from([TEXT, TEXT, TEXT, *OTHERS]), min_size=1, max_size=12), st.booleans())
def test_no_chunk_is_lost_and_only_text_passes(chunks, is_first):
    runs = list(_split(b"".join(chunks), is_first))
    assert [each for run, _ in runs for each in payloads(run)] == list(payloads(b"".join(chunks)))
    assert [run.replace(TEXT, b"") for run, is_only_text in runs if is_only_text] in ([], [b""])


def test_text_before_the_end_of_a_reply_passes():
    assert next(_split(TEXT * 9 + OTHERS[0], is_first=False)) == (TEXT * 9, True)
