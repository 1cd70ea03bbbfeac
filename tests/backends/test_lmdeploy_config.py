"""The changes to a config that lmdeploy needs."""

import json

import pytest
from launcher.backends.lmdeploy.config_overrides import hf_overrides
from support.commands import in_process
from support.models import write_model

from launcher.config import load_settings
from launcher.facts.gather import gather_facts

GEMMA_3 = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "sliding_window": 512}
LINEAR = {"rope_type": "linear", "factor": 8.0}
UNSCALED = {"rope_parameters": {"full_attention": {"factor": 1.0}}}


@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        ({"rope_scaling": None}, UNSCALED),
        ({"rope_parameters": {"full_attention": {"rope_type": "default"}}}, UNSCALED),
        ({"rope_scaling": LINEAR}, {}),
        ({"rope_parameters": {"full_attention": LINEAR}}, {}),
    ],
)
def test_a_gemma_3_without_scaled_positions_gets_a_factor_of_one(tmp_path, rope, expected):
    folder = write_model(tmp_path, **GEMMA_3, **rope)
    (model,) = gather_facts(str(folder), load_settings({"profile": "h100"}), to_run=False).models
    assert json.loads(hf_overrides(model, context=256) or "{}") == expected


def test_a_qwen3_next_as_it_is_published_is_refused(tmp_path):
    published = {
        "model_type": "qwen3_next",
        "architectures": ["Qwen3NextForCausalLM"],
        "full_attention_interval": 4,
    }
    plan = in_process(
        "plan", write_model(tmp_path, **published), "--backend", "lmdeploy", "--profile", "h100"
    )
    assert (plan["error"]["cause"], "layer_types" in plan["error"]["message"]) == (
        "architecture-unsupported",
        True,
    )
