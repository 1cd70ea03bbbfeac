"""Planning adapters from headers alone. test_merging.py has those that the real peft made."""

import json

import pytest
from support.commands import in_process, run, succeed
from support.hub import COMMIT
from support.models import SEVEN_B, write_adapter, write_gguf, write_model

from launcher.config import load_settings
from launcher.errors import StokerError
from launcher.facts.read_model import inspect_model
from launcher.units import GIB, MIB

pytestmark = pytest.mark.usefixtures("home")


def inspect(folder, **flags):
    return inspect_model(str(folder), load_settings(flags))[0]


def refusal(folder, **flags):
    with pytest.raises(StokerError) as raised:
        inspect(folder, **flags)
    return raised.value.cause, f"{raised.value.message} {raised.value.fix}"


@pytest.mark.slow
def test_a_hub_adapter_is_planned_without_its_weights_or_those_of_its_base(hub, tmp_path):
    hub.repos["org/base"] = write_model(tmp_path / "base", **SEVEN_B)
    hub.repos["me/tuned"] = write_adapter(tmp_path / "tuned", "org/base", 32, 4096)
    plan = succeed("plan", "me/tuned", "--profile", "a10", "--backend", "transformers", env=hub.env)
    assert plan["model"]["name"] == "me/tuned"
    assert plan["model"]["adapter"] == {"method": "LoRA", "base": "org/base", "base_revision": COMMIT}
    assert f"merged into org/base at {COMMIT[:12]}" in [change["to"] for change in plan["changes"]]
    assert plan["download_bytes"] == sum(path.stat().st_size for path in tmp_path.glob("[bt]*/*"))
    assert plan["conversion"]["disk"] == plan["model"]["weight_bytes"] > 12 * GIB
    assert any("peft" in install["what"] for install in plan["install"])
    assert hub.bytes_sent < MIB
    error = run("plan", "me/tuned", "--base-revision", "v9", "--json", env=hub.env).error
    assert "--base-revision" in error["fix"]


def test_the_adapters_tokenizer_and_settings_replace_the_bases_whole(tmp_path):
    base = write_model(tmp_path / "base")
    for name, text in {
        "vocab.json": "{}",
        "chat_template.jinja": "base {{ messages }}",
        "LICENSE": "",
    }.items():
        (base / name).write_text(text)
    adapter = write_adapter(tmp_path / "adapter", base)
    assert inspect(adapter).chat_template == "base {{ messages }}"
    brought = {"Tokenizer.json": {}, "generation_config.json": {}, "config.json": {"quantization_config": {}}}
    for name, content in (
        brought | {"tokenizer_config.json": {"chat_template": "own {{ messages }}"}}
    ).items():
        (adapter / name).write_text(json.dumps(content), encoding="utf-8-sig")
    model = inspect(adapter)
    assert model.chat_template == "own {{ messages }}"
    assert {name: origin.name for name, origin in model.origin_by_file.items()} == {
        **dict.fromkeys(("config.json", "model.safetensors", "LICENSE"), "base"),
        **dict.fromkeys(("tokenizer.json", "tokenizer_config.json", "generation_config.json"), "adapter"),
    }
    (base / "chat_template.jinja").unlink()
    (adapter / "tokenizer_config.json").write_text("{}")
    assert inspect(adapter).given_template.jinja == "{{ messages }}"
    for name in ("tokenizer_config.json", "Tokenizer.json"):
        (adapter / name).unlink()
    (adapter / "chat_template.jinja").write_text("file {{ messages }}")
    assert inspect(adapter).given_template.jinja == "file {{ messages }}"


def test_a_saved_embedding_sets_the_vocabulary_and_the_size(tiny, tmp_path):
    saved = {"saved": {"model.embed_tokens.weight": [110, 64]}, "modules_to_save": ["embed_tokens"]}
    adapter = write_adapter(tmp_path / "adapter", tiny, **saved)
    plan = in_process("plan", adapter, "--profile", "a10")
    assert plan["model"]["parameters"] == inspect(tiny).weights.parameters + (10 + 110) * 64
    changes = {change["what"]: change["to"] for change in plan["changes"]}
    assert (changes["vocab_size"], changes["tie_word_embeddings"]) == (110, False)


@pytest.mark.parametrize(
    ("changes", "cause", "said"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "adapter-unsupported", "cannot be merged"),
        ({"peft_type": "VERA"}, "adapter-unsupported", "merge_and_unload"),
        ({"alora_invocation_tokens": [5]}, "adapter-unsupported", "only after certain tokens"),
        ({"task_type": "SEQ_CLS"}, "adapter-unsupported", "adds a head"),
        ({"hidden": 32}, "base-mismatch", "has 256 x 64 values, and the adapter is for 128 x 32"),
        ({"layers": 3}, "base-mismatch", "no model.layers.2.attention.weight"),
        ({"layers": 1}, "base-mismatch", "2 layers, and the adapter fewer"),
        ({"layers": 0}, "weights-corrupt", "ZeRO-3"),
        ({"base_model_name_or_path": None}, "model-not-found", "--base MODEL"),
        ({"base_model_name_or_path": "/trainer/llama"}, "model-not-found", "--base MODEL"),
        (
            {"base_model_name_or_path": "D:\\models--org--llama\\snapshots"},
            "model-not-found",
            "--base org/llama",
        ),
        ({"modules_to_save": 5, "saved": {"embed_tokens.weight": [100, 64]}}, "config-invalid", "wrong kind"),
    ],
)
def test_what_cannot_be_merged_is_refused_in_the_plan(tiny, tmp_path, changes, cause, said):
    found, text = refusal(write_adapter(tmp_path / "adapter", tiny, **changes))
    assert (found, said in text) == (cause, True), text


def test_base_replaces_the_named_one_and_must_be_a_plain_whole_model(tiny, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", "/trainer/llama")
    assert inspect(adapter, base=tiny).adapter.base.folder == tiny
    awq = write_model(tmp_path / "awq", quantization_config={"quant_method": "awq", "bits": 4})
    (awq / "README.md").write_text("---\nbase_model: org/original\n---")
    for base, said in {
        awq: f"serve {adapter} --base org/original",
        adapter: "an adapter itself",
        write_gguf(tmp_path / "model.gguf", 0.001): "GGUF",
    }.items():
        cause, text = refusal(adapter, base=base)
        assert (cause, said in text) == ("base-mismatch", True), text
    assert refusal(tiny, base=tiny)[0] == "usage"


def test_a_whole_model_that_kept_an_adapters_files_is_served_as_it_is(tmp_path):
    assert inspect(write_adapter(write_model(tmp_path / "merged"), "/trainer/llama")).adapter is None
