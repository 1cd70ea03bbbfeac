"""What is read from a model's files about its answers."""

import json

import pytest
from support.models import write_model

from launcher.config import load_settings
from launcher.facts.read_model import inspect_model
from launcher.models.answer_rules import NEUTRAL_SAMPLING, read_answer_rules

MARKERS = ["<eos>", "<end>", "<user>", "<bot>", "<return>", "</answer>", "<|call|>"]
IN_TURNS = (
    "{%% for m in messages %%}<{{ 'user' if m.role == 'user' else 'bot' }}>{{ m.content }}%s{%% endfor %%}"
)


def rules_of(
    folder, template=IN_TURNS % "<end>", markers=MARKERS, generation=None, encoding="utf-8", **config
):
    write_model(folder, template, **{"eos_token_id": 0, **config})
    added = [{"id": id, "content": text} for id, text in enumerate(markers)]
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": added}), encoding)
    (folder / "generation_config.json").write_text(json.dumps(generation or {}), encoding)
    return read_answer_rules(inspect_model(str(folder), load_settings({}))[0])


@pytest.mark.parametrize(
    ("template", "ends"),
    [
        (IN_TURNS % "<end>\n", ["<end>"]),
        (IN_TURNS % "<end>" + "{{ '' if add_generation_prompt else '<eos>' }}", ["<end>"]),  # as Phi-3
        (IN_TURNS % "", ["<user>"]),  # as GLM
        (
            IN_TURNS % "{{ '<return>' if loop.last else '<end>' }}{# <|call|> #}",
            ["<return>", "<|call|>"],
        ),  # as gpt-oss
        (IN_TURNS % "</answer><eos>", []),  # as Hunyuan
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", []),
    ],
)
def test_the_token_that_ends_the_templates_turn_ends_a_reply(tmp_path, template, ends):
    assert list(rules_of(tmp_path, template).end_tokens.values()) == ["<eos>", *ends]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_end_tokens_of_every_file_count(tmp_path, encoding):
    generation = {"eos_token_id": [4, 50, None, -1, 10**9, "2"]}
    rules = rules_of(tmp_path, generation=generation, eos_token_id=[0, 3], encoding=encoding)
    assert rules.end_tokens == {0: "<eos>", 1: "<end>", 3: "<bot>", 4: "<return>", 50: ""}


@pytest.mark.parametrize(
    ("stated", "changes"),
    [
        ({"temperature": 0.6, "top_k": 20.0, "do_sample": True}, {"temperature": 0.6, "top_k": 20}),
        ({"temperature": 0.6, "do_sample": False}, {"temperature": 0}),
        ({"temperature": "warm", "top_k": -1, "top_p": 0, "min_p": None, "repetition_penalty": 0}, {}),
    ],
)
def test_sampling_defaults_are_the_models_or_change_nothing(tmp_path, stated, changes):
    assert rules_of(tmp_path, generation=stated).sampling == NEUTRAL_SAMPLING | changes


@pytest.mark.parametrize(
    ("markers", "prompt"),
    [
        (
            ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|file_sep|>", "<|repo_name|>"],
            "<|repo_name|>project\n<|file_sep|>a.py\nx = 1\n<|file_sep|>current\n<|fim_prefix|>A<|fim_suffix|>B<|fim_middle|>",
        ),
        (["[PREFIX]", "[MIDDLE]", "[SUFFIX]"], "x = 1\n\n\n[SUFFIX]B[PREFIX]A"),
    ],
)
def test_a_gap_is_laid_out_in_the_models_own_order(tmp_path, markers, prompt):
    assert rules_of(tmp_path, markers=markers).infill.prompt("A", "B", {"a.py": "x = 1\n"}) == prompt


def test_two_of_the_three_tokens_do_not_fill_a_gap(tmp_path):
    assert rules_of(tmp_path, markers=["<fim_prefix>", "<fim_suffix>"]).infill is None
