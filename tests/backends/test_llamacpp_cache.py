"""The predicted cache against the engine's own figure, for each family, from its config and its GGUF header."""

import re
import subprocess

import pytest
from launcher.backends.llamacpp.request_limit import CONVERTED_AS
from support.commands import TIMEOUT, in_process
from support.small_families import SMALL_FAMILIES, gguf_names, small_families

from launcher.units import MIB

CLASSES = {name: kind for kind, names in CONVERTED_AS.items() for name in names.split()}
# conda-forge's release is older than the layout in which the pinned converter writes Qwen3.5, or a Mistral's window.
KNOWN_TO_THE_READY_BUILD = [name for name in SMALL_FAMILIES if name not in ("qwen3.5", "mistral")]


@pytest.fixture(scope="module")
def converted(engine_python, llama_server):
    return small_families(engine_python, llama_server)


def plans(converted, family, *arguments):
    """--force, since llama.cpp computes only the published sizes of some families as transformers does."""
    flags = ("--profile", "cpu-16gb", "--backend", "llamacpp", "--context", "2048", "--force", *arguments)
    made = [in_process("plan", converted / name, *flags) for name in (family, f"{family}.gguf")]
    assert [plan.get("error") for plan in made] == [None, None]
    return made


def predicted(made):
    return [plan["memory"]["kv_cache"] / MIB for plan in made]


@pytest.mark.parametrize("family", KNOWN_TO_THE_READY_BUILD)
@pytest.mark.parametrize("flags", ["-c 262144 -np 2 -ub 256", "-c 262144 -np 64 -ctk q8_0 -ctv q8_0"])
def test_llama_fit_params_agrees(converted, ready_server, family, flags):
    """It has no --kv-unified, so here each slot has its own cells."""
    model, program = converted / f"{family}.gguf", ready_server.with_name("llama-fit-params")
    command = [program, "--model", model, "--device", "none", "--fit-print", "on", *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    found = re.search(r"^Host \d+ (\d+)", result.stdout, re.M)
    assert found, result.stderr[-3000:]
    # It rounds down to whole MiB.
    expected = pytest.approx(int(found[1]) + 0.5, rel=0.02, abs=0.5)
    assert predicted(plans(converted, family, "--", "--no-kv-unified", *flags.split())) == [expected] * 2


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, "--concurrency 3 --cache-tokens 30000") for family in SMALL_FAMILIES),
        ("gemma4", "--concurrency 8 --cache-tokens 16384 --cache-bits 8"),
        ("gemma3", "--cache-tokens 8192 -- --swa-full -ctk q4_0"),
        ("gpt-oss", "--cache-tokens 8192 -- -ub 2048 -np 5"),
        ("jamba", "--concurrency 3 -- --no-kv-unified"),
    ],
)
def test_the_pinned_server_allocates_what_was_planned(converted, llama_server, spawn, family, flags):
    made = plans(converted, family, *flags.split())
    command = [llama_server, *made[1]["command"][1:], "--port", "0", "--log-verbosity", "4"]
    log = ""
    with spawn(*command, stderr=subprocess.PIPE, text=True).stderr as lines:
        for line in lines:
            log += line
            if "compute buffer size" in line:
                break
    sizes = re.findall(r"(?:KV|RS) buffer size = +([\d.]+) MiB", log)
    assert sizes, log[-3000:]
    assert predicted(made) == [pytest.approx(sum(map(float, sizes)), rel=0.02)] * 2


def test_the_key_that_limits_a_request_is_in_the_header_that_the_converter_writes(
    engine_python, llama_server
):
    assert gguf_names(engine_python, llama_server, CLASSES) == CLASSES
