"""Plans for models that embed or rerank, and for encoder-decoders."""

from dataclasses import replace

import pytest
from support.models import EIGHT_B, write_embedder, write_model, write_reranker

from launcher import StokerError
from launcher.config import Settings
from launcher.facts.gather import gather_facts
from launcher.planning.planner import make_plan
from launcher.units import GIB, MIB

BASE = {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
T5 = {"model_type": "t5", "is_encoder_decoder": True}


def facts(folder, profile, backend="transformers", **options):
    return gather_facts(str(folder), Settings(profile=profile, backend=backend, **options), to_run=False)


def plan(*arguments, **options):
    return make_plan(facts(*arguments, **options))


@pytest.mark.parametrize("write", [write_embedder, write_reranker])
def test_a_small_model_leaves_a_large_card_alone(home, tmp_path, write):
    made = plan(write(tmp_path, **BASE), "h100")
    assert (made.setup.batch_tokens, made.setup.concurrency, made.memory.kv_cache) == (16384, 64, 0)
    assert made.memory.total < 2 * GIB
    assert (made.speed, made.setup.speculation.methods, made.recipe.template) == (None, (), None)


@pytest.mark.parametrize(
    ("config", "profile", "options", "dtype"),
    [
        ({}, "h100", {}, "float16"),
        ({}, "h100", {"strict": True}, "float32"),
        ({}, "gtx-1080", {}, "float32"),
        ({**T5, "architectures": ["T5EncoderModel"]}, "h100", {}, "float32"),
        ({"torch_dtype": "bfloat16"}, "h100", {}, "bfloat16"),
        ({"torch_dtype": "float16"}, "cpu-16gb", {}, "float32"),
        ({"torch_dtype": "float16"}, "cpu-16gb", {"dtype": "float16"}, "float16"),
    ],
)
def test_the_dtype_is_the_one_that_computes_fastest(home, tmp_path, config, profile, options, dtype):
    made = plan(write_embedder(tmp_path, **config), profile, **options)
    assert made.setup.dtype == dtype
    is_listed = any(change.what == "dtype" and change.why for change in made.changes)
    assert is_listed == (dtype != made.model.weights.dtype)


def test_the_batch_shrinks_to_the_memory_before_anything_else(home, tmp_path):
    given = facts(write_embedder(tmp_path, model_type="mpnet", **BASE), "l4")
    roomy = make_plan(given)
    card = replace(given.machine.accelerators[0], memory_free=roomy.memory.total - 100 * MIB)
    tight = make_plan(replace(given, machine=replace(given.machine, accelerators=(card,))))
    assert 0 < tight.setup.batch_tokens < roomy.setup.batch_tokens
    assert (tight.setup.device.kind, tight.compromise) == ("cuda", 0)
    assert tight.memory.total <= card.memory_free


def test_a_generator_that_embeds_keeps_no_cache_and_says_how_it_pools(home, tmp_path):
    made = plan(write_model(tmp_path, **EIGHT_B), "h100", task="embed")
    assert made.memory.kv_cache == 0
    assert ("pooling", "lasttoken") in [(change.what, change.after) for change in made.changes]


@pytest.mark.parametrize("options", [{"cache_tokens": 256}, {"cache_bits": 8}])
def test_settings_of_a_cache_are_refused(home, tmp_path, options):
    with pytest.raises(StokerError, match="is for models that generate"):
        plan(write_embedder(tmp_path), "h100", **options)


def test_only_transformers_runs_an_encoder_decoder(home, tmp_path):
    made = plan(write_model(tmp_path, architectures=["T5ForConditionalGeneration"], **T5), "h100", None)
    reasons = {each.backend: each.why for each in made.rejected if not each.for_other_devices}
    assert (made.backend_name, made.fallbacks) == ("transformers", ())
    assert {"vllm", "llamacpp"} <= reasons.keys()
    assert all("does not support encoder-decoder models" in why for why in reasons.values())
