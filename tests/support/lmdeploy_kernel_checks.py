"""What lmdeploy's own code does with each scheme and shape, on one pretended card."""

import importlib
import pkgutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import lmdeploy
import torch
from lmdeploy.pytorch import configurations
from lmdeploy.pytorch.config import DistConfig, QuantizationConfig, _update_torch_dtype
from lmdeploy.pytorch.distributed import DistContext, DistGroup, get_dist_manager
from lmdeploy.pytorch.model_inputs import BuildModelContext
from lmdeploy.pytorch.models.patch import build_model_context
from lmdeploy.pytorch.nn import linear, moe
from pretended_card import AllOnes, CudaIsMeta
from tiles import WHOLE, described, find_tiles, written

DEVICES = 8
PREFIX = "model.layers.0.mlp"
EXPERTS = {"experts": {}, "gpt-oss experts": {"bias": True, "act_func": torch.relu}}
LIKELY_TILES = {}
# Its Triton kernels compute in these types. Only a launch would show that, and Triton has FP8 from 8.9 on.
OLDEST_FOR_FP8 = (8, 9)
AWQ_BITS = 4
ROUTING_BIAS = "e_score_correction_bias"


def _build(description, dtype, kind, devices, outputs, inputs):
    """A layer of this whole shape, as the first of so many workers holds it."""
    stated = SimpleNamespace(quantization_config=description, dtype=dtype)
    config = QuantizationConfig.from_config(stated)
    chosen = _update_torch_dtype(SimpleNamespace(hf_config=stated), dtype, "cuda").dtype
    assert chosen == getattr(torch, dtype), f"it takes {chosen} instead"
    groups = {f"{name}_group": DistGroup(0) for name in ("tp", "attn_tp", "mlp_tp", "moe_tp")}
    given = {"dtype": chosen, "device": torch.device("meta"), "quant_config": description, "prefix": PREFIX}
    with (
        get_dist_manager().context(DistContext(dist_config=DistConfig(tp=devices), **groups)),
        build_model_context(BuildModelContext(quant_config=config)),
        CudaIsMeta(),
        AllOnes(),
    ):
        if kind == "rows":
            return linear.build_down_linear(inputs, outputs, False, is_tp=True, **given)
        if kind in ("columns", "parts"):
            return linear.build_gateup_linear(inputs, [outputs], False, is_tp=True, **given)
        return moe.build_fused_moe(outputs, inputs, 2, 2, **given, **EXPERTS[kind])


def _try(description, dtype, kind, devices, outputs, inputs):
    whole = (outputs * devices, inputs) if kind in ("columns", "parts") else (outputs, inputs * devices)
    layer = _build(description, dtype, kind, devices, *whole)
    weights = dict(layer.named_parameters())
    if any("float8" in str(weight.dtype) for weight in weights.values()):
        assert torch.cuda.get_device_capability() >= OLDEST_FOR_FP8, "Triton has no FP8 on this card"
    assert getattr(layer, "w_bit", AWQ_BITS) == AWQ_BITS, "its kernel unpacks only 4 bits"
    assert "'actorder': 'group'" not in str(description), "its layers have no place for the order"
    if block := getattr(layer, "block_size", None):  # It builds such a layer for any FP8 checkpoint.
        assert description.get("weight_block_size") == [block, block], "the scales would not load"
        if kind in ("rows", "columns", "parts") and devices > 1:
            assert (inputs if kind == "rows" else outputs) % block == 0, "the split cuts a block"
    return type(layer).__name__


def _takes(*arguments):
    try:
        _try(*arguments)
    except Exception:
        return False
    return True


def _layer_entry(description, dtype, layer, known):
    kind = "rows" if layer == "linear" else layer
    try:
        kernel = _try(description, dtype, kind, 1, WHOLE, WHOLE)
    except Exception as error:
        return {"refusal": described(error)}
    splits = {"whole": (kind, 1), "rows": (kind, DEVICES)}
    if layer == "linear":
        splits["columns"] = ("columns", DEVICES)
        splits["parts"] = (
            "parts",
            DEVICES,
        )  # Its loader cuts joined scales at whole blocks, on one device too.
    if kernel not in known:
        known[kernel] = {}
        for split, tried in splits.items():
            tiles = find_tiles(partial(_takes, description, dtype, *tried), LIKELY_TILES.get(split, ()))
            LIKELY_TILES[split] = tiles
            known[kernel][split] = written(tiles)
    return {"kernel": kernel, **known[kernel]}


def kernels(description, _, dtypes, known):
    """As in vllm_kernel_checks.py."""
    layers = ("linear", *EXPERTS)
    found = {
        dtype: {name: _layer_entry(description, dtype, name, known) for name in layers} for dtype in dtypes
    }
    return {"layers": found, "known": known, "method": description["quant_method"]}


def _builders_without_kernels():
    """The makers of configs whose check at the start asks for a package that lmdeploy does not bring."""
    found = []
    for listed in pkgutil.iter_modules(configurations.__path__):
        module = importlib.import_module(f"{configurations.__name__}.{listed.name}")
        checks = [value for name, value in vars(module).items() if name.startswith("_check_env")]
        builders = [value for name, value in vars(module).items() if name.endswith("ConfigBuilder")]
        for check in checks:
            try:
                check("cuda")
            except ImportError:
                found += [builder for builder in builders if builder.__module__ == module.__name__]
    return found


def architectures():
    """Those that lack kernels, on every card."""
    from lmdeploy.pytorch.models.module_map import MODULE_MAP

    lacking = tuple(_builders_without_kernels())
    modules = {
        builder.__module__.rpartition(".")[2]
        for builder in configurations.AutoModelConfigBuilder._sub_classes
        if issubclass(builder, lacking)
    }
    return sorted(name for name, path in MODULE_MAP.items() if path.split(".")[-2] in modules)


def facts():
    """Its version, and the classes that make a place for the router's bias and never name it again."""
    from lmdeploy.pytorch.models.module_map import MODULE_MAP

    package = Path(lmdeploy.__file__).parents[1]
    files = {
        name: package.joinpath(*path.split(".")[:-1]).with_suffix(".py") for name, path in MODULE_MAP.items()
    }
    ignoring = [
        name for name, file in files.items() if file.is_file() and file.read_text().count(ROUTING_BIAS) == 1
    ]
    return {"version": lmdeploy.__version__, "ignores_routing_bias": sorted(ignoring)}
