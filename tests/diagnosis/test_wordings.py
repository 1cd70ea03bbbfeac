"""The less common ways in which engines word a cause, and healthy lines that resemble them."""

import pytest

from launcher.diagnosis import diagnose_text

WORDINGS = {
    "architecture-unsupported": (
        "ModuleNotFoundError: No module named 'atb_llm.models.toy'",
        "AssertionError: 'toy' is not supported. The supported models are: ['a', 'b']",
    ),
    "context-too-long": (
        "[ERROR] This model's maximum input ids length cannot be greater than 8",
        "ValueError: However, the model's context length is only 8 tokens",
        "Token indices sequence length is longer than allowed\nIndexError: index out of range in self",
    ),
    "dependency-conflict": (
        "RuntimeError: read binary_info_config.json failed, check if the opp_kernel package is installed",
        "ValueError: 'ToyConfig' is already used by a Transformers model.",
    ),
    "device-not-visible": (
        "ValueError: 4 GPUs were requested but only 1 is visible",
        'level=INFO msg="cuda driver library init failure: 999"\n'
        'level=INFO msg="no compatible GPUs were discovered"\nlevel=INFO msg="inference compute"',
    ),
    "device-unsupported": (
        "ERROR Shard process was signaled to shutdown with signal 4 rank=0",
        "run.sh: line 2: 7 Illegal instruction ./toy",
    ),
    "driver-too-old": (
        "UserWarning: cudaGetDeviceCount gave Error 803\nRuntimeError: No CUDA GPUs are available",
    ),
    "dtype-overflow": (
        "llama-sampler.cpp:9: Assertion `found' failed.",
        "Failed to sample token\nmax = nan",
    ),
    "dtype-unsupported": ("RuntimeError: cutlassF: no kernel found to launch!",),
    "host-out-of-memory": ("toy.service: Main process exited, code=killed, status=9/KILL",),
    "hub-unreachable": ("error: cannot make GET request: timeout",),
    "model-gated": ("error from HF API, response code: 403, data: {}",),
    "model-not-found": ("error from HF API, response code: 404, data: {}",),
    "out-of-memory": ("RuntimeError: backend returned UR_RESULT_ERROR_OUT_OF_RESOURCES",),
    "parallel-indivisible": ("AssertionError: tp should be 2^n",),
    "permission-denied": (
        "failed to open GGUF file '/m/toy.gguf' (Permission denied)",
        "[ERROR] Current permission is 7, but required no greater than 5",
    ),
    "port-in-use": ("Error: listen tcp 127.0.0.1:81: bind: Adresse schon vergeben",),
    "quantization-unsupported": (
        "error loading model: unknown tensor type 99",
        "NotImplementedError: No Fp8 MoE backend supports this card",
    ),
    "remote-code-required": ("ValueError: Tokenizer class QWenTokenizer does not exist",),
    "shm-too-small": ("worker died (exit code: -7)",),
    "weights-corrupt": ("AssertionError: Attempted to load weight (3) into parameter (4)",),
    "weights-missing": ("RuntimeError: failed to locate weight files in /m",),
    "weights-non-tensor": ("AttributeError: 'Settings' object has no attribute 'data_ptr'",),
}


@pytest.mark.parametrize(("cause", "log"), [(cause, log) for cause, logs in WORDINGS.items() for log in logs])
def test_a_wording_is_known(cause: str, log: str) -> None:
    finding = diagnose_text(log)
    assert finding is not None
    assert finding.cause.id == cause


@pytest.mark.parametrize(
    "log",
    [
        'level=INFO msg="no compatible GPUs were discovered"\nlevel=INFO msg="inference compute" library=cpu',
        "ggml_cuda_init: failed to initialize CUDA: no device\nmain: model loaded",
        "llama_context: 9 > 8 -- possible training context overflow",
        "0.00.100.200 W toy: cannot open /cache: Permission denied",
        "58\t../sysdeps/nptl/libc_start_call_main.h: No such file or directory.",
        "Decode out of memory happened. #retracted_reqs: 1",
        "E cuda_driver.cc:1] failed call to cuInit: CUDA_ERROR_NO_DEVICE",
        "Will ignore error and continue. Error: [Errno 30] Read-only file system",
        "mkdir -p failed for path /x/matplotlib: [Errno 13] Permission denied",
        "Some weights are not initialized from checkpoints: {'toy.bias'}",
        "Token indices sequence length is longer than allowed",
        "[W socket.cpp:1] [c10d] The client socket has failed to connect (Cannot assign requested address)",
        "UserWarning: Attempting to use hipBLASLt on an unsupported architecture! Overriding blas backend",
        "ggml_vulkan: Failed to allocate pinned memory (vk::Device::allocateMemory: ErrorOutOfDeviceMemory)",
        "WARNING Using 'pin_memory=False' as WSL is detected. This may slow down performance.",
    ],
)
def test_a_lookalike_names_nothing(log: str) -> None:
    assert diagnose_text(log) is None
