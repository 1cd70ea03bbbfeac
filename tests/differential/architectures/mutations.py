"""Other values for each key that transformers reads from a config. It runs in the engine's Python."""

import ast
import dataclasses
import inspect
import re
import sys
from contextlib import contextmanager
from functools import cache

from recipes import FULL, SLIDING, WINDOW
from transformers import PreTrainedConfig

# They are for training, for speed or for other inputs than text; or they are sizes that every converter reads.
IRRELEVANT = re.compile(
    r"^_|token_(id|index)|dropout|pdrop|jitter|loss|^output_(att|hid|router)|initializer|^init_|_plan$|^summary_"
    r"|^use_cache$|kernels?$|mtp|nextn|pretraining_tp|^time_step_(min|max|floor)|rescale_prenorm|vocab"
    r"|^(num_hidden_layers|n_layers?|num_layers_per_stack|hidden_size|n_embd|d_model|model_type|architectures)$"
    r"|^(num_attention_heads|n_heads?)$"
    r"|^(max_position_embeddings|n_positions|max_seq_len|model_max_length|dtype|rope_parameters|rope_scaling)$"
    r"|^(return_dict|is_encoder_decoder|add_cross_attention|per_layer_config|(mamba_)?chunk_size.*)$"
    r"|^(rope_theta|partial_rotary_factor|rotary_pct|rotary_emb_base|rope_local_base_freq|default_theta)$"
    r"|^(id2label|label2id|problem_type|transformers_version|name_or_path|num_labels|quantization_config)$"
)
ACTIVATIONS = ("silu", "gelu_pytorch_tanh")
ORIGINAL = {"original_max_position_embeddings": 256}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
YARN_WITH_LATENTS = {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0}  # as DeepSeek has it
ROPE_TYPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.5, "high_freq_factor": 3.0, **ORIGINAL},
}
YARN_KEYS = {
    "attention_factor": {"attention_factor": 1.5},
    "beta_fast": {"beta_fast": 4.0},
    "beta_slow": {"beta_slow": 8.0},
    "mscale_all_dim": {"mscale": 2.0, "mscale_all_dim": 2.0},
    "mscale": {"mscale": 4.0, "mscale_all_dim": 1.0},
    "truncate": {"truncate": False},
}
UNSCALED = ("rope_theta", "partial_rotary_factor", "mrope_section", "llama_4_scaling_beta")


@contextmanager
def reading_of(config_class):
    """Yields the set of attributes that are read from configs of this class, stated or not."""
    read = set()
    original = config_class.__getattribute__

    def recording(config, key):
        reader = sys._getframe(1).f_code.co_filename
        if "/models/" in reader or "masking_utils" in reader:
            read.add(key)
        return original(config, key)

    config_class.__getattribute__ = recording
    try:
        yield read
    finally:
        del config_class.__getattribute__


def keys_of(parsed, stated, read):
    """The config's fields, the older names that it accepts, and whatever else the model reads."""
    config_class = type(parsed)
    source = inspect.getsource(config_class)
    older = re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', source)
    keys = {*(field.name for field in dataclasses.fields(parsed)), *older, *stated, *read, "is_causal"}
    aliases = set(config_class.attribute_map) - {field.name for field in dataclasses.fields(parsed)}
    for key in sorted(keys - aliases):
        member = inspect.getattr_static(config_class, key, None)
        is_code = callable(member) or isinstance(member, property | classmethod | staticmethod)
        if not IRRELEVANT.search(key) and not is_code and key != "attribute_map":
            yield key


def assumed_value(key, parsed, model_class):
    """What the code takes for a key that is no field of the config, where it says so plainly."""
    found = re.search(rf'"{key}", (True|False|[\d.e-]+|"\w+")\)', _source(model_class, parsed))
    return ast.literal_eval(found[1]) if found else None


def _source(model_class, parsed):
    return _text_of(sys.modules[model_class.__module__]) + _text_of(sys.modules[type(parsed).__module__])


@cache
def _text_of(module):
    return inspect.getsource(module)


