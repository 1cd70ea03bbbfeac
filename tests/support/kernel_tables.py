"""Makes the tables in backends/architectures/*-kernels.jsonl, from each pinned engine on pretended cards."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from launcher.backends import common
from launcher.backends.vllm import attention, quantization
from launcher.backends.vllm.releases import FOR_CUDA_12, NEWEST

from launcher.models.formats.quantization import read_quantization
from launcher.models.formats.schemes import main_scheme
from launcher.models.model_files import ModelFiles
from support.commands import ROOT, TIMEOUT
from support.engines import cached_environment, site_packages
from support.schemes import every_scheme

# One of each capability for which an engine decides differently. 8.6 is as 8.0, and 12.1 as 12.0.
CARDS = ("7.5", "8.0", "8.9", "9.0", "10.0", "11.0", "12.0")
RELEASES = {release.architectures: release for release in (NEWEST, FOR_CUDA_12)}
HEAD_SIZES = sorted((*attention.SPECIAL_SIZES, *attention.MULTIPLES_OF_8, *attention.OTHER_SIZES))
# The names under which an engine knows one kernel.
KERNEL_NAMES = {
    "Marlin": "marlin|CompressedTensorsW(8A16|4A16)",
    "Humming": "humming",
    "Machete": "machete",
    "CUTLASS": "cutlass",
    "Triton": "triton|WNA16",
    "Exllama": "exllama|GPTQLinear",
    "AWQ": "awq",
    "16-bit": "unquantized",
}
HUMMING = "humming-kernels==0.1.20"  # vLLM 0.35's pin; its Python prepares the weights


def ask_on_cards(python, table, questions):
    """`questions` has a list of calls for each card, and the answers have the same form."""
    engine = table.partition("-")[0]
    folders = [ROOT / "tests/stand_ins/without_a_gpu"]
    if table == NEWEST.architectures:
        folders.append(site_packages(cached_environment("humming", ["--no-deps", HUMMING])))
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "questions.json")
        file.write_text(json.dumps(questions, default=str))
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), "STOKER_HOME": scratch}
        command = [python, ROOT / f"tests/support/{engine}_on_cards.py", file]
        result = subprocess.run(
            command, env=env | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True, timeout=3 * TIMEOUT
        )
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


def samples():
    """Each scheme, as the launcher reads it, with a config that has it."""
    no_files = ModelFiles("", "", ROOT, {})
    found = {}
    for description in every_scheme():
        scheme = main_scheme(read_quantization(no_files, {"quantization_config": description}, []))
        assert found.setdefault(scheme, description) is description, scheme
    return found


def dtypes_on(card):
    return ("float16",) if card == "7.5" else ("bfloat16", "float16")


def descriptions(table):
    """What to try on an engine, by the scheme's name: its description and its group."""
    found = {scheme.name: (description, scheme.group) for scheme, description in samples().items()}
    if table in RELEASES:
        found[quantization.PLAIN.name] = (None, 0)
        found[quantization.AT_LOAD.name] = (RELEASES[table].fp8, 0)
    return found


def plain_name(kernel):
    found = (name for name, pattern in KERNEL_NAMES.items() if re.search(pattern, kernel, re.I))
    return next(found, re.sub("(Linear|MoE)?(Kernel|Method)$", "", kernel))


def grouped(cells, *keys):
    """Rows that each stand for every combination of their lists under `keys`."""
    rows = [{**cell, **{key: [cell[key]] for key in keys}} for cell in cells]
    for key in keys:
        joined = {}
        for row in rows:
            rest = json.dumps({**row, key: None})
            joined.setdefault(rest, {**row, key: []})[key] += row[key]
        rows = list(joined.values())
    return rows


def ask_for_kernels(python, table):
    """For each card and scheme, the engine's answer."""
    tried = descriptions(table)
    known = {name: {} for name in tried}
    answers = {}
    for card in CARDS:
        calls = [["kernels", *tried[name], dtypes_on(card), known[name]] for name in tried]
        answers[card] = dict(zip(tried, ask_on_cards(python, table, {card: calls})[card], strict=True))
        known = {name: answer["known"] for name, answer in answers[card].items()}
    return answers


def _is_usable(entry):
    """A kernel that is compiled on first use is not, and neither is one that takes only a square matrix."""
    return "kernel" in entry and "FLASHINFER" not in entry["kernel"].upper() and entry["whole"] != "512x512"


