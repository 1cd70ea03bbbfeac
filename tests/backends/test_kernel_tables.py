"""The pinned vLLMs and lmdeploy, on pretended cards, judge our tables of their kernels and the plans made from them.

SWEEP=1000 tries that many plans on each release.
"""

import itertools
import os
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
from launcher.backends.kernel_tables import kernel_table
from launcher.backends.vllm.releases import NEWEST
from support import kernel_tables, schemes
from support.contracts import real_engine
from support.gpu_engines import as_installed
from support.kernel_tables import RELEASES, ask_on_cards, dtypes_on
from support.models import write_model
from support.quantized_models import WIDTHS, without_router, write_quantized

from launcher.backend import Environment, StokerError
from launcher.config import Settings
from launcher.facts.gather import gather_facts
from launcher.planning.planner import make_plan

pytestmark = pytest.mark.slow

SWEEP = int(os.environ.get("SWEEP", 16))
# 8.6 and 12.1 are not in the tables, and must behave as their neighbours do.
CARDS = ("7.5", "8.6", "8.9", "9.0", "10.0", "12.1") if "SWEEP" in os.environ else ("8.6", "9.0")
RETRIED = (
    "gptq int4 group=128",
    "gptq int4 group=128 act-order",
    "fp8 block=128",
    "modelopt NVFP4",
    "bitsandbytes 4-bit",
    "awq int4 group=128",
)
SWEPT = {
    "16 bits": None,
    "at load": None,
    "AWQ": schemes.awq(),
    "GPTQ": schemes.gptq(),
    "GPTQ in act-order": schemes.gptq(group=32, desc_act=True),
    "GPTQ of 8 bits": schemes.gptq(8, -1),
    "auto-round": schemes.auto_round(),
    "FP8": schemes.fp8("static"),
    "FP8 in blocks": schemes.fp8(block=128),
    "FP8 by channel": schemes.FP8_CHANNELS,
    "FP8 with its cache": {**schemes.FP8_CHANNELS, "kv_cache_scheme": schemes.FP8_CACHE},
    "INT8": schemes.INT8_CHANNELS,
    "W4A16": schemes.packed(),
    "W4A16, asymmetric": schemes.packed(group=32, symmetric=False),
    "NVFP4": schemes.compressed("nvfp4-pack-quantized", schemes.NVFP4, {**schemes.NVFP4, "dynamic": "local"}),
    "ModelOpt FP8": schemes.modelopt("FP8", cache="FP8"),
    "ModelOpt NVFP4": schemes.modelopt("NVFP4"),
}
# It builds these, and then loads the wrong scales or has to compile its attention.
FAILS_LATER = "whole quantisation groups|FP8 cache"
# Its methods that no published checkpoint of ours takes: they quantise while loading, or need further packages.
NOT_SERVED = """
    online fp8_per_tensor fp8_per_block fp8_per_channel int8_per_channel_weight_only nvfp4_per_token nvfp4_weight_only lut_b_moe
    mxfp4_hadamard32 experts_int8 torchao humming gguf fp_quant petit_nvfp4 cpu_awq
"""
# Other names for methods that we know, and those that it takes itself for one family.
OTHER_NAMES = "awq gptq awq_marlin gptq_marlin moe_wna16 mxfp4 mxfp8 deepseek_v4_fp8 inkling2"


def plan(table, folder, card, devices=1, **options):
    settings = Settings(backend="vllm", profile=f"h200:{devices}", devices=tuple(range(devices)), **options)
    facts = gather_facts(str(folder), settings, to_run=False)
    capability = tuple(map(int, card.split(".")))
    cards = tuple(replace(each, capability=capability) for each in facts.machine.accelerators)
    # An install of the user's own makes the plan take this release.
    own = Environment(
        Path("/vllm/bin/python"),
        {"vllm": kernel_table(table).facts["version"], "torch": "2.10.0"},
        "cuda",
        (12, 8),
    )
    machine = replace(facts.machine, accelerators=cards, driver_cuda=(13, 2), cuda_toolkit=())
    settings = settings.with_flags(engine_python=own.executable)
    return make_plan(replace(facts, machine=machine, settings=settings, environments=(own,)))


