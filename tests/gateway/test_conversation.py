"""Conversations are fitted to chat templates: to small ones of our own, and to llama.cpp's collection."""

import asyncio
import json
import os
import random
import re
from itertools import count, pairwise

import pytest
from support.commands import request
from support.playback import texts

from launcher.backend.api import PREFILL, Api, Request
from launcher.gateway.checks.conversation import MOST_CHECKED_MESSAGES, ConversationFitter
from launcher.gateway.checks.normalize import read_request
from launcher.gateway.upstream import Upstream
from launcher.models.answer_rules import AnswerRules
from launcher.models.templates.prompt import PromptTemplate, TemplateRefusal

HISTORIES = int(os.environ.get("HISTORIES", 12))  # for each template of the collection
UPSTREAM = Upstream("", "", "", "m", "engine", Api(), takes_images=False)
WORD = re.compile(r"word\d+x")
# As agents write them: not every tool or parameter has a description, or one plain type.
PARAMETERS = {
    "path": {"type": "string", "description": "A file."},
    "lines": {"type": "array", "items": {"type": "integer"}},
    "mode": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "read", "parameters": {"type": "object", "properties": PARAMETERS}},
    },
    {"type": "function", "function": {"name": "wait", "description": "Wait."}},
]
TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}"
SYSTEM_FIRST = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}" + TURNS
)
ALTERNATING = (
    "{% for m in messages if m.role != 'system' %}"
    "{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') else '' }}{% endfor %}"
) + SYSTEM_FIRST
WITHOUT_SYSTEM = "{% for m in messages if m.role != 'system' %}{{ m.role }}:{{ m.content }}|{% endfor %}"
FUSSY = (
    "{% for m in messages if m.role == 'assistant' and '<x>' in m.content %}{{ 1 / 0 }}{% endfor %}" + TURNS
)
CALL = {"id": "1", "function": {"name": "read", "arguments": '{"path": "a"}'}}


def turns(*lines):
    return [dict(zip(("role", "content"), line.split(":"), strict=True)) for line in lines]


def fitted(fitter, fields):
    return asyncio.run(fitter.fit(read_request(fields, "messages", UPSTREAM, False))).fields


@pytest.mark.parametrize(
    ("jinja", "messages", "prompt"),
    [
        (TURNS, turns("user:a", "user:b", "system:c"), "user:a|user:b|system:c|"),
        (SYSTEM_FIRST, turns("system:a", "developer:b", "user:c"), "system:a\n\nb|user:c|"),
        (
            SYSTEM_FIRST,
            turns("user:a", "assistant:b", "system:c", "user:d"),
            "user:a|assistant:b|user:c|user:d|",
        ),
        (ALTERNATING, turns("system:a", "user:b", "user:c", "system:d"), "system:a|user:b\n\nc\n\nd|"),
        (ALTERNATING, turns("assistant:a", "user:b"), "user:Begin.|assistant:a|user:b|"),
        (WITHOUT_SYSTEM, turns("system:a", "user:b"), "user:a|user:b|"),
        (FUSSY, turns("user:a", "assistant:<x>"), "user:User:\n\na\n\nAssistant:\n\n<x>|"),
        (
            TURNS,
            [*turns("user:a"), {"role": "assistant", "tool_calls": [CALL]}, *turns("tool:b")],
            'user:a|assistant:<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>|'
            "tool:b|",
        ),
    ],
)
def test_a_conversation_is_changed_only_as_far_as_its_template_needs(jinja, messages, prompt):
    template = PromptTemplate(jinja)
    fitter = ConversationFitter(template)
    for _ in range(2):  # The second time, the template's needs are known.
        assert template.render(fitted(fitter, {"messages": messages})) == prompt


def test_a_begun_answer_stays_last():
    template = PromptTemplate(ALTERNATING)
    fields = {"messages": turns("user:a", "user:b", "assistant:c"), **PREFILL}
    assert template.render(fitted(ConversationFitter(template), fields)) == "user:a\n\nb|assistant:c"


def test_a_conversation_too_long_to_check_is_fitted_too():
    template = PromptTemplate(ALTERNATING)
    messages = turns("user:a", "user:b", "assistant:c") * MOST_CHECKED_MESSAGES
    prompt = template.render(fitted(ConversationFitter(template), {"messages": messages}))
    assert prompt == "user:a\n\nb|assistant:c|" * MOST_CHECKED_MESSAGES