def kernel_rows(answers):
    cells = [
        {
            **entry,
            "kernel": plain_name(entry["kernel"]),
            "layers": layer,
            "cards": card,
            "dtypes": dtype,
            "schemes": name,
        }
        for card, by_scheme in answers.items()
        for name, answer in by_scheme.items()
        for dtype, by_layer in answer["layers"].items()
        for layer, entry in by_layer.items()
        if _is_usable(entry)
    ]
    return grouped(cells, "dtypes", "layers", "cards", "schemes")


def attention_call(card):
    return ["attention", HEAD_SIZES, [*dtypes_on(card), "float32"]]


def attention_rows(answers):
    cells = [
        {
            "demand": row["demand"],
            "cards": card,
            "dtypes": row["dtype"],
            "cache_bits": row["cache_bits"],
            "kernels": row["kernels"],
        }
        for card, rows in answers.items()
        for row in rows
        if row["kernels"]
    ]
    return grouped(cells, "dtypes", "cache_bits", "cards")


def architecture_rows(python, table, documents):
    """Those that it builds on some cards only. One that the oldest and the newest card take runs on all."""
    verdicts = {name: {} for name, document in documents.items() if document}
    for cards in ((CARDS[0], CARDS[-1]), CARDS[1:-1]):
        names = [name for name, by_card in verdicts.items() if set(by_card.values()) != {"always"}]
        calls = {card: [["builds", documents[name], dtypes_on(card)[0]] for name in names] for card in cards}
        for card, answers in ask_on_cards(python, table, calls).items():
            for name, verdict in zip(names, answers, strict=True):
                verdicts[name][card] = verdict
    rows = []
    for name, by_card in verdicts.items():
        cards = [card for card in CARDS if by_card.get(card, "always") in ("always", "with a toolkit")]
        with_toolkit = [card for card in cards if by_card.get(card) == "with a toolkit"]
        # Many config classes have defaults from which no model can be built, which says nothing of kernels.
        lacks_package = any("DeepGEMM" in verdict for verdict in by_card.values())
        if (cards or lacks_package) and (with_toolkit or len(cards) < len(CARDS)):
            rows.append({"architecture": name, "cards": cards, "with_toolkit": with_toolkit})
        print(name, by_card, file=sys.stderr)
    return rows


def vllm_table(python, table, kernels):
    names = sorted(common.architectures(table))
    calls = {card: [attention_call(card)] for card in CARDS}
    calls["9.0"] += [["facts"], ["with_own_kernels", names], ["without_pipelines", names]]
    has_bitsandbytes = kernels["9.0"]["bitsandbytes 4-bit"]["method"]
    calls["9.0"].append(["loads_bitsandbytes", names if has_bitsandbytes else []])
    answers = ask_on_cards(python, table, calls)
    _, facts, documents, without_pipelines, bitsandbytes = answers["9.0"]
    # By the name in a checkpoint, the methods that it takes for it.
    methods = {}
    for by_scheme in kernels.values():
        for scheme in samples():
            if method := by_scheme.get(scheme.name, {}).get("method"):
                methods[scheme.method] = sorted({method, *methods.get(scheme.method, ())})
    head = {
        "version": facts["version"],
        "cards": CARDS,
        "methods": methods,
        "deprecated": [name for name, own in methods.items() if set(own) & set(facts["deprecated"])],
        "on_rocm": [name for name, own in methods.items() if set(own) & set(facts["on_rocm"])],
        "compiled_on_use": facts["compiled_on_use"],
        "bitsandbytes": bitsandbytes,
        "without_pipelines": without_pipelines,
    }
    attends = attention_rows({card: answers[card][0] for card in CARDS})
    return [head, *kernel_rows(kernels), *attends, *architecture_rows(python, table, documents)]


def lmdeploy_table(python, table, kernels):
    facts, lacking = ask_on_cards(python, table, {"9.0": [["facts"], ["architectures"]]})["9.0"]
    rows = [{"architecture": name, "cards": []} for name in lacking]
    return [{**facts, "cards": CARDS}, *kernel_rows(kernels), *rows]


def write_table(python, table, kernels):
    rows = (vllm_table if table in RELEASES else lmdeploy_table)(python, table, kernels)
    file = ROOT / f"backends/architectures/{table}-kernels.jsonl"
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
