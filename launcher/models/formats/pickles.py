"""The index of a PyTorch pickle, read without torch and without running it.

Every name that the pickle asks for is answered with an inert stand-in from this module, or refused.
"""

import io
import math
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from launcher.errors import StokerError
from launcher.models.formats.tensors import Tensor
from launcher.models.model import Quantization
from launcher.models.model_files import HEADER_LIMIT, ModelFiles
from launcher.units import size
from launcher.workers.conversion import layout

# By the name of torch's storage class or dtype: the safetensors name, and bytes per value.
DTYPES = {
    **dict.fromkeys(("BFloat16Storage", "bfloat16"), ("BF16", 2)),
    **dict.fromkeys(("HalfStorage", "float16"), ("F16", 2)),
    **dict.fromkeys(("FloatStorage", "float32"), ("F32", 4)),
    **dict.fromkeys(("DoubleStorage", "float64"), ("F64", 8)),
    **dict.fromkeys(("LongStorage", "int64"), ("I64", 8)),
    **dict.fromkeys(("IntStorage", "int32"), ("I32", 4)),
    **dict.fromkeys(("ShortStorage", "int16"), ("I16", 2)),
    **dict.fromkeys(("CharStorage", "int8"), ("I8", 1)),
    **dict.fromkeys(("BoolStorage", "bool"), ("BOOL", 1)),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), ("F8_E4M3", 1)),
}
TORCH_MODULES = ("torch", "torch._utils", "torch._tensor", "torch.storage")
HARMLESS = {"_codecs.encode", "builtins.set", "__builtin__.set", "builtins.bytearray", "collections.Counter"}
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


@dataclass
class PickleIndex:
    tensors: list[Tensor] = field(default_factory=list)
    quantization: Quantization | None = None
    mappable: bool = True


@dataclass(frozen=True)
class _View:
    storage: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def tensor(self, name: str) -> Tensor:
        dtype, width = DTYPES.get(self.dtype, ("U8", 1))
        return Tensor(name, dtype, self.shape, math.prod(self.shape) * width)


@dataclass(frozen=True)
class _Name:
    """A global of the pickle. Calling it builds a description, and does nothing else."""

    name: str

    def __call__(self, *args: Any) -> Any:
        match self.name:
            case "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3":
                (dtype, key), offset, shape, stride = args[:4]
                dtype = args[6].name if self.name.endswith("v3") else dtype
                return _View(key, dtype, int(offset), tuple(map(int, shape)), tuple(stride))
            case "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return args[0]
            case "_rebuild_from_type_v2":
                return args[0](*args[2])
            case "Size":
                return tuple(args[0])
        return self

    def __str__(self) -> str:
        return f"torch.{self.name}"


class _NeedsCode(Exception):
    pass


class _InertUnpickler(pickle._Unpickler):  # The C version allocates as much memory as a memo index says.
    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.storage_bytes: dict[str, int] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return lambda *items: OrderedDict(*items)
        if module in TORCH_MODULES or f"{module}.{name}" in HARMLESS:
            return _Name(name)
        raise _NeedsCode(f"{module}.{name}")

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        _, storage_class, key, _, values = pid[:5]
        self.storage_bytes[key] = values * DTYPES.get(storage_class.name, ("U8", 1))[1]
        return storage_class.name, key


def read_pickle(source: ModelFiles, name: str) -> PickleIndex:
    is_zip = source.start_of(name).startswith(b"PK")
    try:
        with source.open(name) as file:
            loaded = _load_zip(file) if is_zip else _load_legacy(file, source.actual_size(name))
        return _index(loaded, is_zip)
    except _NeedsCode as error:
        raise StokerError("weights-non-tensor", *layout.needs_code(name, str(error))) from None
    except layout.NotUnderstood as error:
        raise StokerError("weights-non-tensor", f"{name}: {error}", layout.NOT_UNDERSTOOD_FIX) from None
    except StokerError:
        raise
    except Exception as error:  # A damaged pickle can fail in any way at all.
        raise source.damaged(f"{name} is truncated, or is not a PyTorch checkpoint ({error})") from error


def _load_zip(file: BinaryIO) -> Any:
    with zipfile.ZipFile(file) as archive:
        entries = [entry for entry in archive.infolist() if entry.filename.endswith("/data.pkl")]
        if not entries or entries[0].file_size > HEADER_LIMIT:
            raise ValueError(f"it has no index within the limit of {size(HEADER_LIMIT)}")
        return _InertUnpickler(io.BytesIO(archive.read(entries[0]))).load()


def _load_legacy(file: BinaryIO, length: int) -> Any:
    """Load the format before PyTorch 1.6: a magic number, a version, system facts, the object, storages."""
    bounded = _Bounded(file)
    if _InertUnpickler(bounded).load() != LEGACY_MAGIC:
        raise ValueError("it has no magic number")
    for _ in ("version", "system facts"):
        _InertUnpickler(bounded).load()
    reader = _InertUnpickler(bounded)
    loaded = reader.load()
    _InertUnpickler(bounded).load()
    if length < file.tell() + sum(8 + stored for stored in reader.storage_bytes.values()):
        raise ValueError("its tensors end early")
    return loaded


class _Bounded:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def read(self, amount: int) -> bytes:
        if self._file.tell() + amount > HEADER_LIMIT:
            raise ValueError(f"its index is over the limit of {size(HEADER_LIMIT)}")
        return self._file.read(amount)

    def readline(self) -> bytes:
        return self._file.readline(1024)


def _index(loaded: Any, mappable: bool) -> PickleIndex:
    contents = layout.classify(loaded, lambda value: isinstance(value, _View))
    index = PickleIndex(mappable=mappable)
    tied_once = {view: name for name, view in reversed(contents.tensors.items())}
    index.tensors = [view.tensor(name) for view, name in tied_once.items()]
    for name, weight in contents.quantized.items():
        index.tensors += [weight.packed.tensor(name), weight.absmax.tensor(f"{name}.absmax")]
        if weight.nested:
            index.tensors.append(weight.nested.absmax.tensor(f"{name}.nested_absmax"))
        options = {"bnb_4bit_quant_type": weight.kind, "bnb_4bit_use_double_quant": bool(weight.nested)}
        index.quantization = Quantization("bitsandbytes", 4, legacy=True, options=options)
    return index