def can_exist(width, description):
    """No tool writes groups that do not divide a layer."""
    group = 128 if "128" in str(description) and "block" not in str(description) else 32
    config = WIDTHS[width]
    return config["hidden_size"] % group == config["intermediate_size"] % group == 0


def swept_cases(table, folder):
    """For each card, cases: a name, our plan, and if we refuse, the plan that --force gives."""
    possible = [
        (width, scheme, devices)
        for width, scheme, devices in itertools.product(WIDTHS, SWEPT, (1, 2, 3, 4, 8))
        if can_exist(width, SWEPT[scheme]) and WIDTHS[width]["num_attention_heads"] % devices == 0
    ]
    cases = {card: [] for card in CARDS}
    chosen = [
        ("GLM-Air", "FP8 by channel", 8),
        ("Llama-8B", "FP8 with its cache", 1),
        ("Qwen3-30B-A3B", "16 bits", 2),
    ] * len(CARDS)
    drawn = random.Random(0).choices(possible, k=SWEEP)
    for card, (width, scheme, devices) in zip(itertools.cycle(CARDS), sorted(chosen) + drawn):
        file = "hf_quant_config.json" if "ModelOpt" in scheme else None
        description = without_router(SWEPT[scheme]) if "num_experts" in WIDTHS[width] else SWEPT[scheme]
        model = write_quantized(folder / f"{width} {scheme}", WIDTHS[width], description, file)
        options = {"quantize": "8bit"} if scheme == "at load" else {}
        options["engine_args"] = ("-tp", str(devices))
        ours = forced = None
        try:
            ours = plan(table, model, card, devices, **options)
        except StokerError as refusal:
            if re.search(FAILS_LATER, refusal.message):
                continue
            forced = plan(table, model, card, devices, force=True, **options)
        cases[card].append((f"{width}, {scheme}, {devices} of {card}", ours, forced))
    return cases


def vllm_python(table, folder, engine_python):
    facts = gather_facts(
        str(write_model(folder / "any")), Settings(backend="vllm", profile="a10"), to_run=False
    )
    driver = (13, 0) if RELEASES[table] is NEWEST else (12, 8)
    made = make_plan(replace(facts, machine=replace(facts.machine, driver_cuda=driver)))
    return real_engine(table, made, engine_python)


def starts(made, has_toolkit):
    launch = made.preview()
    command = [
        *launch.command[:4],
        made.model.origin.folder,
        *launch.command[5:],
    ]  # A copy would differ only in its dtype.
    return ["starts", command, dict(launch.env), has_toolkit]


def retries(table, card):
    tried = kernel_tables.descriptions(table)
    return [["kernels", *tried[name], dtypes_on(card)[-1:], {}] for name in RETRIED]


def differences(table, card, answers):
    """Where the engine's present answers are not the table's."""
    capability = tuple(map(int, card.split(".")))
    stored = kernel_table(table)
    fresh = replace(
        stored,
        kernels=kernel_tables.kernel_rows(
            {stored.card(capability): dict(zip(RETRIED, answers, strict=True))}
        ),
    )
    asked = [
        (capability, scheme, layer, "float16")
        for scheme in RETRIED
        for layer in ("linear", "experts", "ungated experts")
    ]
    return {
        key: (stored.kernel(*key), fresh.kernel(*key))
        for key in asked
        if stored.kernel(*key) != fresh.kernel(*key)
    }


@pytest.fixture(scope="module", params=list(RELEASES))
def table(request):
    return request.param


