"""Adds up sizes and parameter counts from the headers of safetensors files and pickles."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from launcher.errors import StokerError
from launcher.models.config_values import ConfigValues
from launcher.models.file_selection import Format
from launcher.models.formats.matrices import list_matrices
from launcher.models.formats.pickles import PickleIndex, read_pickle
from launcher.models.formats.quantization import read_quantization
from launcher.models.formats.tensors import FLOAT_DTYPES, Tensor, read_safetensors
from launcher.models.model import Quantization, Weights
from launcher.models.model_files import ModelFiles
from launcher.models.shape import text_config

SHARDS_TO_FETCH = 16
SCALES = re.compile(
    r"[._](qzeros|scales|biases|g_idx|absmax|quant_map|SCB|weight_format|weight_shape|zero_point|scale(_inv|_2)?)$"
    r"|\.quant_state\."
)
PACKED_IN_32_BITS = re.compile(r"\.(qweight|weight_packed)$")
# Quantising at load replaces linear layers only: not embeddings or the output layer.
NOT_LINEAR = re.compile(r"embed|\bwte\b|\bwpe\b|lm_head|output_layer|^output\.")
EXPERTS = re.compile(r"\.experts\.")
VISION = re.compile(r"vis(ion|ual)|audio_tower|multi_modal_projector|\bconnector\b")
OUTPUT_LAYER = re.compile(r"(^|\.)(lm_head|output_layer|embed_out)\.weight$|^output\.weight$")

IN_A_LAYER = re.compile(r"(?P<stack>(?:.*?\.)??(?:layers|h|blocks))\.(?P<number>\d+)\.")
# Only a head that predicts further tokens has these. DeepSeek and GLM number it as one more layer.
PREDICTION_HEAD = re.compile(r"eh_proj|\b[eh]norm\b|shared_head|mtp|nextn")
PREDICTION_HEAD_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


def read_weights(
    source: ModelFiles, format: Format, files: Mapping[str, str], config: Mapping[str, Any]
) -> Weights:
    names = list(files.values())
    sampled = _sample(source, names)
    with ThreadPoolExecutor(8) as pool:
        read = pool.map(partial(read_index, source, format), sampled)
        indexes = {name: index for name, index in zip(sampled, read, strict=True) if index}
    found = (index.quantization for index in indexes.values())
    tensors = [tensor for index in indexes.values() for tensor in index.tensors]
    quantization = next(filter(None, found), None) or read_quantization(source, config, tensors)

    counts = {name: _count(index.tensors, quantization) for name, index in indexes.items()}
    total = sum(counts.values(), Counter[str]())
    if unread := sum(source.sizes[name] for name in names if name not in indexes):
        total += _estimate(unread, list(counts.values()), config)
    if not total["parameters"]:
        raise source.damaged("the checkpoint holds no tensors", "weights-missing")
    by_dtype = {dtype: total[dtype] for dtype in FLOAT_DTYPES.values()}
    unmappable = [source.sizes[name] for name, index in indexes.items() if not index.mappable]
    return Weights(
        format,
        tuple(files),
        stored_bytes=total["stored"],
        parameters=total["parameters"],
        dtype=max(by_dtype, key=by_dtype.__getitem__),
        plain_values=sum(by_dtype.values()),
        packed_bytes=total["packed"],
        linear_values=total["linear"],
        largest_values=max((tensor.values for tensor in tensors), default=0),
        unmappable_bytes=max(unmappable, default=0),
        has_fused_experts=bool(total["fused"]),
        quantization=quantization,
        estimated=bool(unread),
        expert_values=total["experts"],
        vision_values=total["vision"],
        has_output_layer=any(OUTPUT_LAYER.search(tensor.name) for tensor in tensors),
        layers=_count_layers(tensors, ConfigValues(text_config(config))),
        prediction_layers=len(_prediction_layers(tensors)),
        matrices=list_matrices(tensors, quantization),
    )


def _prediction_layers(tensors: list[Tensor]) -> set[tuple[str, int]]:
    """The multi-token prediction layers, by stack and number. A config may name some that were not saved."""
    named = (IN_A_LAYER.match(tensor.name) for tensor in tensors if PREDICTION_HEAD.search(tensor.name))
    return {(found["stack"], int(found["number"])) for found in named if found}


def _count_layers(tensors: list[Tensor], config: ConfigValues) -> int:
    """The number of layers, without prediction heads. 0 if there are several stacks of layers."""
    stacks = defaultdict[str, set[int]](set)
    heads = _prediction_layers(tensors)
    for tensor in tensors:
        if (found := IN_A_LAYER.match(tensor.name)) and not VISION.search(found["stack"]):
            stacks[found["stack"]].add(int(found["number"]))
    first_head = config.number("layers")
    declared = range(first_head, first_head + max(map(config.number, PREDICTION_HEAD_COUNTS)))
    counts = []
    for stack, numbers in stacks.items():
        layers = [n for n in numbers if (stack, n) not in heads and n not in declared]
        if layers:
            counts.append(max(layers) + 1)
    return counts[0] if len(counts) == 1 else 0


def _sample(source: ModelFiles, names: list[str]) -> list[str]:
    """The shards whose headers are read: those on the disk, and a spread of the others."""
    last = len(names) - 1
    spread = {round(step * last / (SHARDS_TO_FETCH - 1)) for step in range(SHARDS_TO_FETCH)}
    return [name for position, name in enumerate(names) if position in spread or source.is_on_disk(name)]


def read_index(source: ModelFiles, format: str, name: str) -> PickleIndex | None:
    """List a weight file's tensors. None until it is downloaded, if the store sends no parts of files."""
    try:
        if format == "pickle":
            return read_pickle(source, name)
        return PickleIndex(read_safetensors(source, name))
    except StokerError as error:
        if error.cause == "no-ranges":
            return None
        raise


def _count(tensors: list[Tensor], quantization: Quantization | None) -> Counter[str]:
    count = Counter[str]()
    for tensor in tensors:
        count["stored"] += tensor.stored_bytes
        before = count["parameters"]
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
            if quantization and (tensor.dtype in ("U8", "U32") or PACKED_IN_32_BITS.search(tensor.name)):
                count["parameters"] += tensor.stored_bytes * 8 // quantization.bits
            elif tensor.dtype == "I8" or tensor.dtype.startswith("F8"):
                count["parameters"] += tensor.values
        if EXPERTS.search(tensor.name):
            count["experts"] += count["parameters"] - before
        elif VISION.search(tensor.name):
            count["vision"] += count["parameters"] - before
    return count


def _estimate(stored: int, counts: list[Counter[str]], config: Mapping[str, Any]) -> Counter[str]:
    """Estimate the counts of unread shards, from the middle shards or else from the config's dtype."""
    if typical := sum(counts[1:-1] or counts, Counter[str]()):
        return Counter({key: amount * stored // typical["stored"] for key, amount in typical.items()})
    named = config.get("dtype") or config.get("torch_dtype")
    dtype = named if named in ("bfloat16", "float16") else "float32"
    values = stored // (4 if dtype == "float32" else 2)
    return Counter({"stored": stored, "parameters": values, dtype: values, "linear": values * 8 // 10})
