"""conda-forge's llama.cpp speculates, and answers as it does without.

OLDER_LLAMA_SERVERS may name further builds to try, separated by colons.
"""

import os
from pathlib import Path

import pytest
from support.commands import Server
from support.miniatures import made_by

pytestmark = pytest.mark.slow

LINE = "one 😀 two three four five six seven eight nine ten, and so on.\n"
REPEATING = 3 * LINE + "one"
COUNTING = {"messages": [{"role": "user", "content": "Count."}, {"role": "assistant", "content": REPEATING}]}
COUNTING |= {"continue_final_message": True}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
REQUESTS = {
    "limited": {"prompt": REPEATING},
    "unlimited": {**COUNTING, "max_tokens": None, "stop": "so on"},
    "completion": {"prompt": REPEATING, "logprobs": 2},
    "stream": {"prompt": REPEATING, "logprobs": 2, "stream": True, "stop": "five seven"},
    "sampled": {"prompt": REPEATING, "logprobs": 0, "temperature": 0.5, "seed": 1},
    "chat": {**COUNTING, "logprobs": True, "top_logprobs": 2, "stream": True},
    "tools": {**COUNTING, "logprobs": True, "top_logprobs": 2, "stream": True, "tools": TOOLS},
}
OLDER = [Path(path) for path in os.environ.get("OLDER_LLAMA_SERVERS", "").split(":") if path]


def serving(program, model, *arguments):
    env = {"PATH": f"{program.parent}:{os.environ['PATH']}"}
    return Server(model, "--context", 512, "--force", *arguments, env=env)


def ask(server, fields):
    """The reply's text, its tokens with their alternatives, their log-probabilities, and the accepted guesses."""
    route = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    reply = server.request(route, {"temperature": 0, "max_tokens": 14, **fields})
    assert reply.status == 200, reply.text
    documents = reply.events[:-1] if fields.get("stream") else [reply.json]
    text, tokens, logprobs = "", [], []
    for choice in (choice for document in documents for choice in document["choices"]):
        text += choice.get("text") or choice.get("delta", choice.get("message", {})).get("content") or ""
        found = choice.get("logprobs") or {}
        for entry in found.get("content", ()):
            tokens += [each["token"] for each in (entry, *entry["top_logprobs"])]
            logprobs += [each["logprob"] for each in (entry, *entry["top_logprobs"])]
        for token, value, others in zip(
            *(found.get(key, ()) for key in ("tokens", "token_logprobs", "top_logprobs")), strict=True
        ):
            tokens += [token, *others]
            logprobs += [value, *others.values()]
    accepted = max(document.get("timings", {}).get("draft_n_accepted", 0) for document in documents)
    return text, tokens, logprobs, accepted


@pytest.fixture(scope="module", params=[None, *OLDER], ids=lambda path: str(path or "newest"))
def answers(request, ready_server, smollm_float32_gguf, tmp_path_factory):
    """Each request's answer without speculation, and with it."""
    template = tmp_path_factory.mktemp("template") / "tools.jinja"
    template.write_text(TEMPLATE)
    model = (smollm_float32_gguf, "--chat-template", template)
    found = {name: [] for name in REQUESTS}
    for flags in (["--no-speculation"], []):
        with serving(request.param or ready_server, *model, *flags) as server:
            for name, fields in REQUESTS.items():
                found[name].append(ask(server, fields))
    return found, request.param is None


@pytest.mark.parametrize("name", REQUESTS)
def test_the_lookup_changes_no_answer(answers, name):
    found, is_newest = answers
    (*plain, plain_logprobs, none), (*ours, logprobs, accepted) = found[name]
    assert (ours, none) == (plain, 0)
    assert logprobs == pytest.approx(plain_logprobs, abs=0.05)
    assert bool(logprobs) == ("logprobs" in REQUESTS[name])
    assert (accepted > 0) == (is_newest or name == "unlimited")


@pytest.mark.parametrize("method", ["heads", "draft"])
def test_heads_and_a_draft_model_guess(ready_server, engine_python, llama_server, smollm, method):
    (tree,) = llama_server.parents[2].glob("llamacpp-source-*/tree")
    folder = made_by("drafters.py", engine_python, smollm, str(tree), "heads", "unmerged")
    flags = ("--draft", folder / "tiny-F32.gguf", "--", "--spec-draft-p-min", 0) if method == "draft" else ()
    fields = {"prompt": "the red cat sees", "logprobs": 1, "ignore_eos": True}
    with serving(ready_server, folder, "--no-speculation") as server:
        *plain, plain_logprobs, _ = ask(server, fields)
    with serving(ready_server, folder, *flags) as server:
        *ours, logprobs, _ = ask(server, fields)
        timings = server.request("/v1/completions", {**fields, "temperature": 0, "max_tokens": 14}).json[
            "timings"
        ]
    assert (server.plan["speculation"]["methods"], timings["draft_n"] > 0) == (["draft"], True)
    assert ours == plain
    assert logprobs == pytest.approx(plain_logprobs, abs=0.02)
