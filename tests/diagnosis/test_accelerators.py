"""Failures of AMD, Intel and new NVIDIA cards, of WSL2, and of splits over several cards."""

import pytest

from launcher.diagnosis import diagnose_text

TOO_OLD = "RuntimeError: FlashInfer requires GPUs with sm75 or higher"
LOGS = {
    "device-unsupported": (
        "RuntimeError: HIP error: device kernel image is invalid",
        "rocBLAS error: Cannot read /toy/TensileLibrary.dat: Illegal seek for GPU arch : gfx1032",
        "ggml_vulkan: device Vulkan0 does not support 16-bit storage.",
        "No kernel named _ZTS3toy was foundException caught at file:ggml-sycl.cpp, line:1",
        "OutOfResources: out of resource: shared memory, Required: 98304, Hardware limit: 65536.",
        "ValueError: The toy kernel requires gfx950",
        "ValueError: The toy kernel requires SM100",
        "KeyError: Unknown GPU architecture: gfx1012",
        f"GPU 0: Tesla V100\n{TOO_OLD}",
    ),
    "driver-too-old": (
        "RuntimeError: CUDA error: device kernel image is invalid",
        "CUDA error: the provided PTX was compiled with an unsupported toolchain.",
    ),
    "device-not-visible": (
        "what():  vk::createInstance: ErrorIncompatibleDriver",
        "what():  No device of requested type available.",
        "rocBLAS error: Could not initialize Tensile host: No devices found",
        "nvidia-container-cli: initialization error: WSL environment detected but no adapters were found",
    ),
    "jit-build-failed": (
        TOO_OLD,
        "RuntimeError: No supported CUDA architectures found for major versions [12].",
        "nvcc fatal   : Unsupported gpu architecture 'compute_120'",
        "toy.py:1:0: error: failed to legalize operation 'tt.dot'",
        "error: LLVM Translation failed for operation: toy.cast",
        "The program was built for 1 devices",
        "ggml_vulkan: compute pipeline creation failed for toy: ErrorOutOfHostMemory",
    ),
    "parallel-indivisible": (
        "RuntimeError: size_n = 160 is not divisible by tile_n_size = 64",
        "ValueError: Failed to find a kernel that can implement the WNA16 linear layer. Reasons:\n"
        "Weight input_size_per_partition = 7392 is not divisible by min_thread_k = 128.",
        "ValueError: The input_size of down's weight = 192 is not divisible by weight quantization block_k",
        "RuntimeError: size_k must divisible by BLOCK_SIZE_K",
        "(Worker_TP1 pid=2) RuntimeError: Invalid thread config: thread_k = -1",
    ),
    "quantization-unsupported": ("RuntimeError: Invalid thread config: thread_k = -1",),
    "out-of-memory": (
        "ggml_backend_sycl_buffer_type_alloc_buffer: can't allocate 9 Bytes of memory on device",
    ),
}


@pytest.mark.parametrize(("cause", "log"), [(cause, log) for cause, logs in LOGS.items() for log in logs])
def test_the_cause_is_named_and_confirmed(cause: str, log: str) -> None:
    finding = diagnose_text(log)
    assert finding is not None
    assert (finding.cause.id, finding.confirmed) == (cause, True)
