"""A conversion keeps the model: the plan carries a key over, limits the context, or takes another engine."""

import json
from itertools import pairwise

import pytest
from support.commands import in_process
from support.models import EIGHT_B, write_gguf, write_model
from support.real_shapes import REAL_SHAPES

from launcher.models.families import FAMILIES

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 64, "long_factor": [2.0] * 64}
PHI_128K = {"rope_scaling": LONG_ROPE, "original_max_position_embeddings": 4096}
GEMMA = {"head_dim": 256, "num_hidden_layers": 12}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 4096, "max_window_layers": 2}


def model_of(folder, model_type, **keys):
    return write_model(
        folder,
        **{**EIGHT_B, "model_type": model_type, "architectures": [FAMILIES[model_type]["text"]], **keys},
    )


def plan(model, *flags, profile="cpu-16gb"):
    return in_process("plan", model, "--profile", profile, "--backend", "llamacpp", *flags)


def change(made, what):
    return next((each for each in made["changes"] if each["what"] == what), None)


@pytest.mark.parametrize(
    ("model_type", "keys", "named"),
    [
        ("llama", {"hidden_act": "gelu"}, 'hidden_act "gelu"'),
        ("llama", {"hidden_act": "mish"}, 'hidden_act "mish"'),
        ("llama", {"is_causal": False}, "is_causal false"),
        ("llama", {"rope_scaling": {**YARN, "truncate": False}}, "truncate false"),
        ("llama", {"rope_parameters": {"rope_type": "proportional"}}, 'rope_type "proportional"'),
        ("qwen2", {"rope_scaling": {"type": "llama3", "factor": 8.0}}, 'rope_type "llama3"'),
        ("qwen2", {**QWEN_WINDOW, "sliding_window": 16}, "sliding_window 16"),
        ("qwen3", {"attention_bias": True}, "attention_bias true"),
        ("qwen3_moe", {}, "norm_topk_prob false"),
        ("gemma2", {**GEMMA, "query_pre_attn_scalar": 144}, "query_pre_attn_scalar 144"),
        ("gemma2", {**GEMMA, "num_hidden_layers": 46}, "query_pre_attn_scalar 256"),
        ("gemma2", {**GEMMA, "attn_logit_softcapping": None}, "attn_logit_softcapping null"),
        ("gemma3_text", {**GEMMA, "layer_types": ["sliding_attention", "full_attention"] * 6}, "layer_types"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx true"),
        (
            "phi3",
            {**PHI_128K, "rope_scaling": {**LONG_ROPE, "attention_factor": 1.0}},
            "attention_factor 1.0",
        ),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 16}, "sliding_window 16"),
        ("bamba", {}, "computes BambaForCausalLM differently"),
    ],
)
def test_a_key_that_would_be_lost_is_refused_by_name(tmp_path, model_type, keys, named):
    model = model_of(tmp_path, model_type, **keys)
    error = plan(model, profile="h100")["error"]
    assert (error["cause"], named in error["message"]) == ("architecture-unsupported", True)
    assert "--backend" not in error["commands"][0]
    assert in_process("plan", model, "--profile", "h100")["backend"] != "llamacpp"
    assert plan(model, "--force", profile="h100")["backend"] == "llamacpp"


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("llama", {"hidden_act": "swish", "attention_bias": True, "head_dim": 64, "sliding_window": 16}),
        ("llama", {"rope_scaling": {**YARN, "beta_fast": 32, "truncate": True}, "is_causal": None}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {**QWEN_WINDOW, "use_sliding_window": False, "head_dim": 128}),
        ("qwen2", {**QWEN_WINDOW, "sliding_window": 131072}),
        ("gemma2", {**GEMMA, "num_hidden_layers": 46, "query_pre_attn_scalar": 128}),
        ("gemma3_text", {**GEMMA, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("phi3", {**PHI_128K, "rope_scaling": {**LONG_ROPE, "long_factor": [1.0] * 64}}),
    ],
)
def test_a_key_that_is_kept_changes_nothing(tmp_path, model_type, keys):
    made = plan(model_of(tmp_path, model_type, **keys), profile="h100")
    assert (made["context"], change(made, "weights")["to"]) == (32768, "GGUF BF16")


@pytest.mark.parametrize(
    ("model_type", "keys", "named"),
    [
        ("qwen2", QWEN_WINDOW, "sliding_window 4096"),
        ("starcoder2", {"sliding_window": 4096}, "sliding_window 4096"),
        ("mistral", {}, "sliding_window 4096"),  # on conda-forge's build
        ("phi3", PHI_128K, 'rope_type "longrope"'),
    ],
)
def test_the_context_ends_where_the_engines_would_part(tmp_path, model_type, keys, named):
    model = model_of(tmp_path, model_type, **keys)
    made = plan(model, profile="rtx-3090")
    assert (made["context"], named in change(made, "context")["why"]) == (4096, True)
    assert in_process("plan", model, "--profile", "h100")["context"] == 32768
    assert plan(model, "--context", 4096, profile="rtx-3090")["context"] == 4096


def test_a_longer_context_is_refused_with_a_command_that_works(tmp_path):
    error = plan(model_of(tmp_path, "qwen2", **QWEN_WINDOW), "--context", 4097, profile="h100")["error"]
    assert (error["cause"], "sliding_window 4096" in error["message"]) == ("context-too-long", True)
    assert "--context" not in error["commands"][0]


def test_long_rope_gets_no_cache_that_would_switch_its_factors(tmp_path):
    made = plan(model_of(tmp_path, "phi3", **PHI_128K), profile="h100")
    assert dict(pairwise(made["command"]))["--ctx-size"] == "4096"


@pytest.mark.parametrize(
    ("model_type", "keys", "carried"),
    [
        ("mistral", {"sliding_window": 4096}, "sliding_window"),
        ("llama", {"rope_scaling": {**YARN, "attention_factor": 1.0}}, "attention_factor"),
        ("gemma2", {**GEMMA, "rope_theta": 5e5}, "rope_theta"),
    ],
)
def test_a_copy_that_lost_a_key_is_not_used_again(tmp_path, model_type, keys, carried):
    """The result's name is part of the prepared copy's key."""
    made = plan(model_of(tmp_path, model_type, **keys), "--context", 8192, profile="h100")
    assert change(made, "weights")["to"] == f"GGUF BF16 with {carried}"


def test_yarns_ramp_is_given_as_flags(tmp_path):
    converted = model_of(tmp_path / "model", "llama", rope_scaling={**YARN, "beta_fast": 4.0})
    header = {"rope.scaling.type": "yarn", "rope.scaling.yarn_beta_fast": 4.0}
    for model in (converted, write_gguf(tmp_path / "model.gguf", 1, **header)):
        assert dict(pairwise(plan(model, profile="h100")["command"]))["--yarn-beta-fast"] == "4.0"


def test_published_configs_keep_llamacpp_and_their_context(shared, tmp_path):
    configs = {path.stem: json.loads(path.read_text()) for path in shared.glob("cases/configs/*.json")}
    compared = 0
    for name, config in (configs | REAL_SHAPES).items():
        model = write_model(tmp_path / name)
        (model / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 2}))
        made = plan(model, "--trust-remote-code", profile="h100")
        assert "does not follow" not in json.dumps(made), name
        compared += "error" not in made
    assert compared >= 12
