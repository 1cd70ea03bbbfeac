"""Sizes and parameter counts, added up from the checkpoint's own headers."""

import re
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from launcher.errors import StokerError
from launcher.models.model import Quantization, Weights
from launcher.models.pickles import PickleIndex, read_pickle
from launcher.models.selection import Format
from launcher.models.source import Source
from launcher.models.tensors import FLOAT_DTYPES, Tensor, read_safetensors

SHARDS_TO_FETCH = 16
SCALES = re.compile(
    r"[._](qzeros|scales|g_idx|absmax|quant_map|SCB|weight_format|weight_shape|zero_point|scale(_inv|_2)?)$"
    r"|\.quant_state\."
)
PACKED_IN_32_BITS = re.compile(r"\.(qweight|weight_packed)$")
# Quantising at load replaces linear layers only: not embeddings or the output layer.
NOT_LINEAR = re.compile(r"embed|\bwte\b|\bwpe\b|lm_head|output_layer|^output\.")
DEFAULT_BITS = {"fp8": 8, "fbgemm_fp8": 8, "smooth_quant": 8, "eetq": 8, "modelopt": 8}


def read_weights(
    source: Source, format: Format, files: Mapping[str, str], config: Mapping[str, Any]
) -> Weights:
    names = list(files.values())
    sampled = _sample(source, names)
    with ThreadPoolExecutor(8) as pool:
        read = pool.map(partial(_read_index, source, format), sampled)
        indexes = {name: index for name, index in zip(sampled, read, strict=True) if index}
    found = (index.quantization for index in indexes.values())
    quantization = next(filter(None, found), None) or _quantization(source, config)

    counts = {name: _count(index.tensors, quantization) for name, index in indexes.items()}
    total = sum(counts.values(), Counter[str]())
    if unread := sum(source.sizes[name] for name in names if name not in indexes):
        total += _estimate(unread, list(counts.values()), config)
    if not total["parameters"]:
        raise source.damaged("the checkpoint holds no tensors", "weights-missing")
    by_dtype = {dtype: total[dtype] for dtype in FLOAT_DTYPES.values()}
    return Weights(
        format,
        tuple(files),
        stored_bytes=total["stored"],
        parameters=total["parameters"],
        dtype=max(by_dtype, key=by_dtype.__getitem__),
        plain_values=sum(by_dtype.values()),
        packed_bytes=total["packed"],
        linear_values=total["linear"],
        largest_values=max((t.values for index in indexes.values() for t in index.tensors), default=0),
        unmappable_bytes=max(
            (source.sizes[n] for n, index in indexes.items() if not index.mappable), default=0
        ),
        has_fused_experts=bool(total["fused"]),
        quantization=quantization,
        estimated=bool(unread),
    )


def _sample(source: Source, names: list[str]) -> list[str]:
    """The largest models have hundreds of shards. A spread of them keeps a plan to a few megabytes."""
    last = len(names) - 1
    spread = {round(step * last / (SHARDS_TO_FETCH - 1)) for step in range(SHARDS_TO_FETCH)}
    return [name for position, name in enumerate(names) if position in spread or source.is_on_disk(name)]


def _read_index(source: Source, format: Format, name: str) -> PickleIndex | None:
    try:
        return (
            read_pickle(source, name) if format == "pickle" else PickleIndex(read_safetensors(source, name))
        )
    except StokerError as error:
        if error.cause == "no-ranges":
            return None
        raise


def _count(tensors: list[Tensor], quantization: Quantization | None) -> Counter[str]:
    count = Counter[str]()
    for tensor in tensors:
        count["stored"] += tensor.stored_bytes
        if quantization and SCALES.search(tensor.name):
            count["packed"] += tensor.stored_bytes
        elif tensor.dtype in FLOAT_DTYPES:
            count["parameters"] += tensor.values
            count[FLOAT_DTYPES[tensor.dtype]] += tensor.values
            is_fused = len(tensor.shape) == 3 and ".experts." in tensor.name
            count["fused"] += is_fused
            if is_fused or (len(tensor.shape) == 2 and not NOT_LINEAR.search(tensor.name)):
                count["linear"] += tensor.values
        else:
            count["packed"] += tensor.stored_bytes
            if quantization and (tensor.dtype == "U8" or PACKED_IN_32_BITS.search(tensor.name)):
                count["parameters"] += tensor.stored_bytes * 8 // quantization.bits
            elif tensor.dtype == "I8" or tensor.dtype.startswith("F8"):
                count["parameters"] += tensor.values
    return count


def _estimate(stored: int, counts: list[Counter[str]], config: Mapping[str, Any]) -> Counter[str]:
    """Unread shards are taken to be like the middle ones; failing that, to hold the config's dtype."""
    if typical := sum(counts[1:-1] or counts, Counter[str]()):
        return Counter({key: amount * stored // typical["stored"] for key, amount in typical.items()})
    named = config.get("dtype") or config.get("torch_dtype")
    dtype = named if named in ("bfloat16", "float16") else "float32"
    values = stored // (4 if dtype == "float32" else 2)
    return Counter({"stored": stored, "parameters": values, dtype: values, "linear": values * 8 // 10})


def _quantization(source: Source, config: Mapping[str, Any]) -> Quantization | None:
    tables = [config, *(value for value in config.values() if isinstance(value, dict))]
    options = next(
        (t["quantization_config"] for t in tables if isinstance(t.get("quantization_config"), dict)), None
    )
    # Checkpoints from before transformers knew these formats describe themselves in a file of their own.
    for file, implied in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if not options and (described := source.read_json(file)):
            options = {"quant_method": implied, **described}
    if not options:
        return None
    method = str(options.get("quant_method") or "bitsandbytes").lower()
    if method == "bitsandbytes":
        return Quantization(method, 8 if options.get("load_in_8bit") else 4, options=options)
    groups = options.get("config_groups")
    groups = groups.values() if isinstance(groups, dict) else ()
    schemes = [group.get("weights") for group in groups if isinstance(group, dict)]
    stated = [options.get("bits"), options.get("w_bit")]
    stated += [scheme.get("num_bits") for scheme in schemes if isinstance(scheme, dict)]
    bits = next((bits for bits in stated if isinstance(bits, int) and bits > 0), DEFAULT_BITS.get(method, 4))
    return Quantization(method, bits, options=options)
