"""Which quantised checkpoints upstream's converter unpacks to 16 bits, and which it keeps as they are.

The methods come from its code, through a table. The conditions here are those under which that code is right.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from launcher.backend import Model

from ..install.features import read_table

Options = Mapping[str, Any]


class KeptFormat(NamedTuple):
    """A 4-bit format that llama.cpp has too, so the converter only reorders its bytes."""

    name: str
    bits: float  # with the scales
    block: int  # The length of a row must be a multiple of it.


MXFP4 = KeptFormat("MXFP4", 4.25, 32)
NVFP4 = KeptFormat("NVFP4", 4.5, 64)
NVFP4_ALGORITHMS = {"NVFP4", "W4A16_NVFP4"}
FP8_ALGORITHMS = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"}
PACKED_NVFP4 = "nvfp4-pack-quantized"
# NVFP4 tensors bypass the code that reorders a family's weights. These need none, or have their own for it.
KEEP_NVFP4 = """
    gemma4_text llama mistral nemotron_h qwen2 qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe
""".split()


def kept_format(model: Model) -> KeptFormat | None:
    stored = model.weights.quantization
    if stored is None or model.weights.format == "gguf":
        return None
    if stored.method == "mxfp4":
        return MXFP4
    if stored.method == "modelopt" and _algorithms(stored.options) & NVFP4_ALGORITHMS:
        return NVFP4
    if stored.method == "compressed-tensors" and PACKED_NVFP4 in _formats(stored.options):
        return NVFP4
    return None


def unreadable_part(model: Model) -> str | None:
    """The checkpoints like this one that the converter cannot read, in words. None if it can."""
    stored = model.weights.quantization
    if stored is None:
        return None
    detail: str | None = ""
    if stored.method == "mxfp4":
        detail = None if model.architecture in read_table()["repacks mxfp4"] else f"of {model.architecture}"
    elif stored.method in read_table()["unpacked methods"]:
        detail = OBJECTIONS[stored.method](stored.options)
    if detail is None and (kept := kept_format(model)):
        detail = _against_keeping(model, kept)
    return None if detail is None else f"{stored.label} checkpoints {detail}".rstrip()


def _against_keeping(model: Model, kept: KeptFormat) -> str | None:
    shape = model.shape
    if model.pooling:
        return f"in {kept.name} that {model.task}"
    if kept is NVFP4 and model.text_type not in KEEP_NVFP4:
        return f"of {model.architecture} in NVFP4"
    rows = (shape.hidden, shape.expert_intermediate or shape.intermediate, shape.heads * shape.head_size)
    if any(length % kept.block for length in rows):
        return f"in {kept.name} with rows that are no multiple of {kept.block}"
    return None


def _against_gptq(options: Options) -> str | None:
    layout = "marlin" if options.get("is_marlin_format") else options.get("checkpoint_format", "gptq")
    if layout not in ("gptq", "gptq_v2"):
        return f"in the {layout} layout"
    if options.get("bits") not in (2, 4, 8):
        return f"of {options.get('bits')} bits"
    exceptions = _tables(options.get("dynamic"))
    if any(table.get("bits", options["bits"]) != options["bits"] for table in exceptions):
        return "whose layers differ in bits"
    return None


def _against_compressed_tensors(options: Options) -> str | None:
    groups = _tables(options.get("config_groups"))
    sparsity = options.get("sparsity_config")
    if options.get("transform_config"):
        return "with rotated weights"
    if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        return f"in the {sparsity['format']} format"
    if PACKED_NVFP4 in _formats(options):
        others = _formats(options) - {PACKED_NVFP4, "mixed-precision", "float-quantized"}
        return f"that mix NVFP4 with {min(others)}" if others else None
    if options.get("format") not in read_table()["unpacked compressed-tensors formats"]:
        return f"in the {options.get('format')} format"
    if len(groups) != 1 or not isinstance(groups[0].get("weights"), dict):
        return "without exactly one scheme for the weights"
    return _against_scheme(groups[0]["weights"], is_packed=options["format"] == "pack-quantized")


def _against_scheme(scheme: Options, is_packed: bool) -> str | None:
    strategies = ["group"] if is_packed else ["channel", "block"]
    if not is_packed and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8):
        strategies.append("tensor")
    if scheme.get("strategy") not in strategies:
        return f"with a scale for each {scheme.get('strategy')}"
    if is_packed and scheme.get("type", "int") != "int":
        return f"with packed {scheme['type']} values"
    if scheme.get("actorder") in ("group", "dynamic", True):
        return "whose groups are in activation order"
    if not is_packed and scheme.get("symmetric") is False:
        return "with zero points"
    return None


def _against_modelopt(options: Options) -> str | None:
    others = _algorithms(options) - NVFP4_ALGORITHMS - FP8_ALGORITHMS
    return f"in {min(others)}" if others else None


def _against_blocks(options: Options) -> str | None:
    return None if options.get("weight_block_size") else "that state no weight_block_size"


def _tables(named: object) -> list[Options]:
    return [table for table in named.values() if isinstance(table, dict)] if isinstance(named, dict) else []


def _formats(options: Options) -> set[str]:
    """The formats of a compressed-tensors checkpoint: its own, and those of a mixed one's groups."""
    groups = _tables(options.get("config_groups")) if options.get("format") == "mixed-precision" else []
    return {str(table.get("format")) for table in (options, *groups)}


def _algorithms(options: Options) -> set[str]:
    """The algorithms of a ModelOpt checkpoint: its own, or those of a mixed one's layers."""
    return {str(table.get("quant_algo")) for table in _tables(options.get("quantized_layers")) or [options]}


# For each method in the table: what the converter cannot read about a checkpoint, or None.
OBJECTIONS: dict[str, Callable[[Options], str | None]] = {
    "bitnet": lambda _: "of ternary weights",  # Its code for them fails on tensors that are read lazily.
    "bsgemm-moe": _against_blocks,
    "compressed-tensors": _against_compressed_tensors,
    "fp8": lambda _: None,
    "gptq": _against_gptq,
    "modelopt": _against_modelopt,
    "modelopt_mixed": _against_modelopt,
    "mxfp8": _against_blocks,
}