def values_for(key, value, parsed, model_class):
    """Values other than `value`. Those that transformers does not take are dropped later."""
    fields = {field.name: str(field.type) for field in dataclasses.fields(parsed)}
    annotation = fields.get(key, "")
    if isinstance(value, PreTrainedConfig):
        return []
    if key == "is_causal":
        return [False]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, str) or (value is None and "str" in annotation and "list" not in annotation):
        return [text for text in _texts(key, model_class, parsed) if text != value]
    if isinstance(value, list | tuple):
        return _lists(key, list(value))
    if isinstance(value, int | float):
        absent = [None] if "None" in annotation and re.search("cap|clip|window|rank|limit|scale", key) else []
        return [*_numbers(key, value), *absent]
    if value is not None:
        return []
    if "list" in annotation:
        return [[1], [1] * parsed.num_hidden_layers]
    if re.search("window$|chunk_size", key):
        return [WINDOW]
    if not annotation:
        return [32 if re.search("dim|size|rank", key) else 2]
    guesses = {"bool": True, "float": 0.5, "int": 32 if re.search("dim|size|rank", key) else 2}
    return [guess for kind, guess in guesses.items() if kind in annotation]


def _texts(key, model_class, parsed):
    if re.search("_act|activation", key):
        return ACTIVATIONS
    lines = [line for line in _source(model_class, parsed).splitlines() if key in line]
    named = {word for line in lines for word in re.findall(r'"([a-z_]+)"', line)} - {key}
    return sorted(named | ({"sigmoid", "softmax"} if "func" in key else set()))[:6]


def _numbers(key, value):
    if re.search("eps|norm_min", key):
        return [0.5]
    if re.search("cap|clip|limit|clamp", key):
        return [0.7]
    if isinstance(value, float):
        return [value * 1.7 or 0.5]
    if value > 256:
        return [WINDOW]
    if value >= 8:
        return [2 * value]
    if value == 1:
        return [0, 2]
    return [2 if value == 4 else 2 * value or 1]


def _lists(key, values):
    if not values:
        return [[1]]
    if key == "time_step_limit":
        return [[0.0, 0.01]]
    others = [values[1:] + values[:1]]
    if set(map(str, values)) <= {SLIDING, FULL}:
        others += [[FULL] * len(values), [SLIDING] * len(values)]
    elif set(map(str, values)) == {"dense", "sparse"}:
        others.append(["dense", *values[:-1]])
    elif len(set(map(str, values))) == 1 and isinstance(values[0], int | float):
        others.append([values[0] * 2 or 1] * len(values))
        others.append([values[0] * 2 or 1, *values[1:]])
    distinct = {str(other): other for other in others if other != values}
    return list(distinct.values())


def rope_tables(table, head_size, yarn):
    """Yield a key of one RoPE table, its value, and the whole table with that value."""
    plain = {key: table[key] for key in UNSCALED if key in table}
    yield "rope_theta", 50.0, table | {"rope_theta": 50.0}
    share = 0.5 if table.get("partial_rotary_factor", 1.0) == 1.0 else 1.0
    yield "partial_rotary_factor", share, table | {"partial_rotary_factor": share}
    if "llama_4_scaling_beta" in table:
        yield "llama_4_scaling_beta", 0.5, table | {"llama_4_scaling_beta": 0.5}
    pairs = int(head_size * table.get("partial_rotary_factor", 1.0)) // 2
    factors = [1 + index / 2 for index in range(pairs)]
    longrope = {"factor": 4.0, "short_factor": factors, "long_factor": factors, **ORIGINAL}
    if "alpha" in table:
        yield "alpha", 2.0, table | {"alpha": 2.0}
    for kind, keys in {**ROPE_TYPES, "yarn": yarn, "longrope": longrope}.items():
        if kind != table["rope_type"]:
            yield "rope_type", kind, plain | keys | {"rope_type": kind}


def yarn_tables(table, yarn):
    """The same for the keys that only YaRN has."""
    if table["rope_type"] == "yarn":
        yarn = table
    yarn = {key: table[key] for key in UNSCALED if key in table} | yarn
    if "mscale_all_dim" in yarn:
        yield "mscale_all_dim", None, {key: yarn[key] for key in yarn if not key.startswith("mscale")}
    for key, keys in YARN_KEYS.items():
        yield key, keys[key], yarn | keys
