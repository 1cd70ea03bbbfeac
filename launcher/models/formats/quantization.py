"""How a checkpoint is quantised: from its config, a side file, or the tensors themselves."""

from collections.abc import Iterable, Mapping
from typing import Any

from launcher.models.formats.tensors import FLOAT_DTYPES, Tensor
from launcher.models.model import Quantization
from launcher.models.model_files import ModelFiles
from launcher.models.quantization import weight_schemes

DEFAULT_BITS = {"fp8": 8, "fbgemm_fp8": 8, "smooth_quant": 8, "eetq": 8, "modelopt": 8}
# Checkpoints from before transformers knew these formats describe themselves in a file of their own.
KNOWN_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
UNKNOWN_SIDE_FILES = {
    "hf_quant_config.json": "ModelOpt",
    "quantization_map.json": "Quanto",
    "quanto_qmap.json": "Quanto",
    "quant_model_description.json": "msModelSlim",
    "quantization_config.json": "unknown",
}
BITSANDBYTES_KEYS = ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type")
SMALLEST_FLAT_MATRIX = 2**16
BUFFERS = ("bias", "mask", "_ids", "index")  # integers in any model; `attn.bias` is a causal mask


def read_quantization(
    source: ModelFiles, config: Mapping[str, Any], tensors: Iterable[Tensor]
) -> Quantization | None:
    options = _described(source, config)
    packed = [tensor for tensor in tensors if _is_packed(tensor)]
    if isinstance(mlx := config.get("quantization"), dict) and "group_size" in mlx:
        return Quantization("MLX", _bits(mlx) or 4, unreadable="config.json has MLX's `quantization` table")
    if options.get("quant_method") or any(key in options for key in BITSANDBYTES_KEYS):
        return _known(options)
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


def _described(source: ModelFiles, config: Mapping[str, Any]) -> dict[str, Any]:
    tables = [config, *(value for value in config.values() if isinstance(value, dict))]
    for table in tables:
        if isinstance(options := table.get("quantization_config"), dict) and options:
            return options
    for file, implied in KNOWN_SIDE_FILES.items():
        if described := source.read_json(file):
            return {"quant_method": implied, **described}
    return {}


def _known(options: Mapping[str, Any]) -> Quantization:
    method = str(options.get("quant_method") or "bitsandbytes").lower()
    if method == "bitsandbytes":
        return Quantization(method, 8 if options.get("load_in_8bit") else 4, options=options)
    return Quantization(method, _bits(options) or DEFAULT_BITS.get(method, 4), options=options)


def _bits(options: Mapping[str, Any]) -> int | None:
    stated = [options.get("bits"), options.get("w_bit")]
    stated += [scheme.get("num_bits") for scheme in weight_schemes(options)]
    return next((bits for bits in stated if isinstance(bits, int) and bits > 0), None)
