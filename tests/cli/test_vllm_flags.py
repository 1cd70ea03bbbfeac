"""vLLM's flags, given to `serve` itself."""

import re

import pytest
from launcher.backends.vllm.flag_hints import OURS, WITHOUT_OURS
from support.commands import flags_of, in_process, run


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        ("--max-model-len 8192", "Write --context 8192."),
        ("--max_model_len=32k", "Write --context N."),
        ("--port 0 --max-num-seqs=4", "Write --concurrency 4."),
        ("-tp 4", "Write --devices 0,1,2,3."),
        ("-dp=2", "Write --devices 0,1."),
        ("--tensor-parallel-size", "Write --devices 0,1,..."),
        ("--enforce-eager", "serve MODEL --backend vllm -- --enforce-eager"),
        ("--nonsense --enforce-eager", "See `serve run --help`."),
    ],
)
def test_the_fix_has_our_spelling(given, fix):
    error = in_process("run", "org/model", *given.split())["error"]
    assert (error["cause"], fix in error["fix"]) == ("usage", True), error


def test_a_key_is_not_repeated():
    result = run("org/model", "--api-key=123456", "--json")
    assert (result.code, "--api-key-file" in result.err) == (2, True)
    assert "123456" not in result.out + result.err


def test_commands_that_start_no_engine_give_no_hint():
    assert "vLLM" not in in_process("ps", "--seed", "1")["error"]["message"]


def test_hints_name_flags_that_we_have_for_flags_that_we_lack():
    ours = flags_of("run")
    assert set(re.findall(r"--\w[\w-]+", " ".join(OURS.values()))) <= ours
    assert not ours & {*OURS, *WITHOUT_OURS}
