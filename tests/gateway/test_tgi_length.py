"""Without `max_new_tokens`, TGI's routes generate until the context is full."""

import pytest
from support.commands import Server, scripted
from support.engines import WITH_ENGINES

CONTEXT = 256
COUNTING = "1, 2, 3, 4, 5, 6,"


def test_an_engine_that_cannot_tokenize_is_asked_for_what_its_own_count_leaves(tiny):
    with Server(tiny, "--context", CONTEXT, env=scripted()) as server:
        *_, last = events = server.request("/generate_stream", {"inputs": "Say "}).events
    assert len(events) == last["details"]["generated_tokens"] == CONTEXT - last["details"]["input_length"]


@pytest.mark.slow
def test_llamacpp_fills_its_context_and_refuses_only_a_prompt_that_is_too_long(smollm_gguf):
    with Server(smollm_gguf, "--context", CONTEXT, "--cache-tokens", CONTEXT, env=WITH_ENGINES) as server:
        *_, last = server.request("/generate_stream", {"inputs": COUNTING}).events
        refused = server.request("/generate", {"inputs": "word " * CONTEXT})
    details = last["details"]
    assert details["finish_reason"] == "length"
    assert details["input_length"] + details["generated_tokens"] == CONTEXT
    assert (refused.status, refused.json["error_type"]) == (422, "validation")