def history(chance):
    """A conversation that is mostly an agent's. Each text that must reach the model has a word of its own."""
    numbers = count()

    def text(role):
        word = f"word{next(numbers)}x"
        content = chance.choice([word] * 8 + [[{"type": "text", "text": word}], "", None])
        return {"role": role, "content": content}

    def exchange():
        ids = [chance.choice(["call_{}", "toolu_01{}abcdef", "{:09}"]).format(next(numbers)) for _ in "ab"]
        ids = ids[: chance.choice([1, 1, 2])]
        forms = ['{"path": "word%dx"}'] * 4 + ['{"path": "word%dx', '["word%dx"]']
        calls = [
            {"id": id, "function": {"name": "read", "arguments": chance.choice(forms) % next(numbers)}}
            for id in ids
        ]
        said = {"content": chance.choice([None, "", "Reading."]), "reasoning": chance.choice([None, "Hm."])}
        results = [{**text("tool"), "tool_call_id": id} for id in ids if chance.random() < 0.9]
        between = [{"role": "user", "content": f"word{next(numbers)}x"}] if chance.random() < 0.1 else []
        return [{"role": "assistant", "tool_calls": calls, **said}, *between, *results]

    messages = [text(chance.choice(["system", "developer"])) for _ in range(chance.choice([0, 1, 1, 2]))]
    messages += [text("user") for _ in range(chance.choice([0, 1, 1, 1, 2]))]
    for _ in range(chance.randrange(6)):
        role = chance.choice(["user", "user", "assistant", "assistant", "system", "function", "", "", ""])
        messages += [text(role)] if role else exchange()
    return [*messages, *chance.choice([[{"role": "user", "content": f"word{next(numbers)}x"}], exchange()])]


def words_in(template, fields):
    try:
        return set(WORD.findall(template.render(fields)))
    except TemplateRefusal:
        return None


def takes_a_question(template, tools):
    question = {"role": "user", "content": "word0x"}
    return words_in(template, {"messages": [question], "tools": tools}) == {"word0x"}


@pytest.fixture(scope="module")
def collection(llama_server):
    """Its templates for chats. The others read speech, or translate."""
    (folder,) = llama_server.parents[2].glob("llamacpp-source-*/tree/models/templates")
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    templates = {
        path.stem: PromptTemplate(path.read_text(), tokens) for path in sorted(folder.glob("*.jinja"))
    }
    return {name: it for name, it in templates.items() if "tts" not in name.lower()}


def tool_lists(template):
    """Without tools and with them, as far as the template renders a question at all."""
    parameters = {"type": "object", "properties": {"path": PARAMETERS["path"]}}
    simple = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": parameters}}]
    return [tools for tools, sample in ((None, None), (TOOLS, simple)) if takes_a_question(template, sample)]


@pytest.mark.slow
def test_every_template_of_the_collection_takes_every_history_whole(collection):
    faults = []
    kept = changed = 0
    for name, template in collection.items():
        fitter = ConversationFitter(template)
        chance = random.Random(name)
        for tools in tool_lists(template) * (HISTORIES // 2):
            fields = {"messages": history(chance), "tools": tools}
            words = set(WORD.findall(json.dumps(fields)))
            given = read_request(fields, "messages", UPSTREAM, False).fields
            result = fitted(fitter, fields)
            if words_in(template, result) != words:
                faults.append((name, "refused or dropped", fields))
            elif words_in(template, given) != words:
                changed += 1
            elif result != given:
                faults.append((name, "changed without need", fields))
            else:
                kept += 1
    assert not faults, ([fault[:2] for fault in faults], faults[0])
    assert min(kept, changed) > 2 * len(collection)


@pytest.mark.slow
def test_an_agents_turns_are_fitted_alike_as_its_history_grows(collection):
    """So the prefix cache holds. Only the last message may change, as the next is joined to it."""
    opening = turns("system:Rules.", "system:More rules.", "user:The folder.", "user:The task.")
    steps = []
    for step in range(3):
        calls = [{**CALL, "id": f"call_{step}{each}", "type": "function"} for each in "ab"]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "Text."} for call in calls]
        steps.append(
            [{"role": "assistant", "content": "", "tool_calls": calls}, *results, *turns("system:Note.")]
        )
    unstable = []
    for name, template in collection.items():
        fitter = ConversationFitter(template)
        for tools in tool_lists(template):
            forms = []
            for length in (1, 2, 3):
                messages = opening + [message for step in steps[:length] for message in step]
                asked = Request({"messages": messages, "tools": tools})
                forms.append(asyncio.run(fitter.fit(asked)).fields["messages"])
            if any(later[: len(form) - 1] != form[:-1] or len(form) < 3 for form, later in pairwise(forms)):
                unstable.append(name)
    assert unstable == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "template"),
    [
        *((name, "Qwen3.5-4B") for name in ("chat-mid-system", "claude-tool-reference")),
        *((name, "Qwen3.5-4B") for name in ("codex-custom-tool", "codex-namespace-tools")),
        ("roles-must-alternate", "mistralai-Ministral-3-14B-Reasoning-2512"),
    ],
)
def test_requests_that_real_agents_were_refused(shared, collection, rig, name, template):
    case = json.loads((shared / f"cases/requests/{name}.json").read_text())
    rig.add(Api(), rules=AnswerRules(collection[template]))
    for each in (case, *case.get("variants", ())):
        rig.engine.replies.append(texts("Yes."))
        assert request(rig.gateway.url + each["route"], each["body"]).status == 200
        prompt = collection[template].render(rig.engine.received[-1])
        assert ("<tools>" in prompt or "[AVAILABLE_TOOLS]" in prompt) == ("tools" in each["body"])
