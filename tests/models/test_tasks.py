"""A model's task and pooling, as transformers and sentence-transformers save them."""

import codecs
import json

import pytest
from support.models import BERT, write_embedder, write_model, write_reranker, write_safetensors

from launcher.config import Settings
from launcher.errors import StokerError
from launcher.facts.read_model import inspect_model
from launcher.models.pooling import Dense, Pooling

POOLING, INPUT, SETTINGS = (
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
DENSE = {"in_features": 64, "out_features": 16, "activation_function": "torch.nn.modules.linear.Identity"}
T5 = {"model_type": "t5", "is_encoder_decoder": True}


def inspect(folder, **settings):
    return inspect_model(str(folder), Settings(**settings))[0]


def refusal(folder, **settings):
    with pytest.raises(StokerError) as raised:
        inspect(folder, **settings)
    return raised.value


def with_dense(folder, config=DENSE, files=(), modules=("Pooling", "Dense", "Normalize")):
    write_embedder(folder, modules, {"2_Dense/config.json": config, **dict(files)})
    write_safetensors(folder / "2_Dense/model.safetensors", {"linear.weight": ("F32", [16, 64])})
    return folder


@pytest.mark.parametrize(
    ("config", "asked", "task", "modes", "has_cache"),
    [
        ({}, None, "generate", None, True),
        ({}, "embed", "embed", ("lasttoken",), True),
        ({"architectures": ["LlamaModel"]}, None, "embed", ("mean",), True),
        ({"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}, None, "rerank", (), True),
        (BERT, None, "embed", ("mean",), False),
        ({**BERT, "architectures": None}, None, "embed", ("mean",), False),
        ({"model_type": "mpnet", "architectures": ["MPNetForMaskedLM"]}, None, "embed", ("mean",), False),
        ({**BERT, "architectures": ["BertForTokenClassification"]}, "embed", "embed", ("mean",), False),
        ({**T5, "architectures": ["T5ForConditionalGeneration"]}, None, "generate", None, True),
        ({**T5, "architectures": ["T5EncoderModel"]}, None, "embed", ("mean",), False),
    ],
)
def test_the_task_of_a_bare_model(tmp_path, config, asked, task, modes, has_cache):
    model = inspect(write_model(tmp_path, **config), task=asked)
    assert (model.task, model.pooling and model.pooling.modes) == (task, modes)
    assert bool(model.shape.kv_bytes_per_token) == has_cache
    assert bool(model.chat_template) == (task == "generate")


def test_modules_make_a_decoder_an_embedder_unless_it_is_asked_to_generate(tmp_path):
    decoder = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
    write_embedder(tmp_path, files={POOLING: {"pooling_mode_lasttoken": True}}, **decoder)
    assert inspect(tmp_path).pooling == Pooling(("lasttoken",), normalize=True, dimensions=64)
    assert inspect(tmp_path, task="generate").pooling is None


@pytest.mark.parametrize(
    ("write", "asked", "own"),
    [
        (write_embedder, "generate", "embed"),
        (write_embedder, "rerank", "embed"),
        (write_model, "rerank", "generate"),
    ],
)
def test_an_impossible_task_is_refused(tmp_path, write, asked, own):
    error = refusal(write(tmp_path), task=asked)
    assert error.cause == "usage"
    assert f"Leave out --task, and it will {own}" in error.fix


@pytest.mark.parametrize(
    "pooling",
    [
        {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True, "include_prompt": False},
        {"pooling_mode": ["cls", "max"], "include_prompt": False},
    ],
)
def test_all_that_sentence_transformers_stores_is_read(tmp_path, pooling):
    files = {
        POOLING: pooling,
        INPUT: {"max_seq_length": 128, "do_lower_case": True},
        SETTINGS: {"prompts": {"query": "query: "}, "default_prompt_name": "query", "truncate_dim": 8},
    }
    model = inspect(with_dense(tmp_path, {**DENSE, "in_features": 128}, files))
    assert model.pooling == Pooling(
        ("cls", "max"),
        (Dense("2_Dense", 128, 16, "Identity"),),
        normalize=True,
        dimensions=8,
        prompts={"query": "query: "},
        default_prompt="query",
        includes_prompt=False,
        lower_case=True,
        is_truncated=True,
    )
    assert model.shape.context == 128
    assert {POOLING, "2_Dense/config.json", "2_Dense/model.safetensors", "modules.json"} < {
        *model.origin.files
    }


def test_byte_order_marks_and_letter_case_change_nothing(tmp_path):
    clean = inspect(with_dense(tmp_path / "clean"))
    folder = with_dense(tmp_path / "模型 1")
    for name, saved in (("modules.json", "Modules.JSON"), (POOLING, "1_Pooling/Config.json")):
        (folder / saved).write_bytes(codecs.BOM_UTF8 + (folder / name).read_bytes())
        (folder / name).unlink()
    (folder / "2_Dense").rename(folder / "2_dense")
    model = inspect(folder)
    assert (model.pooling, model.origin.files.keys()) == (clean.pooling, clean.origin.files.keys())
    assert set(model.origin.with_byte_order_mark) == {"modules.json", POOLING}


@pytest.mark.parametrize(
    ("files", "config", "context"),
    [
        ({}, {}, 512),
        ({INPUT: {"max_seq_length": 4096}}, {}, 512),
        ({"tokenizer_config.json": {"model_max_length": 256}}, {}, 256),
        ({"tokenizer_config.json": {"model_max_length": 10**30}}, {}, 512),
        ({}, {"model_type": "xlm-roberta", "max_position_embeddings": 514, "pad_token_id": 1}, 512),
    ],
)
def test_the_context_is_the_longest_input(tmp_path, files, config, context):
    assert inspect(write_embedder(tmp_path, files=files, **config)).shape.context == context


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({}, "Sigmoid"),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, "Identity"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}, "Identity"),
    ],
)
def test_a_reranker_has_its_own_activation(tmp_path, config, activation):
    assert inspect(write_reranker(tmp_path, **config)).pooling.activation == activation


