"""For tests only: lets an engine's Python build and prepare its layers as on an NVIDIA card, without one.

Tensors are on torch's meta device, so they have shapes and no values. Compiled modules are hollow.
"""

import contextlib
import importlib.abc
import importlib.machinery
import sys
import types

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

MEMORY = 80 * 2**30
META = torch.device("meta")


class HollowType(type):
    """A class that has every attribute, and that can be called, indexed or used as a decorator."""

    def __getattr__(cls, name):
        if name.startswith("__") and name != "__post_init__":
            raise AttributeError(name)
        setattr(cls, name, hollow(name))
        return getattr(cls, name)

    def __call__(cls, *arguments, **options):
        if "is_hollow" not in vars(cls):  # The engine's own subclass of one.
            return super().__call__(*arguments, **options)
        return cls

    def __getitem__(cls, _):
        return cls

    def __iter__(cls):
        return iter(())


def hollow(name):
    return HollowType(name, (), {"is_hollow": True})


class HollowModule(types.ModuleType):
    __file__ = "hollow"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, hollow(name))
        return getattr(self, name)


class HollowPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names):
        self.prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name, *_):
        if f"{name}.".startswith(self.prefixes):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return HollowModule(spec.name)

    def exec_module(self, module):
        pass


def hollow_out(*packages):
    sys.meta_path.insert(0, HollowPackages(packages))


class TritonKernel:
    """What @triton.jit makes. A launch does nothing."""

    def __init__(self, function):
        self.fn = self.__wrapped__ = function
        self.__name__ = function.__name__
        self.arg_names = list(function.__code__.co_varnames[: function.__code__.co_argcount])

    def __getitem__(self, grid):
        return lambda *_, **__: None


def hollow_out_triton(version):
    import torch._dynamo
    import torch._inductor.runtime.triton_compat  # noqa: F401  torch must first see that there is none.

    hollow_out("triton")
    import triton
    import triton.backends
    import triton.language

    triton.__version__ = version
    triton.jit = lambda function=None, **_: TritonKernel(function) if function else TritonKernel
    triton.autotune = triton.heuristics = lambda *_, **__: lambda kernel: kernel
    triton.Config = lambda sizes, num_warps=4, num_stages=3, **_: types.SimpleNamespace(
        kwargs=sizes, num_warps=num_warps, num_stages=num_stages
    )
    triton.cdiv = lambda size, part: -(-size // part)
    triton.next_power_of_2 = lambda size: 1 << (size - 1).bit_length()
    triton.language.constexpr = type("constexpr", (), {"__new__": lambda _, value: value})
    driver = types.SimpleNamespace(is_active=lambda: True)
    triton.backends.backends = {"nvidia": types.SimpleNamespace(driver=driver)}


def pretend(capability, cuda):
    """Makes torch answer as a build for this CUDA does on a card of this capability, such as (8, 6)."""
    card = types.SimpleNamespace(
        name="Pretended",
        major=capability[0],
        minor=capability[1],
        multi_processor_count=128,
        total_memory=MEMORY,
        is_integrated=False,
        shared_memory_per_block_optin=99 * 1024,
    )
    answers = {
        "current_device": 0,
        "device_count": 8,
        "get_device_capability": tuple(capability),
        "get_device_name": card.name,
        "get_device_properties": card,
        "is_current_stream_capturing": False,
        "is_bf16_supported": capability[0] >= 8,
        "mem_get_info": (MEMORY, MEMORY),
        "device": contextlib.nullcontext(),
        "current_stream": hollow("stream"),
        **dict.fromkeys(("empty_cache", "set_device", "set_stream", "synchronize")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.empty_cache = torch.accelerator.synchronize = lambda *_: None
    torch.cuda.Stream = torch.cuda.Event = torch.Event = hollow("stream")
    torch.Tensor.is_cuda = property(lambda tensor: tensor.is_meta)
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor.to(META)
    torch.version.cuda = cuda


class CudaIsMeta(TorchFunctionMode):
    def __torch_function__(self, function, _, arguments=(), options=None):
        options = dict(options or {})
        options.pop("pin_memory", None)
        if "device" in options:
            options["device"] = _meta_for_cuda(options["device"])
        if function is torch.Tensor.to:
            arguments = tuple(map(_meta_for_cuda, arguments))
        if (
            function is torch.Tensor.new_tensor and options.get("dtype") == torch.int64
        ):  # sizes, which are read again
            return torch.tensor(arguments[1], device="cpu")
        if (
            function is torch.Tensor.repeat_interleave
            and torch.is_tensor(arguments[1])
            and not arguments[1].is_meta
        ):
            options["output_size"] = int(arguments[1].sum())
            arguments = (arguments[0], arguments[1].to(META))
        return function(*arguments, **options)


def _meta_for_cuda(device):
    is_cuda = isinstance(device, (str, torch.device)) and str(device).startswith("cuda")
    return META if is_cuda or type(device) is int else device


class AllOnes(TorchDispatchMode):
    """Where code reads a value from the device, it is 1. Of a test of values, "all" holds and "any" does not."""

    last_reduction = None

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        options = options or {}
        first = arguments[0] if arguments else None
        if not isinstance(first, torch.Tensor) or not first.is_meta:
            return operator(*arguments, **options)
        name = operator.overloadpacket.__name__
        if name in ("any", "all"):
            self.last_reduction = name
        if name == "_local_scalar_dense" and first.dtype == torch.bool:
            reduction, self.last_reduction = self.last_reduction, None
            return reduction != "any"
        if name == "index" and any(index is not None and index.dtype == torch.bool for index in arguments[1]):
            return first.new_empty(1)
        if name == "_local_scalar_dense":
            return torch.ones((), dtype=first.dtype, device="cpu").item()
        if name in ("equal", "allclose"):
            return True
        if name == "_unique2":
            return (first.new_empty(1),) * 3
        if name == "_to_copy" and options.get("device") == torch.device("cpu"):
            return torch.ones(first.shape, dtype=options.get("dtype") or first.dtype, device="cpu")
        return operator(*arguments, **options)
