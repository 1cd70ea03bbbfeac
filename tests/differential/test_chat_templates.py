"""The chat templates of llama.cpp's collection give both CPU engines the prompt that transformers gives.

A seeded sample runs by default. TEMPLATES='*' runs all, and with `-s` the manual's figures are printed.
"""

import os
import random
from collections import Counter

import pytest
from launcher.backends.llamacpp.install.source_tree import FOLDER
from support.commands import Server
from support.engines import HOME, OUT, WITH_ENGINES, checkpoint, in_torch

from launcher.backend import PromptTemplate
from launcher.backend.api import Request
from launcher.gateway.checks.conversation import takes_whole

SAMPLE = 5
# Each needs a way of its own: two parsers that change the prompt, and one whose replies are not plain text.
ALWAYS = ("openai-gpt-oss-120b", "google-gemma-4-31B-it", "Qwen-Qwen3-0.6B")
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Zürich, <b>say</b>"}},
    "required": ["city"],
}
FUNCTION = {"name": "weather", "description": "Today's weather", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Bern"}'},
}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


# Each has a question of its own, so that none finds another's prompt in the cache.
CHATS = {
    "system": {"messages": [{"role": "system", "content": " Be brief. "}, user("Steps:\n\n1. ")]},
    "turns": {"messages": [user("One?"), assistant(" Uno.\n"), user("Two?")]},
    "new turn": {"messages": [user("Three?"), assistant("Tres.")]},
    "continued": {"messages": [user("Four?"), assistant("It is")], "continue_final_message": True},
    "thought": {"messages": [user("Five?"), assistant("Cinco.", reasoning_content="Hm."), user("Six?")]},
    "no thinking": {"messages": [user("Seven?")], "chat_template_kwargs": {"enable_thinking": False}},
    "tools": {"messages": [user("Rain?")], "tools": TOOLS},
    "tool result": {
        "messages": [
            user("Snow?"),
            assistant("", tool_calls=[CALL], reasoning_content="Look it up."),
            {"role": "tool", "tool_call_id": CALL["id"], "name": "weather", "content": "No."},
        ],
        "tools": TOOLS,
    },
    "continued with tools": {
        "messages": [user("Hail?"), assistant("It is")],
        "tools": TOOLS,
        "continue_final_message": True,
    },
}


@pytest.fixture(scope="module")
def collection(llama_server):
    return HOME / "engines" / FOLDER / "tree/models/templates"


@pytest.fixture(scope="module")
def templates(collection):
    if pattern := os.environ.get("TEMPLATES"):
        return sorted(collection.glob(f"{pattern}.jinja"))
    paths = sorted(collection.glob("*.jinja"))
    return [collection / f"{name}.jinja" for name in ALWAYS] + random.Random(0).sample(paths, SAMPLE)


@pytest.fixture(scope="module")
def model(engine_python, smollm, collection):
    return checkpoint(engine_python, "make_model", smollm, OUT, "", collection, [2], tools="chat_tools.py")


@pytest.fixture(scope="module")
def expected(engine_python, model, templates):
    return in_torch(engine_python, "prompts", model, templates, CHATS, tools="chat_tools.py")


def report(engine, outcomes):
    kinds = (outcome.partition(":")[0] for outcome in outcomes.values())
    print(f"\n{engine}, {len({template for template, _ in outcomes})} templates:", Counter(kinds))
    wrong = [f"{key}: {outcome}" for key, outcome in outcomes.items() if outcome.startswith("wrong")]
    assert not wrong, "\n".join(wrong)
    assert "same" in outcomes.values()


def test_our_workers_prompts(expected):
    outcomes = {}
    for template, chats in expected.items():
        for name, tokens in chats.items():
            outcome = (
                "same" if tokens["worker"] == tokens["transformers"] else f"wrong: {tokens.get('error')}"
            )
            if tokens["transformers"] is None:
                outcome = "the template refuses"
            elif "no tool calls that this engine can read" in tokens.get("error", ""):
                outcome = "tools refused"
            outcomes[template, name] = outcome
    report("transformers", outcomes)


def outcome_on_llamacpp(server, template, chat, tokens):
    """The engine has read these very tokens if a completion of them finds them all in its cache."""
    options = {"max_tokens": 1, "logit_bias": {"260": 100}}
    reply = server.chat(**chat, **options)
    if reply.status == 400 and tokens is None:
        return "the template refuses"
    if reply.status == 400 and reply.json["error"]["param"] == "tools":
        return "tools refused"
    if reply.status != 200:
        return f"wrong: {reply.text}"
    shown = server.request("/tokenize", chat).json["tokens"]
    is_fitted = shown != tokens and not takes_whole(template, Request(chat))
    if is_fitted:  # The template would refuse the conversation, or drop a part of it.
        tokens = shown
    again = server.request("/v1/completions", {"prompt": [*tokens, 1], **options}).json
    counts = (reply.json["usage"]["prompt_tokens"], again["usage"]["prompt_tokens_details"]["cached_tokens"])
    if counts != (len(tokens), len(tokens)) or shown != tokens:
        return f"wrong: {len(tokens)} tokens, but it read and found {counts}"
    return "fitted" if is_fitted else "same"


def outcomes_on_llamacpp(gguf, templates, expected, env):
    outcomes = {}
    for path in templates:
        chats = expected[path.stem]
        arguments = (gguf, "--chat-template", path, "--force", "--concurrency", 1)
        if all(tokens["transformers"] is None for tokens in chats.values()):  # It is for speech, not chats.
            outcomes |= {(path.stem, name): "the template refuses" for name in CHATS}
            continue
        template = PromptTemplate(path.read_text(), {"bos_token": "", "eos_token": ""})
        try:
            with Server(*arguments, env=env) as server:
                for name, chat in CHATS.items():
                    tokens = chats[name]["transformers"]
                    outcomes[path.stem, name] = outcome_on_llamacpp(server, template, chat, tokens)
        except AssertionError as error:
            outcomes[path.stem, "start"] = f"wrong: {str(error).partition('Error ')[2]}"
    return outcomes


def test_llamacpps_prompts(as_gguf, model, templates, expected):
    report("llama.cpp", outcomes_on_llamacpp(as_gguf(model), templates, expected, WITH_ENGINES))


def test_conda_forges_prompts(as_gguf, model, templates, expected, ready_server):
    env = {"PATH": f"{ready_server.parent}:{os.environ['PATH']}"}
    outcomes = outcomes_on_llamacpp(as_gguf(model), templates, expected, env)
    for (template, name), outcome in outcomes.items():
        if name.startswith("continued") and "but it read" in outcome:  # as the manual says of this build
            outcomes[template, name] = "continued in the engine's own layout"
    report("conda-forge's llama.cpp", outcomes)
