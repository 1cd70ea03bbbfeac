"""Finds weights that float16 cannot hold, by reading their exponents straight from the files."""

from array import array
from pathlib import Path

from launcher.models.formats.tensors import list_tensors
from launcher.provisioning.checksums import Poll
from launcher.report import Stage
from launcher.units import MIB

WIDTHS = {"BF16": 2, "F32": 4}
CHUNK = 4 * MIB
# A bfloat16 is the top half of a float32. Its top byte is the sign and seven bits of the exponent.
BELOW_32768 = bytes(byte for byte in range(256) if byte & 0x7F < 0x47)
FIRST_TOO_LARGE = 0x4780  # 65536; float16 ends at 65504
INFINITY = 0x7F80  # float16 has it too, and NaN
MASK_CONSTANTS = ("masked_bias",)


class ExceedsFloat16(Exception):
    """A tensor has values that float16 cannot hold. The argument is its name."""


def check_float16_range(folder: Path, stage: Stage, poll: Poll) -> None:
    for path in sorted(path for path in folder.iterdir() if path.suffix.lower() == ".safetensors"):
        with open(path, "rb") as file:
            for tensor in list_tensors(path):
                if tensor.dtype not in WIDTHS or tensor.name.endswith(MASK_CONSTANTS):
                    continue
                file.seek(tensor.offset)
                for start in range(0, tensor.stored_bytes, CHUNK):
                    poll()
                    chunk = file.read(min(CHUNK, tensor.stored_bytes - start))
                    if _has_too_large(chunk, WIDTHS[tensor.dtype]):
                        raise ExceedsFloat16(tensor.name)
                    stage.done += len(chunk)


def _has_too_large(chunk: bytes, width: int) -> bool:
    if not chunk[width - 1 :: width].translate(None, BELOW_32768):
        return False
    top_halves = array("H", chunk)[width // 2 - 1 :: width // 2]
    return any(FIRST_TOO_LARGE <= half & 0x7FFF < INFINITY for half in top_halves)
