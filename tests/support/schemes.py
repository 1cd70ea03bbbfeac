"""A `quantization_config` of each scheme, as the tools that make such checkpoints write it."""

GROUPS = (-1, 16, 32, 64, 128, 256)
MODELOPT_GROUPS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8")),
    **{"INT8_PB_WO": 128, "NVFP4": 16, "W4A16_NVFP4": 16},
}


def gptq(bits=4, group=128, sym=True, desc_act=False, **more):
    return {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group,
        "sym": sym,
        "desc_act": desc_act,
        **more,
    }


def awq(bits=4, group=128, zero_point=True, version="gemm"):
    return {
        "quant_method": "awq",
        "bits": bits,
        "group_size": group,
        "zero_point": zero_point,
        "version": version,
    }


def auto_round(bits=4, group=128, sym=True, packing="auto_round:auto_gptq", data_type="int"):
    options = {
        "bits": bits,
        "group_size": group,
        "sym": sym,
        "data_type": data_type,
        "packing_format": packing,
    }
    return {"quant_method": "auto-round", **options}


def fp8(activations="dynamic", block=None):
    blocks = {"weight_block_size": [block, block]} if block else {}
    return {"quant_method": "fp8", "activation_scheme": activations, **blocks}


def values(kind, bits, scales, symmetric=True, **more):
    """The weights or activations of compressed-tensors. `scales` is a strategy, or the size of a group."""
    table = {"type": kind, "num_bits": bits, "symmetric": symmetric, "strategy": scales, "dynamic": False}
    if scales == -1:
        table["strategy"] = "channel"
    elif scales == "block":
        table["block_structure"] = [128, 128]
    elif isinstance(scales, int):
        table |= {"strategy": "group", "group_size": scales}
    return table | more


def compressed(format, weights, activations=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    options = {"format": format, "quantization_status": "compressed", "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", **options, "config_groups": {"group_0": group}, **more}


def packed(bits=4, group=128, symmetric=True, **more):
    return compressed("pack-quantized", values("int", bits, group, symmetric, **more))


def modelopt(algorithm, cache=None, **more):
    """As in hf_quant_config.json."""
    options = {"quant_algo": algorithm, "kv_cache_quant_algo": cache, "exclude_modules": ["lm_head"], **more}
    if "NVFP4" in algorithm:
        options["group_size"] = 16
    return {"producer": {"name": "modelopt", "version": "0.29.0"}, "quantization": options}


def modelopt_in_config(algorithm, **more):
    options = {"quant_algo": algorithm, "ignore": ["lm_head"], "producer": {"name": "modelopt"}, **more}
    return {"quant_method": "modelopt", **options}


def bitsandbytes(bits):
    return {"quant_method": "bitsandbytes", "load_in_4bit": bits == 4, "load_in_8bit": bits == 8}


def quark(weights, activations):
    def table(dtype, scales, is_dynamic):
        found = {"dtype": dtype, "qscheme": scales, "is_dynamic": is_dynamic, "symmetric": True, "ch_axis": 0}
        return found | ({"group_size": 32, "scale_format": "e8m0"} if scales == "per_group" else {})

    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": table(*weights, False), "input_tensors": table(*activations)},
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": ["lm_head"],
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
    }


FP8_BY_TOKEN = values("float", 8, "token", dynamic=True)
INT8_BY_TOKEN = values("int", 8, "token", dynamic=True)
NVFP4 = values("float", 4, "tensor_group", group_size=16)
MXFP4 = values("float", 4, 32, scale_dtype="torch.uint8")
MXFP8 = values("float", 8, 32, scale_dtype="torch.uint8")
FP8_CHANNELS = compressed("float-quantized", values("float", 8, "channel"), FP8_BY_TOKEN)
INT8_CHANNELS = compressed("int-quantized", values("int", 8, "channel"), INT8_BY_TOKEN)
FP8_CACHE = values("float", 8, "tensor", dynamic=False)


def every_scheme():
    """The samples from which the tables of kernels are made. A scheme that is not here is refused."""
    for group in GROUPS:
        for bits in (4, 8) if group in (16, 256) else (2, 3, 4, 8):
            for sym in (True, False):
                yield gptq(bits, group, sym)
                if group != -1:
                    yield gptq(bits, group, sym, desc_act=True)
                yield auto_round(bits, group, sym)
                yield packed(bits, group, sym)
        for bits in (4, 8):
            for sym in (True, False):
                yield awq(bits, group, zero_point=not sym)
                yield auto_round(bits, group, sym, "auto_round:auto_awq")
                if group != -1:
                    yield packed(bits, group, sym, actorder="group")
    for group in (32, 64, 128):
        yield from (packed(bits, group) for bits in (5, 6, 7))
    yield auto_round(8, [128, 128], packing="auto_round:fp8", data_type="fp")
    yield from (
        auto_round(bits, 32, packing="auto_round:llm_compressor", data_type="mx_fp") for bits in (4, 8)
    )
    yield from (fp8(), fp8("static"), fp8(block=128), fp8("static", 128), fp8(block=64), fp8(block=32))
    yield from _compressed_schemes()
    for algorithm, group in MODELOPT_GROUPS.items():
        sized = {"group_size": group} if group else {}
        yield modelopt_in_config(algorithm, **sized)
        names = ("gate_proj", "up_proj", "down_proj", "experts", "experts.0.gate_proj", "experts.0.down_proj")
        layers = {f"model.layers.0.mlp.{name}": {"quant_algo": algorithm, **sized} for name in names}
        yield modelopt_in_config("MIXED_PRECISION", quantized_layers=layers)
    yield from ({"quant_method": method} for method in ("mxfp8", "w4afp8"))
    yield from ({"quant_method": "smooth_quant", "quant_dtype": name} for name in ("int8", "float8_e4m3fn"))
    yield from (bitsandbytes(4), bitsandbytes(8), {"quant_method": "mxfp4"})
    yield {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["lm_head"], "activation_scale_ub": 1200.0}
    for dtype in ("fp8_e4m3", "int8"):
        for scales in ("per_tensor", "per_channel"):
            yield quark((dtype, scales), (dtype, "per_tensor", False))
            yield quark((dtype, scales), (dtype, "per_channel", True))


def _compressed_schemes():
    for kind in ("float", "int"):
        format = f"{kind}-quantized"
        for scales in ("tensor", "channel"):
            weights = values(kind, 8, scales)
            yield compressed(format, weights)
            yield compressed("naive-quantized", weights)
            yield compressed(format, weights, values(kind, 8, "tensor", dynamic=False))
            yield compressed(format, weights, values(kind, 8, "token", dynamic=True))
    blocks = values("float", 8, "block")
    yield compressed("float-quantized", blocks)
    yield compressed("float-quantized", blocks, values("float", 8, 128, dynamic=True))
    for group in (-1, 32, 128):
        for format in ("pack-quantized", "int-quantized"):
            yield compressed(format, values("int", 4, group), FP8_BY_TOKEN)
            yield compressed(format, values("int", 4, group), INT8_BY_TOKEN)
    yield compressed("nvfp4-pack-quantized", NVFP4)
    yield compressed("nvfp4-pack-quantized", NVFP4, {**NVFP4, "dynamic": "local"})
    for format, weights in (("mxfp4-pack-quantized", MXFP4), ("mxfp8-quantized", MXFP8)):
        yield compressed(format, weights)
        yield compressed(format, weights, {**weights, "dynamic": True})
