"""How a checkpoint is quantised: from its config, a side file, or the tensors themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from launcher.models.formats.tensors import FLOAT_DTYPES, Tensor
from launcher.models.model_files import ModelFiles
from launcher.models.quantization import Quantization, weight_schemes

DEFAULT_BITS = {"bitnet": 2} | dict.fromkeys(
    ("fp8", "fbgemm_fp8", "mxfp8", "bsgemm-moe", "smooth_quant", "eetq"), 8
)
# Other names that tools write for the same checkpoints.
ALIASES = {
    "auto_gptq": "gptq",
    "gptq_marlin": "gptq",
    "auto_awq": "awq",
    "awq_marlin": "awq",
    "auto_round": "auto-round",
    "intel/auto-round": "auto-round",
    "compressed_tensors": "compressed-tensors",
}
# What engines insist on finding in a description, and what its absence meant to the tool that wrote it.
IMPLIED: dict[str, dict[str, Any]] = {
    "gptq": {"group_size": -1, "desc_act": False, "sym": True},
    "awq": {"zero_point": True},
}
OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
# Checkpoints from before transformers knew these formats describe themselves in a file of their own.
KNOWN_SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
}
MODELOPT_FILE = "hf_quant_config.json"
FIRST_MODELOPT_ALGORITHMS = ("FP8", "NVFP4")  # Engines know later ones only in config.json.
UNKNOWN_SIDE_FILES = {
    MODELOPT_FILE: "ModelOpt",
    "quantization_map.json": "Quanto",
    "quanto_qmap.json": "Quanto",
    "quant_model_description.json": "msModelSlim",
    "quantization_config.json": "unknown",
}
BITSANDBYTES_KEYS = ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type")
SMALLEST_FLAT_MATRIX = 2**16
BUFFERS = ("bias", "mask", "_ids", "index")  # integers in any model; `attn.bias` is a causal mask


def read_quantization(
    source: ModelFiles, config: Mapping[str, Any], tensors: Sequence[Tensor]
) -> Quantization | None:
    options = _in_config(config)
    packed = [tensor for tensor in tensors if _is_packed(tensor)]
    if isinstance(mlx := config.get("quantization"), dict) and "group_size" in mlx:
        return Quantization("MLX", _bits(mlx) or 4, unreadable="config.json has MLX's `quantization` table")
    if (options or packed or not tensors) and (modelopt := _modelopt(source, options)):
        return modelopt
    if options.get("quant_method") or any(key in options for key in BITSANDBYTES_KEYS):
        return _known(options)
    # If no header could be read before the download, the file is all that there is to go by.
    if (packed or not tensors) and (described := _in_side_file(source)):
        return described
    if not packed:
        return None  # Tools often copy these descriptions along with weights that they have dequantised.
    side_file = next(filter(source.find, UNKNOWN_SIDE_FILES), "")
    is_mlx = packed[0].dtype == "U32" and packed[0].name.endswith(".weight")
    method = "MLX" if is_mlx else UNKNOWN_SIDE_FILES.get(side_file, "unknown")
    evidence = f"{packed[0].name} is stored as {packed[0].dtype}"
    if side_file:
        evidence += f", see {side_file}"
    return Quantization(method, _bits(options) or 8, unreadable=evidence)


def _is_packed(tensor: Tensor) -> bool:
    if tensor.dtype in (*FLOAT_DTYPES, "BOOL") or tensor.name.endswith(BUFFERS):
        return False
    is_large = len(tensor.shape) >= 2 or tensor.values >= SMALLEST_FLAT_MATRIX
    return is_large and (tensor.dtype != "I64" or "weight" in tensor.name)  # I64 is mostly for lookup tables.


def _in_config(config: Mapping[str, Any]) -> dict[str, Any]:
    tables = [config, *(value for value in config.values() if isinstance(value, dict))]
    for key in ("quantization_config", "compression_config"):
        for table in tables:
            if isinstance(options := table.get(key), dict) and options:
                return options
    return {}


def _in_side_file(source: ModelFiles) -> Quantization | None:
    for file, implied in KNOWN_SIDE_FILES.items():
        described = source.read_json(file)
        method = described.get("quant_method") or implied
        if described and method:
            return replace(_known({**described, "quant_method": method}), restated=file)
    return None


def _modelopt(source: ModelFiles, in_config: Mapping[str, Any]) -> Quantization | None:
    """ModelOpt's description. Older releases write only a side file, and newer ones leave a part there."""
    method = str(in_config.get("quant_method") or "").lower()
    if method and not method.startswith("modelopt"):
        return None
    side_file = source.read_json(MODELOPT_FILE)
    options: dict[str, Any] = {}
    for table in (side_file.get("quantization"), in_config, in_config.get("quantization")):
        if isinstance(table, dict):
            options |= table
    if not options.get("quant_algo"):
        return None
    options["quant_method"] = "modelopt"
    layers = options.get("quantized_layers")
    tables = [options, *(layers.values() if isinstance(layers, dict) else ())]
    algorithms = {str(table.get("quant_algo")) for table in tables if isinstance(table, dict)}
    stored = Quantization("modelopt", 4 if any("4" in name for name in algorithms) else 8, options=options)
    producer = (in_config or side_file).get("producer")
    is_signed = isinstance(producer, dict) and producer.get("name") == "modelopt"
    is_nested = not in_config or "quantization" in in_config
    if method or (
        is_signed and is_nested and str(options["quant_algo"]).upper() in FIRST_MODELOPT_ALGORITHMS
    ):
        return stored
    return replace(stored, restated="config.json" if in_config else MODELOPT_FILE)


def _known(stated: Mapping[str, Any]) -> Quantization:
    method = str(stated.get("quant_method") or "bitsandbytes").lower()
    if method == "bitsandbytes":
        return Quantization(method, 8 if stated.get("load_in_8bit") else 4, options=stated)
    method = ALIASES.get(method, method)
    options = {OLD_KEYS.get(key, key): value for key, value in stated.items()}
    options = {**IMPLIED.get(method, {}), **options, "quant_method": method}
    bits = _bits(options) or DEFAULT_BITS.get(method, 4)
    return Quantization(method, bits, options=options, restated=None if options == stated else "config.json")


def _bits(options: Mapping[str, Any]) -> int | None:
    """The fewest that any layer has, since those are the layers that are packed."""
    stated = [options.get("bits"), *(scheme.get("num_bits") for scheme in weight_schemes(options))]
    return min((bits for bits in stated if isinstance(bits, int) and bits > 0), default=None)
