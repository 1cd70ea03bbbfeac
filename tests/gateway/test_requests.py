"""Reading, limiting and adapting a request, without an engine."""

import asyncio
import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image
from support.commands import QUESTION
from support.images import about, plain_png

from launcher.backend import Api
from launcher.backend.api import HttpError
from launcher.backend.api.events import read_events
from launcher.gateway.checks.features import adapt
from launcher.gateway.checks.media import count_pixels
from launcher.gateway.checks.normalize import read_request
from launcher.gateway.dialects import anthropic_request, responses_request
from launcher.gateway.dialects.client_tools import ClientTools
from launcher.gateway.dialects.response_store import ResponseStore
from launcher.gateway.pipeline.chat_cleanup import CleanUpChat
from launcher.gateway.upstream import Upstream
from launcher.models.templates.reasoning import read_reasoning

UPSTREAM = Upstream("", "", "", "m", "engine", Api(), context=1024)
URL = "http://127.0.0.1:1/cat.png"
PLAIN = "{{ messages[0].content }}"
SWITCHED = Path(__file__).parents[1].joinpath("support/agent_template.jinja").read_text()
OFF_BY_DEFAULT = PLAIN + "{{ '<think>' if thinking else '</think>' }}"
COMPULSORY = PLAIN + "{# </think> #}<think>\n"
WITH_EFFORT = "Reasoning: {{ reasoning_effort }}" + PLAIN
WITH_OWN_EFFORTS = (
    PLAIN + "{{ raise_exception('no') if reasoning_effort not in ['no_think', 'high', 'max'] }}"
)
WITH_COMMAND = PLAIN + "{{ '<think></think>' if '/no_think' in messages[0].content else '<think>' }}"


def read(upstream=UPSTREAM, may_fetch=False, **fields):
    required = "prompt" if "prompt" in fields else "messages"
    return adapt(read_request({"messages": QUESTION, **fields}, required, upstream, may_fetch), upstream, {})


def refusal(**fields):
    with pytest.raises(HttpError) as raised:
        read(**fields)
    assert raised.value.status == 400
    return raised.value.message


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda n: {"messages": [{"role": "user", "content": "a"}] * n}, 4096),
        (lambda n: {"stop": ["a"] * n}, 64),
        (lambda n: {"stop": "a" * n}, 256),
        (lambda n: {"logit_bias": dict.fromkeys(map(str, range(n)), 1)}, 1024),
        (lambda n: {"logprobs": True, "top_logprobs": n}, 20),
        (lambda n: {"prompt": "a", "logprobs": n}, 20),
        (lambda n: {"n_probs": n}, 20),
        (lambda n: {"n_cmpl": n}, 128),
        (lambda n: {"prompt": ["a"] * n, "n": 2}, 256),
        (lambda n: {"prompt": "a" * n}, 2**18),
        (lambda n: {"tools": [{"function": {"name": "f"}}] * n}, 512),
        (lambda n: {"messages": about(plain_png(0, 0, 0)) * n}, 100),
        (lambda n: {"messages": about("data:image/png;base64,AAAA") * n + QUESTION}, 100),
    ],
)
def test_each_limit_is_where_it_is_stated(make, limit):
    read(**make(limit))
    assert refusal(**make(limit + 1))


def test_pixels_are_counted_from_the_header_whatever_the_url_claims():
    large = plain_png(0, 0, 0, 6000, 6000)
    assert read(messages=about(large)).media_parts == 1
    assert "in all" in refusal(messages=about(large) + about(large.replace("image/png", "text/plain")))


@pytest.mark.parametrize("kind", ["JPEG", "GIF", "WEBP", "BMP"])
def test_the_size_of_each_format_is_read(kind):
    Image.new("RGB", (30, 20)).save(file := io.BytesIO(), kind)
    assert count_pixels(file.getvalue()) == 600


def test_a_header_without_an_end_is_not_read_through():
    assert count_pixels(b"\xff\xd8" + b"\xff" * 100_000) > 10**9


def test_tools_of_a_hosted_model_are_left_out_unless_one_is_demanded():
    search = {"type": "web_search"}
    assert "tools" not in responses_request.as_chat({"tools": [search]}, QUESTION, ClientTools())
    with pytest.raises(HttpError, match="web_search"):
        responses_request.as_chat({"tools": [search], "tool_choice": search}, QUESTION, ClientTools())


def test_a_refusal_names_the_place():
    assert refusal(messages=[*QUESTION, {"role": "robot", "content": ""}]).startswith("messages.1.role: ")
    assert refusal(tools=[{"function": {}}]).startswith("tools.0.function.name: Field required")


