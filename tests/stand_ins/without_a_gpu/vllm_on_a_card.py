"""For tests only: the real vLLM's own choice of kernels, on a pretended card.

Its compiled operators cannot run here. `CompiledOperators` gives their results' shapes, and repeats their checks of shapes.
"""

import functools
import importlib.metadata
import os
import sys
import types
from unittest import mock

import pretended_card
import torch

IS_NEWEST = not importlib.metadata.version("vllm").startswith("0.19.")
EXTENSIONS = """
    _C _C_stable_libtorch _moe_C _moe_C_stable_libtorch _flashmla_C _flashmla_extension_C _flashkda_C _deepselect_C
    vllm_flash_attn._vllm_fa2_C vllm_flash_attn._vllm_fa3_C vllm_flash_attn.cute third_party.triton_kernels
    third_party.fmha_sm100 third_party.tml_fa4
""".split()
MARLIN_TILES = ((64, 128), (128, 64))  # outputs and inputs; one of them must divide the matrix
MACHINE = types.SimpleNamespace(has_toolkit=False)
FAKES = {}  # vLLM's own functions for the shapes of its operators' results


class Launched(Exception):
    """A layer's forward pass has reached its matrix product."""


def check(holds, message):
    if not holds:
        raise RuntimeError(message)


class CompiledOperators(types.ModuleType):
    def __init__(self, capability):
        super().__init__("operators")
        self.capability = 10 * capability[0] + capability[1]

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name.endswith(("_gemm", "_mm")):
            return self._product
        return FAKES.get(name) or pretended_card.hollow(name)

    def _product(self, *_, **__):
        raise Launched

    def cutlass_scaled_mm_supports_fp8(self, capability):
        return capability >= 89

    def cutlass_scaled_mm_supports_block_fp8(self, capability):
        return capability >= 90

    def cutlass_scaled_mm_supports_fp4(self, capability):
        return capability >= 100

    def mxfp4_experts_quant_supported(self, capability):
        return capability >= 100

    def cutlass_group_gemm_supported(self, capability):
        return capability >= 90

    def gptq_marlin_repack(self, weight, *arguments):
        inputs, outputs, bits = [int(value) for value in arguments if not torch.is_tensor(value)][:3]
        fits = any(outputs % tile[0] == 0 and inputs % tile[1] == 0 for tile in MARLIN_TILES)
        check(fits, f"Marlin has no thread tile for size_n = {outputs}, size_k = {inputs}")
        return weight.new_empty((inputs // 16, outputs * bits // 2), dtype=torch.int32)

    awq_marlin_repack = gptq_marlin_repack

    def awq_gemm(self, values, weight, scales, *_):
        outputs, group = weight.shape[1] * 8, values.shape[1] // scales.shape[0]
        check(outputs % 64 == 0, "OC is not multiple of cta_N = 64")
        check(group % 32 == 0, "Group size should be a multiple of 32")
        check(outputs % group == 0, "OC is not multiple of Group size")
        raise Launched

    def cutlass_scaled_mm(self, out, values, weight, *_):
        check(weight.dtype != torch.int8 or self.capability < 100, "Int8 not supported on this architecture")
        raise Launched

    cutlass_scaled_mm_azp = cutlass_scaled_mm


def _keep_fake(name, function):
    function.out = pretended_card.hollow("out")  # The variant that writes into its arguments.
    return FAKES.setdefault(name, function)


def _register_fake(name, *arguments, register=torch.library.register_fake, **options):
    if isinstance(name, str) and name.startswith("_") and "_C::" in name:
        return functools.partial(_keep_fake, name.partition("::")[2])
    return register(name, *arguments, **options)


def prepare():
    """All that is the same for every card, so that a process can fork after it."""
    os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "TORCH_COMPILE_DISABLE": "1"}
    os.environ["HUMMING_DISABLE_PARALLEL_BUILD"] = "1"
    os.environ |= {"VLLM_CACHE_ROOT": os.environ["STOKER_HOME"], "VLLM_LOGGING_LEVEL": "ERROR"}
    sys.modules["kernels"] = None  # It shows through from the environment that lends its torch.
    # These must first see what is really installed.
    import transformers.modeling_utils
    import transformers.processing_utils  # noqa: F401

    pretended_card.hollow_out_triton("3.6.0")
    pretended_card.hollow_out(*(f"vllm.{name}" for name in EXTENSIONS))
    pretended_card.hollow_out(
        "triton_kernels", "torchvision", "cuda", "cutlass", "quack", "tilelang", "humming.kernel"
    )
    pretended_card.hollow_out("flashinfer", "flashinfer_cubin", "torchcodec", "bitsandbytes")
    import bitsandbytes.nn

    bitsandbytes.__version__ = "1"
    bitsandbytes.nn.Int8Params = lambda data, **_: torch.nn.Parameter(data, requires_grad=False)
    if IS_NEWEST:  # The older wheel has no DeepGEMM.
        pretended_card.hollow_out("vllm.third_party.deep_gemm")
    torch.library.register_fake = _register_fake
    import vllm.platforms  # noqa: F401


def pretend(capability):
    pretended_card.pretend(capability, "13.0" if IS_NEWEST else "12.8")
    torch.cuda._is_compiled = lambda: True  # It then counts the cards as follows.
    torch.cuda._device_count_nvml = torch.cuda.device_count
    torch.ops._C = torch.ops._moe_C = CompiledOperators(capability)
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    vllm.platforms.current_platform = NonNvmlCudaPlatform()
    from vllm.utils import deep_gemm, flashinfer

    flashinfer.has_flashinfer = lambda: MACHINE.has_toolkit
    flashinfer.has_nvidia_artifactory = lambda: True
    if IS_NEWEST:
        deep_gemm._deep_gemm_nvcc_path = lambda: "nvcc" if MACHINE.has_toolkit else None
        deep_gemm._nvcc_version = lambda _: (13, 0)
        _pretend_for_humming(capability)
    from vllm.model_executor.layers.quantization.utils import mxfp4_utils

    mxfp4_utils._swizzle_mxfp4 = _swizzle


def _swizzle(weight, scales, *_, **__):
    """Weights in the layout of the package triton_kernels, which is hollow."""
    weight, scales = (mock.MagicMock(storage=mock.Mock(data=tensor)) for tensor in (weight, scales))
    return weight, None, scales


def set_toolkit(is_installed):
    """With a CUDA toolkit, vLLM also uses FlashInfer and DeepGEMM, which compile their kernels with it."""
    from vllm.utils import deep_gemm, flashinfer

    if is_installed == MACHINE.has_toolkit:
        return
    MACHINE.has_toolkit = is_installed
    for value in (*vars(deep_gemm).values(), *vars(flashinfer).values()):
        if isinstance(value, functools._lru_cache_wrapper):
            value.cache_clear()


def _pretend_for_humming(capability):
    import humming.config.config
    import humming.device
    import humming.forward
    import humming.tune

    major, minor = capability
    card = types.SimpleNamespace(
        index=0, name="Pretended", is_ppu=False, sm_major=major, sm_minor=minor, sm_version=10 * major + minor,
        sm_count=128, l2_cache_size=2**40,
    )  # fmt: skip
    humming.device._get_device_info_extension = lambda: types.SimpleNamespace(_DeviceInfo=lambda _: card)
    humming.device.DeviceInfo.__new__ = lambda *_: card
    for module in [module for name, module in sys.modules.items() if name.startswith("humming.")]:
        if "init_humming_launcher" in vars(module):
            module.init_humming_launcher = lambda: None
    humming.config.config._cuda_compiler_version = lambda _: (13, 0)
    humming.tune.get_heuristics_config = lambda *_, **__: []  # It takes seconds, and refuses nothing.
    humming.forward.humming_forward = torch.ops._C._product
