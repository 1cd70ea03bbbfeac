"""/infill as an editor uses it. tests/differential compares the text with the libraries."""

import json

import pytest
from support.commands import Server, scripted
from support.models import write_model

from launcher.gateway.dialects.infill import _LineLimits

GAP = {"input_prefix": "def f(", "input_suffix": "):\n"}
AS_AN_EDITOR = {
    "input_extra": [{"filename": "a.py", "text": "x = 1\n", "time": 1}],
    "prompt": "a",
    "n_indent": 0,
    "top_k": 40,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "response_fields": ["content"],
}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("coder"))
    tokens = {str(id): {"content": f"<fim_{name}>"} for id, name in enumerate(("prefix", "suffix", "middle"))}
    (model / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": tokens}))
    with Server(model, env=scripted()) as server:
        yield server


def test_whole_and_streamed_replies_agree(coder):
    whole = coder.request("/infill", {**GAP, **AS_AN_EDITOR, "n_predict": 3}).json
    events = coder.request("/infill", {**GAP, "n_predict": 3, "stream": True}).events
    assert whole["content"] == "".join(event["content"] for event in events) != ""
    assert [event["stop"] for event in events[-2:]] == [False, True]
    assert coder.request("/infill", {**GAP, "n_predict": 0}).json["content"] == ""


def test_an_editor_that_asks_for_several_completions_gets_one(coder):
    asked = {**GAP, "n_predict": 3, "temperature": 0}
    one, several = (coder.request("/infill", {**asked, "n_cmpl": n}).json for n in (1, 3))
    assert several["content"] == one["content"]


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", {**GAP, "input_extra": ["a"]}, "input_extra"),
        ("/infill", {**GAP, "max_tokens": ""}, "max_tokens"),
        ("/infill", {**GAP, "suffix": "b"}, "suffix"),
        ("/infill", {**GAP, "n": 2}, "n"),
        ("/v1/completions", {"prompt": [5], "suffix": "b"}, "suffix"),
        ("/v1/completions", {"prompt": "a", "suffix": 1}, "suffix"),
    ],
)
def test_a_bad_request_names_its_field(coder, route, body, param):
    reply = coder.request(route, body)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)


@pytest.mark.parametrize("size", [1, 3, 100])
def test_a_line_that_is_indented_too_little_ends_the_reply(size):
    text = "a\n\n    b\n  c\n    d"
    limits = _LineLimits(4, 0)
    passed = ""
    for start in range(0, len(text), size):
        if not limits.has_ended:
            passed += limits.add(text[start : start + size])
    assert (passed, limits.has_ended) == ("a\n\n    b\n", True)