@pytest.mark.parametrize(
    "fields",
    [
        *({"messages": about(url)} for url in (URL, "file:///etc/hostname", "/etc/hostname")),
        {"messages": user({"image_url": {"url": URL}})},
        {"messages": user({"image_url": URL})},
        {"messages": user({"type": "text", "text": "", "video_url": {"url": URL}})},
        {"messages": user({"type": "image", "image": URL})},
        {"messages": user({"type": "input_audio", "input_audio": {"data": URL}})},
        {"prompt": "a", "image_url": [URL]},
        anthropic_request.as_chat(
            {"messages": user({"type": "image", "source": {"type": "url", "url": URL}})}
        ),
        responses_request.as_chat({}, user({"image_url": URL}), ClientTools()),
    ],
)
def test_no_engine_is_asked_to_fetch_on_a_clients_word(fields):
    assert "--allow-image-urls" in refusal(**fields)


def test_other_urls_pass_and_the_operator_can_allow_media():
    call = {"function": {"name": "open", "arguments": {"url": URL}}}
    tool = {"function": {"name": "open", "parameters": {"properties": {"url": {"default": URL}}}}}
    assert (
        read(
            messages=[{"role": "assistant", "tool_calls": [call], "annotations": [{"url": URL}]}],
            tools=[tool],
        ).media_parts
        == 0
    )
    assert read(messages=about(URL), may_fetch=True).media_parts == 1


@pytest.mark.parametrize(
    ("template", "effort", "variables"),
    [
        (SWITCHED, "none", {"enable_thinking": False}),
        (SWITCHED, "low", {"enable_thinking": True}),
        (OFF_BY_DEFAULT, "high", {"thinking": True}),
        (WITH_EFFORT, "minimal", {"reasoning_effort": "low"}),
        (WITH_OWN_EFFORTS, "none", {"reasoning_effort": "no_think"}),
        (WITH_OWN_EFFORTS, "medium", {"reasoning_effort": "high"}),
        (WITH_OWN_EFFORTS, "xhigh", {"reasoning_effort": "max"}),
        (COMPULSORY, "high", None),
        (PLAIN, "none", None),
    ],
)
def test_the_effort_goes_to_the_templates_own_switch(template, effort, variables):
    upstream = replace(UPSTREAM, reasoning=read_reasoning(template))
    assert read(upstream, reasoning_effort=effort).fields.get("chat_template_kwargs") == variables


@pytest.mark.parametrize(("template", "api"), [(COMPULSORY, Api()), (SWITCHED, Api(extensions=frozenset()))])
def test_thinking_that_cannot_be_turned_off_is_refused(template, api):
    upstream = replace(UPSTREAM, api=api, reasoning=read_reasoning(template))
    assert "think" in refusal(upstream=upstream, reasoning_effort="none")


@pytest.mark.parametrize(
    ("template", "fields", "written", "expected"),
    [
        (SWITCHED, {}, "<think>\nHm.\n</think>\n\nYes.", ("Hm.", "Yes.")),
        (SWITCHED, {}, "<think>\n\n</think>\n\nYes.", ("", "Yes.")),
        (SWITCHED, {}, " Write <think>.", ("", " Write <think>.")),
        (COMPULSORY, {}, "Hm.</think>Yes.", ("Hm.", "Yes.")),
        (COMPULSORY, {"response_format": {"type": "json_object"}}, "{}", ("", "{}")),
        (WITH_COMMAND, {}, "Hm.</think>Yes.", ("Hm.", "Yes.")),
        (WITH_COMMAND, {"messages": [{"role": "user", "content": "Hi /no_think"}]}, "Yes.", ("", "Yes.")),
        (OFF_BY_DEFAULT, {}, "Yes.", ("", "Yes.")),
        (OFF_BY_DEFAULT, {"reasoning_effort": "low"}, "Hm.</think>Yes.", ("Hm.", "Yes.")),
        (PLAIN, {}, "<think>a</think>", ("", "<think>a</think>")),
    ],
)
def test_the_gateway_separates_reasoning_for_an_engine_that_does_not(template, fields, written, expected):
    upstream = replace(UPSTREAM, reasoning=read_reasoning(template))
    streamed = [{"delta": {"content": letter}} for letter in written] + [{"finish_reason": "stop"}]

    async def engine(request):
        choices = streamed if request.streams else [{"message": {"content": written}}]
        for delta in read_events(json.dumps({"choices": choices})):
            yield delta

    async def reply(stream):
        request = read(upstream, **fields, stream=stream)
        deltas = [delta async for delta in CleanUpChat(engine, upstream)(request)]
        return "".join(delta.reasoning for delta in deltas), "".join(delta.text for delta in deltas)

    assert [asyncio.run(reply(stream)) for stream in (True, False)] == [expected] * 2


def test_the_store_drops_the_conversation_that_was_used_longest_ago():
    store = ResponseStore(capacity=1000)

    def add(name, previous=None, size=200):
        store.add({"id": name, "previous_response_id": previous, "output": []}, [name * size])

    add("a"), add("b"), add("c", previous="a")
    assert store.history("c") == ["a" * 200, "c" * 200]
    add("d"), add("e", size=600)
    assert (len(store.history("c")), len(store.history("d"))) == (2, 1)
    for gone in "be":
        with pytest.raises(HttpError, match="not stored"):
            store.history(gone)
