"""Files that do not belong together are refused by the plan, and what only looks odd is not."""

import json

import pytest
from support.commands import in_process, run, scripted
from support.models import TINY, tensors_of, write_model, write_safetensors

from launcher.models.templates.rendering import why_not_rendered

USEFUL = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 1000}  # too large for a test model


def refusal(folder, *flags):
    return in_process("plan", folder, "--profile", "l4", *flags).get("error")


def with_tensors(folder, *names, **config):
    write_model(folder, **config)
    write_safetensors(folder / "model.safetensors", tensors_of(TINY) | dict.fromkeys(names, ("F32", [4, 4])))
    return folder


def with_tokenizer(folder, size, special, declared=None, **config):
    write_model(folder, **{**USEFUL, **config})
    added = [{"id": id, "content": token} for id, token in special.items()]
    vocabulary = {special.get(id, f"t{id}"): id for id in range(size)}
    (folder / "tokenizer.json").write_text(
        json.dumps({"added_tokens": added, "model": {"vocab": vocabulary}})
    )
    entries = {id: {"content": token} for id, token in (declared or special).items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": entries}))
    return folder


def test_layers_that_the_config_does_not_use(tmp_path):
    error = refusal(with_tensors(tmp_path, num_hidden_layers=1))
    assert (error["cause"], "2 layers" in error["message"]) == ("config-invalid", True)
    assert refusal(tmp_path, "--force") is None


@pytest.mark.parametrize(
    ("names", "config"),
    [
        (["layers.2.mlp.weight"], {"num_nextn_predict_layers": 1}),
        (["layers.2.mlp.weight", "layers.2.eh_proj.weight"], {}),
        (["mtp.layers.5.mlp.weight"], {}),
        (["vision_tower.encoder.layers.26.mlp.weight"], {}),
        (["adapter.blocks.7.weight"], {}),
    ],
)
def test_prediction_heads_and_other_stacks_are_not_unused_layers(tmp_path, names, config):
    assert refusal(with_tensors(tmp_path, *names, **config)) is None


@pytest.mark.parametrize(
    ("size", "special", "declared", "end", "words"),
    [
        (1200, {7: "END"}, None, 7, "ids go up to 1199"),
        (1000, {9: "END"}, None, 7, "token 7, which in tokenizer.json is 't7'"),
        (500, {9: "END"}, None, 900, "is absent"),
        (500, {9: "END"}, None, 2, "token 2"),
        (1000, {7: "END"}, {7: "END", 8: "USER"}, 7, "'USER' as token 8"),
    ],
)
def test_another_models_tokenizer(tmp_path, size, special, declared, end, words):
    error = refusal(with_tokenizer(tmp_path, size, special, declared, eos_token_id=end))
    assert (error["cause"], words in error["message"]) == ("tokenizer-broken", True)


@pytest.mark.parametrize(
    ("size", "special", "config"),
    [
        (1001, {7: "END", 1000: "PAD"}, {"eos_token_id": 7}),  # added, and never given a row
        (800, {7: "END"}, {"eos_token_id": [3, 7]}),  # a padded embedding
        (1000, {7: "END"}, {"eos_token_id": 2}),  # the library's default
        (1000, {7: "END"}, {"eos_token_id": 98, "hidden_size": 64}),  # a test model
        (2, {}, {"eos_token_id": 900}),  # a placeholder
    ],
)
def test_tokenizers_of_working_models(tmp_path, size, special, config):
    assert refusal(with_tokenizer(tmp_path, size, special, **config)) is None


@pytest.mark.slow
def test_a_wrong_tokenizer_on_the_hub_is_refused_before_the_weights_are_fetched(hub, home, tmp_path):
    hub.repos["org/mixed"] = with_tokenizer(tmp_path / "mixed", 1200, {})
    error = run("org/mixed", "--port", "0", "--json", env=hub.env | scripted()).error
    assert (error["cause"], "model.safetensors" in hub.downloaded) == ("tokenizer-broken", False)


@pytest.mark.parametrize("template", ["{{ raise_exception('No') }}", "{% if %}", "{{ a.b.c }}"])
def test_a_template_that_cannot_render_a_message(tmp_path, template):
    assert refusal(write_model(tmp_path, chat_template=template))["cause"] == "tokenizer-broken"


def test_a_template_that_leaves_the_message_out_is_refused_unless_all_is_a_placeholder(tmp_path):
    (with_tokenizer(tmp_path / "real", 1000, {}) / "chat_template.jinja").write_text("Hello")
    assert refusal(tmp_path / "real")["cause"] == "tokenizer-broken"
    assert refusal(write_model(tmp_path / "hollow", chat_template="Hello")) is None


def test_only_the_default_of_several_templates_must_render(tmp_path):
    named = [
        {"name": "rag", "template": "{{ documents[0].text }}"},
        {"name": "default", "template": "{{ messages }}"},
    ]
    assert refusal(write_model(tmp_path, chat_template=named)) is None


@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token + messages[0].content + eos_token }}{{ strftime_now('%Y') }}",
        "{% for part in messages[0].content %}{{ part.text }}{% break %}{% endfor %}",
        "{%- generation -%}{{ messages | tojson(ensure_ascii=False) }}{% endgeneration %}",
    ],
)
def test_a_template_gets_what_transformers_offers(template):
    assert why_not_rendered(template) is None


def test_a_template_cannot_reach_python():
    assert "unsafe" in why_not_rendered("{{ raise_exception.__globals__.keys() }}{{ messages }}")
