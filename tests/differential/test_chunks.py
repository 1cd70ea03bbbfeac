"""Reading a prompt in chunks, against reading it whole, on miniatures in the real transformers."""

import json
import subprocess

import pytest
from launcher.backends import common
from support.miniatures import SCRIPTS

pytestmark = pytest.mark.slow

CHUNKED = """
    gemma3 gemma4 qwen2_5_vl qwen3_vl qwen3_5 glm4v smolvlm llava_next internvl
    qwen3_next lfm2 bamba mamba2 falcon_h1 nemotron_h gemma2 gpt_oss llama4_text bloom
""".split()
WHOLE = ["mamba", "jamba"]  # They forget their state when they are given several tokens.


@pytest.fixture(scope="module")
def verdicts(engine_python):
    command = [engine_python, SCRIPTS / "chunks.py", *CHUNKED, *WHOLE, "mistral3"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return {name: verdict for line in lines for name, verdict in json.loads(line).items()}


@pytest.mark.parametrize("name", CHUNKED)
def test_chunks_and_later_turns_give_the_answers_of_the_whole_prompt(verdicts, name):
    assert verdicts[name] == {"is_equal": True, "is_split": True, "continues": True}
    assert name in common.architectures("transformers-chunks")


def test_images_that_are_padded_to_one_size_stay_together(verdicts):
    assert verdicts["mistral3"] == {"is_equal": True, "is_split": True, "continues": False}


@pytest.mark.parametrize("name", WHOLE)
def test_a_model_that_chunks_would_change_is_read_whole(verdicts, name):
    assert (verdicts[name]["is_equal"], verdicts[name]["is_split"]) == (True, False)
    assert name not in common.architectures("transformers-chunks")
