"""A tiny random model of any architecture that transformers knows. It runs in the engine's Python."""

import copy
import dataclasses
import json
import zlib
from pathlib import Path

import torch
import transformers
from recipes import RECIPES, SIZES, TOWER_SIZES, VARIANTS, VOCABULARY
from transformers import CONFIG_MAPPING

ROOT = Path(__file__).parents[3]
FAMILIES = json.loads((ROOT / "launcher/models/architectures.json").read_text())
TOKEN_IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
MOST_PARAMETERS = 10**8
_checked_types = set()


def architectures():
    """The language models that the converter takes: each one's model type, and that of the model around it."""
    convertible = set((ROOT / "backends/architectures/llamacpp.txt").read_text().split())
    found = {}
    for name, family in FAMILIES.items():
        if family.get("text") in convertible and "text_config" not in CONFIG_MAPPING[name].sub_configs:
            found[name] = name
    for name, family in FAMILIES.items():
        if family.get("vision") in convertible and "text_type" in family:
            found.setdefault(family["text_type"], name)
    found |= {"chameleon": "chameleon", "mistral4": "mistral3", "phimoe": "phimoe"}
    del found["gpt-sw3"]  # another name for GPT-2
    found |= {name: name.partition("@")[0] for name in RECIPES if "@" in name}
    return dict(sorted(found.items()))


def defaults_of(config_class):
    fields = dataclasses.fields(config_class)
    return {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}


def text_config(name, vocabulary=VOCABULARY):
    """The language model's config.json: small sizes, and the class's defaults for all else."""
    name, *variants = name.split("+")
    model_type = name.partition("@")[0]
    defaults = defaults_of(CONFIG_MAPPING[model_type])
    config = {key: size for key, size in SIZES.items() if defaults.get(key) is not None}
    if "num_key_value_heads" in defaults:
        config["num_key_value_heads"] = SIZES["num_key_value_heads"]
    if "kv_lora_rank" in config:
        config["num_key_value_heads"] = config["num_attention_heads"]
        config.pop("head_dim", None)
    config |= {key: vocabulary for key in defaults if "vocab_size" in key and "ngram" not in key}
    config |= {"model_type": model_type, **TOKEN_IDS, **RECIPES.get(name, {})}
    for variant in variants:
        config |= VARIANTS[variant]
    return json.loads(json.dumps(config))


def whole_config(outer_type, text):
    """config.json, with small towers for images and sound if the language model comes only inside those."""
    family = FAMILIES[outer_type]
    if outer_type == text["model_type"]:
        return {"architectures": [family.get("text") or family["vision"]], **text}
    config = {"model_type": outer_type, "architectures": [family["vision"]], "text_config": text}
    published = CONFIG_MAPPING[outer_type]()
    for key in published.sub_configs:
        tower = getattr(published, key)
        if key != "text_config" and tower is not None:
            stated = tower.to_dict()
            config[key] = {name: size for name, size in TOWER_SIZES.items() if type(stated.get(name)) is int}
    if "tie_word_embeddings" in text:
        config["tie_word_embeddings"] = text["tie_word_embeddings"]
    return config


def build(config):
    """The model. Its weights are large enough for every part to count, and depend only on their names."""
    family = FAMILIES[config["model_type"]]
    model_class = getattr(transformers, config["architectures"][0], None) or getattr(
        transformers, family["text"]
    )
    parsed = CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    if config["model_type"] not in _checked_types:
        with torch.device("meta"):
            if model_class._from_config(copy.deepcopy(parsed)).num_parameters() > MOST_PARAMETERS:
                raise MemoryError("a size has not been made small")
        _checked_types.add(config["model_type"])
    torch.manual_seed(0)
    model = model_class._from_config(parsed, attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad():
        for name, values in model.state_dict().items():
            if values.is_floating_point():
                _randomize(name, values)
    return model.float().eval()


def _randomize(name, values):
    noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if values.dim() < 2 or "norm" in name or name.endswith("A_log"):
        values += 0.2 * noise
    else:
        values.copy_(noise / values.shape[-1] ** 0.5)


def save(model, config, folder):
    """Save the weights under their published names, and the config as it was written."""
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
