"""Each cause is recognised in the words of more than one engine, and described well."""

import json
from pathlib import Path

import pytest

from launcher.causes import CAUSES
from launcher.diagnosis import diagnose_text
from launcher.diagnosis.signatures import SIGNATURES

CASES = Path(__file__).resolve().parents[3] / "shared" / "cases"

EXAMPLES = {
    "jit-lock-stale": (
        'Thread 0x01 (most recent call first):\n  File "/env/torch/utils/file_baton.py", line 42 in wait',
        "    wait (torch/utils/file_baton.py:42)",
    ),
    "jit-build-failed": (
        "launcher.c:4:10: fatal error: Python.h: No such file or directory",
        "RuntimeError: Ninja is required to load C++ extensions",
    ),
    "dtype-unsupported": (
        "TypeError: BFloat16 is not supported on MPS",
        "RuntimeError: \"addmm_impl_cpu_\" not implemented for 'Half'",
    ),
    "dtype-overflow": (
        "The logits contain NaN or infinity",
        "ValueError: Out of range float values are not JSON compliant",
    ),
    "device-unsupported": (
        "RuntimeError: CUDA error: no kernel image is available for execution on the device",
        "RuntimeError: HIP error: invalid device function",
    ),
    "driver-too-old": (
        "CUDA driver version is insufficient for CUDA runtime version",
        "Failed to initialize NVML: Driver/library version mismatch",
    ),
    "device-not-visible": (
        "Error: setting up CDI devices: unresolvable CDI devices nvidia.com/gpu=1",
        "ImportError: libcuda.so.1: cannot open shared object file: No such file or directory",
    ),
    "gpu-device-lost": (
        "RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)",
        "HW Exception by GPU node-1 (Agent handle: 0x1) reason :GPU Hang",
    ),
    "gpu-link-failed": (
        "RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)",
        "CUDA error: peer access is not supported between these two devices",
    ),
    "wsl-pinned-memory": ("RuntimeError: UVA is not available",),
    "bind-address": (
        "OSError: could not bind on any address out of [('192.0.2.1', 81)]",
        "Error: listen tcp 192.0.2.1:81: bind: cannot assign requested address",
    ),
    "quantization-unsupported": (
        "NotImplementedError: gptq quantization is not supported for AutoModel",
        "ValueError: type fp8e4nv not supported in this architecture.",
    ),
    "kernel-download-failed": ("ValueError: Invalid checksums.txt, no toyMetaInfo.h found",),
    "format-unsupported": (
        "gguf_init_from_file: invalid magic characters: 'tjgg', expected 'GGUF'",
        "Error: supplied file was not in GGUF format",
    ),
    "config-invalid": (
        "StrictDataclassFieldValidationError: Validation error for field 'hidden_size':",
        "KeyError: \"could not find any of: ['n_layers']\"",
    ),
    "architecture-unsupported": (
        "ValueError: Unsupported model type toy",
        "ValueError: Model architectures ['ToyForCausalLM'] are not supported for now.",
    ),
    "remote-code-required": (
        "ValueError: The repository for a/b contains custom code which must be executed to load the model.",
    ),
    "weights-non-tensor": (
        "ValueError: Key `step` is invalid, expected torch.Tensor but received <class 'int'>",
        "WeightsUnpickler error: Unsupported global: GLOBAL toy.Settings was not an allowed global",
    ),
    "weights-shared-tensors": ("Some tensors share memory, this will lead to duplicate memory on disk",),
    "weights-corrupt": (
        "The checkpoint has 3 tensors of the wrong shape",
        "gguf_init_from_file: invalid magic characters 'vers'",
    ),
    "weights-missing": (
        "The checkpoint lacks 9 tensors that the model needs",
        "FileNotFoundError: No such file or directory: /m/model-00002-of-00003.safetensors",
    ),
    "out-of-memory": (
        "RuntimeError: NPU out of memory. Tried to allocate 2.00 GiB",
        "RuntimeError: MPS backend out of memory",
    ),
    "host-out-of-memory": ("      Reason:       OOMKilled", "Loading the model\nKilled"),
    "context-too-long": (
        "ValueError: To serve at least one request with the model's max seq len (9000), more is needed",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 512.",
    ),
    "parallel-indivisible": (
        "AssertionError: num_heads (12) must be divisible by mp_size (8)",
        "    assert self.total_num_heads % tp_size == 0\nAssertionError",
    ),
    "shm-too-small": ("NCCL WARN Call to posix_fallocate failed : No space left on device",),
    "port-in-use": (
        "Bind for 0.0.0.0:80 failed: port is already allocated",
        "couldn't bind HTTP server socket, hostname: 127.0.0.1, port: 80",
    ),
    "model-gated": ("OSError: You are trying to access a gated repo.",),
    "model-not-found": (
        "OSError: a/b is not a local folder and is not a valid model identifier",
        "Error: pull model manifest: file does not exist",
    ),
    "chat-template-missing": ('{"error":"Template error: template not found"}',),
    "tokenizer-broken": (
        "The tokenizer could not be loaded",
        "Exception: data did not match any variant of untagged enum ModelWrapper",
    ),
    "dependency-conflict": (
        "ImportError: cannot import name 'Toy' from 'transformers'",
        "RuntimeError: operator torchvision::nms does not exist",
    ),
    "permission-denied": ("OSError: [Errno 30] Read-only file system: '/data'",),
    "disk-full": ("OSError: [Errno 122] Disk quota exceeded",),
    "probe-killed": ("Normal  Killing  1m  kubelet  Container llm failed liveness probe, will be restarted",),
    "hub-unreachable": ("OSError: We couldn't connect to 'https://huggingface.co' to load this file",),
    "env-collision": ("ValueError: invalid literal for int() with base 10: 'tcp://192.0.2.1:80'",),
}


@pytest.mark.parametrize(("cause", "log"), [(cause, log) for cause, logs in EXAMPLES.items() for log in logs])
def test_a_cause_is_named_with_its_evidence(cause: str, log: str) -> None:
    finding = diagnose_text(f"starting\n{log}\nexiting\n")
    assert finding is not None
    assert finding.cause is CAUSES[cause]
    assert finding.evidence
    assert all(line in log for line in finding.evidence)


def test_every_signature_has_a_cause_of_its_own_and_an_example() -> None:
    assert sorted(signature.cause for signature in SIGNATURES) == sorted(EXAMPLES.keys() & CAUSES)


def test_every_wording_is_well_formed() -> None:
    rules = [rule for signature in SIGNATURES for rule in signature.rules()]
    runs = {
        run for rule in rules for phrase in (rule.phrase, *rule.also, *rule.unless) for run in phrase.runs
    }
    assert all(run.strip() for run in runs)


@pytest.mark.skipif(not CASES.exists(), reason="the collected bug reports are not part of a clone")
@pytest.mark.parametrize("file", ["failures.jsonl", "reports/failures.jsonl", "reports/failures-2.jsonl"])
def test_collected_bug_reports(file: str) -> None:
    reports = [json.loads(line) for line in (CASES / file).read_text(encoding="utf-8").splitlines()]
    findings = {report["id"]: diagnose_text(report["log"]) for report in reports}
    named = {name: finding.cause.id if finding else "none" for name, finding in findings.items()}
    assert named == {report["id"]: report["cause"].removeprefix("new:") for report in reports}
