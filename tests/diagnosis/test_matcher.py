"""Roots come before wrappers, failures before warnings, and silence before a guess."""

import pytest

from launcher.diagnosis import diagnose_text

READY = "INFO:     Application startup complete."
OOM = "torch.OutOfMemoryError: CUDA out of memory."
FULL = "OSError: [Errno 28] No space left on device"
NEW_CARD = "UserWarning: Toy GPU is not compatible with the current PyTorch installation."


def cause_of(*lines: str) -> str | None:
    finding = diagnose_text("\n".join(lines))
    return finding.cause.id if finding else None


@pytest.mark.parametrize(
    ("cause", "lines"),
    [
        ("disk-full", (FULL, "RuntimeError: Error building extension 'toy'")),
        ("disk-full", (FULL, "SafetensorError: Error while deserializing header")),
        ("disk-full", ("The tokenizer could not be loaded", FULL)),
        (
            "host-out-of-memory",
            ("c++: fatal error: Killed signal terminated program", "ninja: build stopped"),
        ),
        ("context-too-long", ("cudaMalloc failed: out of memory", "failed to allocate buffer for kv cache")),
        ("out-of-memory", ("WARNING cannot cache: Permission denied", OOM, "Killed")),
        ("out-of-memory", ("ValueError: This model's maximum context length is 8 tokens.", OOM)),
        ("out-of-memory", (NEW_CARD, OOM)),
        ("out-of-memory", (f"[INFO] worker stdout: {OOM}",)),
        (
            "driver-too-old",
            ("UserWarning: The NVIDIA driver on your system is too old", "No CUDA GPUs are available"),
        ),
    ],
)
def test_the_root_cause_wins(cause: str, lines: tuple[str, ...]) -> None:
    assert cause_of(*lines) == cause


@pytest.mark.parametrize(
    "log",
    [
        "",
        "RuntimeError: Engine core initialization failed. See root cause above.",
        "Segmentation fault (core dumped)",
        "WARNING Your device doesn't support torch.bfloat16. Casting to float16.",
        "WARNING Failed to import an extra: No module named 'extra'",
        '{"level":"warn","msg":"open /x: permission denied"}',
        "INFO Port 8000 is already in use, trying port 8001",
        "Temporary failure in name resolution. Retrying in 1s",
        "/usr/bin/ld: cannot find -laio: No such file or directory",
        "Received request 1: prompt: 'Explain RuntimeError: CUDA out of memory'",
        "│   12 │   except torch.cuda.OutOfMemoryError:   │",
        "Warning  Unhealthy  1m  kubelet  Startup probe failed: connection refused",
        '"OOMKilled": false,',
        "Daemon is killing...\nKilled",
        "acl_hidden_state = acl_model_out[0]\nsoc_version=223",
    ],
)
def test_nothing_is_guessed(log: str) -> None:
    assert diagnose_text(log) is None


def test_an_omen_counts_only_if_the_engine_never_comes_up() -> None:
    assert cause_of(NEW_CARD) == "device-unsupported"
    assert cause_of(NEW_CARD, READY) is None


def test_a_routine_line_counts_only_if_the_log_ends_with_it() -> None:
    waiting = "Using /cache/torch_extensions as PyTorch extensions root..."
    loaded = "Loading extension module toy..."
    assert cause_of(waiting, loaded, waiting, "", " ") == "jit-lock-stale"
    assert cause_of(*[waiting] * 20_000) == "jit-lock-stale"
    assert cause_of(waiting, loaded) is None
    assert cause_of(OOM, waiting) == "out-of-memory"


def test_an_error_that_the_engine_survived_is_forgiven() -> None:
    assert cause_of("ModuleNotFoundError: No module named 'extra'", READY) is None


def test_a_crash_before_a_restart_is_reported_unless_a_later_one_follows() -> None:
    assert cause_of(OOM, READY) == "out-of-memory"
    assert cause_of(OOM, READY, FULL) == "disk-full"


def test_evidence_is_in_order_and_without_repeats() -> None:
    finding = diagnose_text("INFO soc_version=101\nloading\n" + "x = acl_model_out[0]\n" * 8)
    assert finding is not None
    assert finding.evidence == ("INFO soc_version=101", "x = acl_model_out[0]")


def test_evidence_is_cut_around_the_match_and_safe_to_print() -> None:
    finding = diagnose_text(f"{'a ' * 900}\a{OOM}{' z' * 900}")
    assert finding is not None
    (line,) = finding.evidence
    assert OOM in line
    assert line.isprintable()
    assert len(line) < 320
