"""Request bodies that are wrong in every way that we can think of."""

import json

from hypothesis import strategies as st

from support.commands import QUESTION

FIELDS = """messages prompt inputs parameters stream stream_options stop n temperature top_p top_k min_p seed logprobs
top_logprobs logit_bias tools tool_choice response_format echo presence_penalty frequency_penalty repetition_penalty
details do_sample chat_template_kwargs model structured_outputs guided_json guided_choice grammar reasoning_effort
input instructions text reasoning previous_response_id include system thinking output_config stop_sequences tokens""".split()
KEYS = [
    "role",
    "content",
    "type",
    "text",
    "image_url",
    "url",
    "function",
    "name",
    "tool_calls",
    "arguments",
    "5",
    "format",
    "choice",
    "json",
    "effort",
    "source",
]
WORDS = [
    "user",
    "assistant",
    "tool",
    "text",
    "image_url",
    "function",
    "auto",
    "required",
    "json_schema",
    "system",
    "image",
    "data:,x",
    "",
    "\ud800",
    "\x00",
]

scalars = st.sampled_from([None, True, False, 0, 1, 2, -1, 10**30, 0.5, 1e-40, 1e308, float("nan"), *WORDS])
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=8,
)
changes = st.dictionaries(st.sampled_from(FIELDS), values, max_size=2)
messages = st.lists(
    st.builds(
        lambda more: {**QUESTION[0], **more}, st.dictionaries(st.sampled_from(KEYS), values, max_size=2)
    ),
    min_size=1,
    max_size=2,
)


@st.composite
def malformed_requests(draw):
    route, valid = draw(
        st.sampled_from(
            [
                ("/v1/chat/completions", {"messages": QUESTION, "max_tokens": 1}),
                ("/v1/chat/completions", {"messages": draw(messages), "max_tokens": 1}),
                ("/v1/messages", {"messages": draw(st.just(QUESTION) | messages), "max_tokens": 1}),
                ("/v1/responses", {"input": draw(st.just(QUESTION) | messages), "max_output_tokens": 1}),
                (draw(st.sampled_from(["/tokenize", "/detokenize"])), {"prompt": "Hi", "tokens": [5]}),
                ("/v1/completions", {"prompt": "Hi", "max_tokens": 1}),
                ("/", {"inputs": "Hi", "parameters": {**draw(changes), "max_new_tokens": 1}}),
            ]
        )
    )
    whole = json.dumps({**valid, **draw(changes)}).encode()
    forms = [st.just(whole)] * 6 + [
        st.integers(0, len(whole)).map(lambda cut: whole[:cut]),
        st.binary(max_size=20),
    ]
    return route, draw(draw(st.sampled_from(forms)))
