"""What vLLM's own code does with each scheme, shape and kind of attention, on one pretended card."""

import ast
import itertools
import os
import re
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import vllm
import vllm_layers
from tiles import WHOLE, described, find_tiles, written
from vllm.platforms import current_platform
from vllm_layers import EXPERTS, HOST, build_layer, config_of, first_worker, run_layer
from vllm_on_a_card import IS_NEWEST, set_toolkit

DEVICES = 8
MOE_BACKENDS = ("triton", "marlin", "cutlass", "humming")[: 4 if IS_NEWEST else 3]
LAYERS = ("linear", *EXPERTS)
# It has a method of its own for this family.
GPT_OSS = {**HOST, "model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}
LATENT = {**HOST, "model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
# Words in the source of a model that has kernels of its own.
OWN_KERNELS = re.compile(
    r"device_capability|deep_gemm|Indexer|flashinfer|tilelang|cutedsl|flash_?mla|DiffKV|GatedDelta|KimiDelta|LinearAttention|Mamba\w*Mixer"
)
KIMI = {
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "mla_use_nope": True, "num_hidden_layers": 2,
    "linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2], "head_dim": 128, "num_heads": 32, "short_conv_kernel_size": 4},
}  # fmt: skip
# What a config class has no usable default for.
COMPLETIONS = {
    "deepseek_v2": {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2},
    "kimi_linear": KIMI,
    "kimi_k3": {"text_config": KIMI},
    "qwen4_exp": {"text_config": {"output_gate_type": "sigmoid"}},
    "step5": {"sparse_config": {"enabled": True}, "use_head_wise_attn_gate": True, "use_moe_router_bias": True, "need_fp32_gate": True,
        "head_dim": 192, "num_attention_heads": 32, "num_attention_groups": 4, "num_key_value_heads": 4, "num_hidden_layers": 2},
    "mimo_v2_flash": {
        "num_hidden_layers": 2, "hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 0], "layernorm_epsilon": 1e-5,
        "swa_num_attention_heads": 64, "swa_num_key_value_heads": 8, "swa_head_dim": 192, "swa_v_head_dim": 128,
        "sliding_window_size": 128, "add_swa_attention_sink_bias": True,
    },
}  # fmt: skip
DEMANDS = {
    "plain": {},
    "sinks": {"has_sink": True},
    "images": {"use_mm_prefix": True},
    "scales by head": {"use_per_head_quant_scales": True},
    "latent": {"use_mla": True},
}
LIKELY_TILES = {}


def is_compiled_on_use(kernel):
    return any(name in kernel.upper() for name in ("FLASHINFER", "TRTLLM", "TOKENSPEED"))


def _try(config, kind, devices, outputs, inputs):
    """The kernel of a layer whose part on each device has this shape."""
    whole = (outputs * devices, inputs) if kind in ("columns", "parts") else (outputs, inputs * devices)
    with first_worker(config, devices):
        layer = build_layer(config, kind, devices, *whole)
        held = {name: weight.numel() for name, weight in layer.named_parameters()}
        if kind != "parts" and "qweight" in held and "scales" in held and layer.scales.dim() == 2:
            _check_groups(layer, config.quant_config)
        kernel = None if kind == "parts" else run_layer(layer)  # Only building looks at each part.
    if devices > 1 and kind not in ("columns", "parts"):
        _check_cover(config, kind, whole, held)
    return kernel


def _check_groups(layer, method):
    """It builds a layer without the scales of a last, partial group, and such a checkpoint does not load."""
    group = getattr(method, "group_size", -1)
    assert group == -1 or layer.input_size % group == 0, "the last group is partial"


def _check_cover(config, kind, shape, held):
    """Where a split cuts a group, it may build a layer with too few scales, and then load the wrong ones."""
    try:
        with first_worker(config, 1):
            whole = build_layer(config, kind, 1, *shape)
    except ValueError:
        return
    for name, weight in whole.named_parameters():
        assert held.get(name, weight.numel()) * DEVICES >= weight.numel(), f"{name} is cut"


def _takes(config, kind, devices, outputs, inputs):
    try:
        _try(config, kind, devices, outputs, inputs)
    except Exception:
        return False
    return True


def _tiles(config, kind, devices, likeness):
    takes = partial(_takes, config, kind, devices)
    key = (kind, devices, likeness)
    LIKELY_TILES[key] = find_tiles(takes, LIKELY_TILES.get(key, ()))
    return written(LIKELY_TILES[key])


def _layer_entry(config, layer, group, known):
    kind = "rows" if layer == "linear" else layer
    config.kernel_config.moe_backend = "auto"
    set_toolkit(False)
    try:
        entry = {"kernel": _try(config, kind, 1, WHOLE, WHOLE)}
    except Exception as error:
        return {"refusal": described(error)}
    if layer != "linear" and (option := _option_against_compiling(config, kind, entry["kernel"])):
        entry["option"] = config.kernel_config.moe_backend = option
    dtype = config.model_config.dtype if layer == "linear" else ""
    key = f"{layer.removeprefix('gelu ')} {dtype} {entry}"
    if key not in known:
        likeness = (entry["kernel"], group)
        splits = {"rows": kind} | ({"columns": "columns", "parts": "parts"} if layer == "linear" else {})
        known[key] = {"whole": _tiles(config, kind, 1, likeness)}
        known[key] |= {split: _tiles(config, tried, DEVICES, likeness) for split, tried in splits.items()}
    return entry | known[key]


def _option_against_compiling(config, kind, kernel):
    """The --moe-backend that keeps this kernel, if a CUDA toolkit would make vLLM take FlashInfer's instead."""

    def chosen(option):
        config.kernel_config.moe_backend = option
        try:
            with first_worker(config, 1):
                return vllm_layers.kernel_name(build_layer(config, kind, 1, WHOLE, WHOLE))
        except Exception:
            return ""

    set_toolkit(True)
    option = None
    if is_compiled_on_use(chosen("auto")):
        option = next(option for option in MOE_BACKENDS if chosen(option) == kernel)
    config.kernel_config.moe_backend = "auto"
    set_toolkit(False)
    return option


def kernels(description, group, dtypes, known):
    """For each dtype and kind of layer: the kernel and its tiles, or else the refusal.

    `description` is a `quantization_config`, a value of --quantization, or None.
    `known` has the tiles that each kernel took for this scheme on earlier cards, and is returned with more.
    """
    arguments = {"quantization": description} if isinstance(description, str) else {}
    stored = {"quantization_config": description} if isinstance(description, dict) else {}
    host = GPT_OSS if description == {"quant_method": "mxfp4"} else HOST
    found = {}
    method = None
    for dtype in dtypes:
        try:
            config = config_of(host | stored, dtype=dtype, allow_deprecated_quantization=True, **arguments)
        except Exception as error:
            found[dtype] = {layer: {"refusal": described(error)} for layer in LAYERS}
        else:
            found[dtype] = {layer: _layer_entry(config, layer, group, known) for layer in LAYERS}
            method = config.model_config.quantization
    return {"layers": found, "known": known, "method": method}


def attention(head_sizes, dtypes):
    """For each demand, dtype and cache: the kernels in vLLM's order, with the head sizes that each takes."""
    from vllm.v1.attention.selector import AttentionSelectorConfig

    set_toolkit(True)
    card = current_platform.get_device_capability()
    rows = []
    for demand, dtype, cache in itertools.product(DEMANDS, dtypes, ("auto", "fp8")):
        config = config_of(LATENT if demand == "latent" else HOST, dtype=dtype)
        sizes = {}
        ranks = {}
        with first_worker(config, 1):
            for size in head_sizes:
                asked = AttentionSelectorConfig(size, getattr(torch, dtype), cache, None, **DEMANDS[demand])
                for *_, backend, rank in current_platform.get_valid_backends(card, asked, 32)[0]:
                    if _can_be_built(backend, size, cache):
                        sizes.setdefault(backend.name, []).append(size)
                        ranks.setdefault(backend.name, rank)
        ordered = {name: sizes[name] for name in sorted(sizes, key=ranks.get)}
        rows.append(
            {"demand": demand, "dtype": dtype, "cache_bits": 8 if cache == "fp8" else 16, "kernels": ordered}
        )
    return rows


def _can_be_built(backend, size, cache):
    """Some refuse a cache only once they are chosen."""
    if "TRITON" in backend.name and cache == "fp8" and not current_platform.supports_fp8():
        return False  # The older release leaves this refusal to Triton's compiler.
    if is_compiled_on_use(backend.name) or "MLA" in backend.name:
        return True
    try:
        backend.get_class().get_impl_cls()(8, size, 1.0, 8, None, None, cache)
    except (ValueError, NotImplementedError):
        return False
    return True


def follows_cache_flag(description):
    """Whether --kv-cache-dtype float16 wins over a checkpoint that asks for an FP8 cache."""
    set_toolkit(True)
    config = config_of(
        {**HOST, "quantization_config": description}, dtype="float16", kv_cache_dtype="float16"
    )
    return "float16 cache" in vllm_layers.build_model(config)


def facts():
    """What is the same on every card."""
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers import quantization

    rocm = ast.parse(Path(vllm.__file__).with_name("platforms").joinpath("rocm.py").read_text())
    stated = (node for node in ast.walk(rocm) if isinstance(node, ast.AnnAssign))
    on_rocm = next(node.value for node in stated if ast.unparse(node.target) == "supported_quantization")
    return {
        "version": vllm.__version__,
        "methods": quantization.QUANTIZATION_METHODS,
        "deprecated": quantization.DEPRECATED_QUANTIZATION_METHODS,
        "on_rocm": ast.literal_eval(on_rocm),
        "compiled_on_use": sorted(name for name in vars(linear) if name.startswith("FlashInfer")),
    }


def starts(command, variables, has_toolkit):
    """The kernels with which our command would start, or why it would not."""
    set_toolkit(has_toolkit)
    try:
        with mock.patch.dict(os.environ, variables):
            return vllm_layers.build_model(vllm_layers.config_of_command(command))
    except Exception as error:
        return described(error)


def _default_config(architecture):
    """A config.json that leaves what it can to the defaults of the architecture's config class."""
    from transformers.models.auto import modeling_auto
    from vllm.transformers_utils.config import _CONFIG_REGISTRY

    named = {
        **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    }
    types = [model_type for model_type, name in named.items() if name == architecture]
    types += [
        key
        for key, name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items()
        if name == architecture
    ]
    stem = architecture.partition("For")[0].lower().replace("_", "")
    types += [key for key in _CONFIG_REGISTRY if key.replace("_", "") == stem]
    return types and {
        "model_type": types[0],
        "architectures": [architecture],
        **COMPLETIONS.get(types[0], {}),
    }


def with_own_kernels(names):
    """Those of these architectures whose code chooses kernels itself, each with a config."""
    from vllm.model_executor.models.registry import ModelRegistry

    found = {}
    for name in names:
        path = Path(vllm.__file__).parents[1].joinpath(*ModelRegistry.models[name].module_name.split("."))
        files = path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]
        if any(OWN_KERNELS.search(file.read_text()) for file in files):
            found[name] = _default_config(name)
    return found


def builds(document, dtype):
    """Whether it builds this model: "always", "with a toolkit", or else why not."""
    for has_toolkit in (False, True):
        set_toolkit(has_toolkit)
        try:
            config = config_of(document, dtype=dtype, language_model_only=True, max_model_len=256)
            chosen = vllm_layers.build_model(config)
        except Exception as error:
            refusal = described(error)
        else:
            compiles = any(is_compiled_on_use(kernel) and "SPARSE" in kernel for kernel in chosen)
            return "with a toolkit" if has_toolkit or compiles else "always"
    # It found its kernels, and then asked something of a package that is hollow here.
    return "with a toolkit" if re.search(r"Hollow|\(flashinfer\w*\.py", refusal) else refusal


def loads_bitsandbytes(names):
    """Those of these architectures that its loader for bitsandbytes takes."""
    from vllm.model_executor.models.registry import ModelRegistry

    classes = {name: ModelRegistry._try_load_model_cls(name) for name in names}
    return sorted(name for name, found in classes.items() if hasattr(found, "packed_modules_mapping"))


def without_pipelines(names):
    """Those of these architectures that it cannot divide into pipeline stages."""
    from vllm.model_executor.models.interfaces import supports_pp
    from vllm.model_executor.models.registry import ModelRegistry

    classes = {name: ModelRegistry._try_load_model_cls(name) for name in names}
    return sorted(name for name, found in classes.items() if found and not supports_pp(found))