@pytest.mark.parametrize(
    ("options", "cause", "said"),
    [
        ({"modules": ("Pooling", "Dense", "LayerNorm")}, "architecture-unsupported", "LayerNorm"),
        ({"modules": ("Pooling", "Normalize", "Dense")}, "architecture-unsupported", "after Normalize"),
        ({"modules": ("SpladePooling",)}, "architecture-unsupported", "no Pooling"),
        (
            {"files": {"modules.json": [{"path": "", "type": "own.Model"}]}},
            "architecture-unsupported",
            "own.Model",
        ),
        ({"files": {"modules.json": {}}}, "config-invalid", "modules.json"),
        ({"files": {POOLING: {"pooling_mode": "median"}}}, "architecture-unsupported", "median"),
        ({"files": {SETTINGS: {"model_type": "SparseEncoder"}}}, "architecture-unsupported", "SparseEncoder"),
        ({"files": {SETTINGS: {"default_prompt_name": "query"}}}, "config-invalid", "'query'"),
        (
            {"files": {INPUT: {"modality_config": {"message": {}}}}},
            "architecture-unsupported",
            "chat template",
        ),
        ({"files": {INPUT: {"max_seq_length": "long"}}}, "config-invalid", "max_seq_length"),
        ({"config": {**DENSE, "in_features": 32}}, "config-invalid", "gives 64"),
        ({"config": {**DENSE, "use_residual": True}}, "architecture-unsupported", "residual"),
        ({"config": {**DENSE, "activation_function": "own.Tanh"}}, "architecture-unsupported", "own.Tanh"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, options, cause, said):
    error = refusal(with_dense(tmp_path, **options))
    assert (error.cause, said in error.message) == (cause, True), error.message


@pytest.mark.parametrize("name", [POOLING, "2_Dense/model.safetensors"])
def test_a_missing_file_of_a_module_is_named(tmp_path, name):
    (with_dense(tmp_path) / name).unlink()
    error = refusal(tmp_path)
    assert (error.cause, name in error.message) == ("weights-missing", True)


def test_a_module_cannot_name_files_outside_the_model(tmp_path):
    write_embedder(tmp_path / "other")
    listed = json.loads((tmp_path / "other/modules.json").read_text())
    listed[1]["path"] = "../other/1_Pooling"
    assert (
        refusal(write_embedder(tmp_path / "model", files={"modules.json": listed})).cause == "weights-missing"
    )