@pytest.fixture(scope="module")
def verdicts(table, engine_python, tmp_path_factory):
    """One process for each card answers everything, since importing vLLM takes longer than the answers."""
    folder = tmp_path_factory.mktemp("models")
    python = vllm_python(table, folder, engine_python)
    cases = swept_cases(table, folder)
    sparse = {"model_type": "glm_moe_dsa", "architectures": ["GlmMoeDsaForCausalLM"], "num_hidden_layers": 1}
    questions = {}
    for card in CARDS:
        questions[card] = [
            ["facts"],
            kernel_tables.attention_call(card),
            ["builds", sparse, dtypes_on(card)[0]],
        ]
        questions[card] += retries(table, card)
        for number, (_, ours, forced) in enumerate(cases[card]):
            questions[card] += [
                starts(made, has_toolkit=bool(ours) and number % 4 < 3) for made in (ours, forced) if made
            ]
    found = {}
    for card, (facts, attention, sparse, *rest) in ask_on_cards(python, table, questions).items():
        started = iter(rest[len(RETRIED) :])
        found[card] = {
            "facts": facts,
            "attention": attention,
            "sparse": sparse,
            "kernels": rest[: len(RETRIED)],
            "cases": [
                (name, ours, ours and next(started), forced and next(started))
                for name, ours, forced in cases[card]
            ],
        }
    return found


def test_the_table_is_of_the_pinned_release_and_knows_each_of_its_methods(table, verdicts):
    facts = verdicts[CARDS[0]]["facts"]
    ours = kernel_table(table).facts
    assert (ours["version"], ours["compiled_on_use"]) == (facts["version"], facts["compiled_on_use"])
    reached = {method for methods in ours["methods"].values() for method in methods}
    assert set(facts["methods"]) - reached - {*NOT_SERVED.split(), *OTHER_NAMES.split()} == set()


def test_it_takes_the_kernels_and_tiles_of_the_table(table, verdicts):
    assert {card: differences(table, card, verdicts[card]["kernels"]) for card in CARDS} == {
        card: {} for card in CARDS
    }


def test_it_offers_the_attention_of_the_table(table, verdicts):
    stored = kernel_table(table)
    for card, found in verdicts.items():
        listed = stored.card(tuple(map(int, card.split("."))))
        for row in found["attention"]:
            ours = [
                each["kernels"]
                for each in stored.attention
                if each["demand"] == row["demand"] and listed in each["cards"]
                if row["dtype"] in each["dtypes"] and row["cache_bits"] in each["cache_bits"]
            ]
            assert ours == ([row["kernels"]] if row["kernels"] else []), (card, row)
        sparse = stored.architectures["GlmMoeDsaForCausalLM"]
        assert (listed in sparse["cards"]) == (found["sparse"] in ("always", "with a toolkit")), found[
            "sparse"
        ]


def test_each_plan_starts_with_the_planned_cache_and_kernels_that_need_no_toolkit(verdicts):
    cases = [case for found in verdicts.values() for case in found["cases"] if case[1]]
    assert len(cases) > SWEEP // 2
    wrong = {}
    for name, ours, kernels, _ in cases:
        starts = isinstance(kernels, list) and "FLASHINFER" not in str(kernels).upper()
        if not starts or any(kernel.startswith("fp8") for kernel in kernels) != (ours.setup.cache_bits == 8):
            wrong[name] = kernels
    assert wrong == {}


def test_what_we_refuse_fails_there_too(verdicts):
    forced = {name: verdict for found in verdicts.values() for name, *_, verdict in found["cases"] if verdict}
    assert forced
    assert {name: verdict for name, verdict in forced.items() if isinstance(verdict, list)} == {}


def test_lmdeploy_takes_the_kernels_and_tiles_of_the_table(engine_python):
    questions = {card: [["facts"], ["architectures"], *retries("lmdeploy", card)] for card in ("8.6", "9.0")}
    stored = kernel_table("lmdeploy")
    for card, (facts, lacking, *kernels) in ask_on_cards(
        as_installed("lmdeploy", engine_python), "lmdeploy", questions
    ).items():
        assert (facts.items() <= stored.facts.items(), lacking) == (True, list(stored.architectures))
        assert differences("lmdeploy", card, kernels) == {}
