"""Whole families of wordings are recognised, without mistaking a healthy engine's chatter for them."""

import pytest

from launcher.diagnosis import diagnose_text


def cause_of(log: str) -> str | None:
    finding = diagnose_text(log)
    return finding.cause.id if finding else None


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        ("dtype-unsupported", "this kernel only supports fp16 inputs"),
        ("dtype-overflow", "the sampler returned NaN"),
        ("device-unsupported", "the toy kernel needs a Hopper card"),
        ("driver-too-old", "the installed driver is outdated"),
        ("device-not-visible", "no accelerator was detected"),
        ("quantization-unsupported", "w4a16 on this backend is unsupported"),
        ("parallel-indivisible", "14 heads are not divisible among 4"),
        ("out-of-memory", "could not allocate 12 GiB for the experts"),
        ("context-too-long", "the request is longer than 512 tokens"),
        ("shm-too-small", "cannot create a block of shared memory"),
        ("port-in-use", "port 81 is unavailable"),
        ("architecture-unsupported", "unrecognized toy architecture"),
        ("remote-code-required", "please enable trust_remote_code"),
        ("chat-template-missing", "the chat template is None"),
        ("tokenizer-broken", "could not build a fast tokenizer"),
        ("dependency-conflict", "this feature requires triton 9"),
        ("weights-corrupt", "shard 2 may be truncated"),
    ],
)
def test_a_loose_wording_counts_only_in_an_exception(cause: str, message: str) -> None:
    assert cause_of(f"RuntimeError: {message}") == cause
    assert cause_of(message) is None


@pytest.mark.parametrize(
    ("cause", "line"),
    [
        ("tokenizer-broken", "AttributeError: 'ToyTokenizer' object has no attribute 'vocab'"),
        ("architecture-unsupported", "KeyError: 'Toy2ForCausalLM'"),
        ("architecture-unsupported", "AttributeError: 'ToyConfig' object has no attribute 'rope_theta'"),
    ],
)
def test_a_class_is_known_by_the_end_of_its_name(cause: str, line: str) -> None:
    finding = diagnose_text(line)
    assert finding is not None
    assert (finding.cause.id, finding.evidence) == (cause, (line,))


def test_an_exact_wording_beats_an_earlier_loose_one() -> None:
    assert cause_of("ValueError: could not load the tokenizer\nOSError: Disk quota exceeded") == "disk-full"


def test_an_answered_question_about_remote_code_is_not_the_cause() -> None:
    question = "a/b contains custom code which must be executed\nDo you wish to run the custom code? [y/N]"
    assert cause_of(question) == "remote-code-required"
    assert cause_of(f"{question}\nEOFError: EOF when reading a line") == "remote-code-required"
    assert cause_of(f"{question} y\nModuleNotFoundError: No module named 'toy'") == "dependency-conflict"


@pytest.mark.parametrize(
    "log",
    [
        "server_args=ServerArgs(model_path='/m', note='not found', quantization='unsupported quant')",
        "llama_model_loader: - kv  30: tokenizer.chat_template str = raise('prompt is too long')",
        "This GPU does not support fp8, switching to float16",
        "bfloat16 is not supported by these kernels. Casting to float16.",
        "RuntimeError: /tmp/pip-install-1/toy.cpp:3 check failed",
        "ValueError: Model architectures ['ToyForCausalLM'] failed to be inspected.",
        "ValueError: embed_dim must be divisible by num_heads",
        "TypeError: '>=' not supported between instances of 'NoneType' and 'int'",
    ],
)
def test_settings_detours_and_unrelated_errors_name_nothing(log: str) -> None:
    assert cause_of(log) is None
