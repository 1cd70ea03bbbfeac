"""What a start that ran out of memory means for later runs."""

import resource
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.commands import scripted, succeed
from support.models import EIGHT_B, write_gguf, write_model

from launcher.config import Settings
from launcher.errors import StokerError
from launcher.facts.gather import gather_facts
from launcher.planning.planner import make_plan
from launcher.server import measurements
from launcher.server.remedies import Remedies
from launcher.units import GIB

NO_MEMORY = "crash:MemoryError"


def facts_for(model, home, profile, **options):
    settings = Settings(profile=profile, home=home, prefer="quality", **options)
    return gather_facts(str(model), settings, to_run=True)


@pytest.mark.parametrize("backend", ["vllm", "llamacpp", None])
def test_a_calibration_costs_context_and_never_bits(home, tmp_path, backend):
    model = write_model(tmp_path / "model", **EIGHT_B)
    facts = facts_for(model, home, "rtx-3090", backend=backend or "vllm")
    while (plan := make_plan(facts)).bits == 16:  # Within one run, that is the last remedy.
        error = StokerError("out-of-memory", "It failed.", phase="start")
        measurements.note_failure(error, plan)
        facts, _ = Remedies().after(error, plan, facts)
    later = make_plan(facts_for(model, home, "rtx-3090", backend=backend))
    assert (later.bits, later.setup.cache_bits) == (16, 16)
    assert backend is None or later.setup.context == 2048


def test_one_high_measurement_costs_context_only_until_the_next(home, tmp_path, monkeypatch):
    model = write_model(tmp_path / "model", **EIGHT_B | {"num_hidden_layers": 42})

    def start(excess):
        plan = make_plan(facts_for(model, home, "rtx-3090", backend="vllm"))
        monkeypatch.setattr(measurements, "_measure", lambda *_: plan.memory.total + excess)
        measurements.note_start(SimpleNamespace(plan=plan), is_alone=True)
        return plan.bits, plan.setup.context

    first, second, third = start(4 * GIB), start(-GIB), start(-GIB)
    assert (second, third) == ((16, 2048), first)
    assert first > second


def test_a_calibration_never_chooses_a_smaller_file(home, tmp_path):
    (folder := tmp_path / "files").mkdir()
    write_gguf(folder / "m-Q8_0.gguf", 8)
    write_gguf(folder / "m-Q4_K_M.gguf", 4.5)
    first = make_plan(facts_for(folder, home, "rtx-3090"))
    plan = first
    for _ in range(6):
        measurements.note_failure(StokerError("out-of-memory", "It failed.", phase="start"), plan)
        plan = make_plan(facts_for(folder, home, "rtx-3090"))
        assert plan.model.weights.files == first.model.weights.files
    assert plan.memory.total < first.memory.total


def test_a_calibration_holds_only_for_the_same_arguments_and_no_more_free_memory(home, tmp_path):
    model = write_model(tmp_path / "model", **EIGHT_B)
    facts = facts_for(model, home, "h100", backend="vllm")
    whole = make_plan(facts).setup.cache_tokens
    crowded = replace(facts, machine=replace(facts.machine, memory_free=40 * GIB))
    measurements.note_failure(
        StokerError("host-out-of-memory", "It failed.", phase="start"), make_plan(crowded)
    )

    def cache_tokens(host_free, **options):
        later = facts_for(model, home, "h100", backend="vllm", **options)
        return make_plan(
            replace(later, machine=replace(later.machine, memory_free=host_free))
        ).setup.cache_tokens

    assert cache_tokens(40 * GIB) < whole
    assert cache_tokens(60 * GIB) == whole
    assert cache_tokens(40 * GIB, engine_args=("--seed", "1")) == whole


@pytest.mark.slow
def test_a_calibration_under_a_ulimit_holds_only_under_it_and_the_cache_can_forget_it(serve, home, tiny):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (819200 * 1024,) * 2)

    def context(**options):
        return succeed("plan", tiny, env=scripted(), **options)["context"]

    serve(tiny, env=scripted(f"{NO_MEMORY};healthy"), preexec_fn=limit).stop()
    assert (context(preexec_fn=limit), context()) == (4096, 8192)
    assert [entry["removed"] for entry in succeed("cache", "calibrations", "--clean")["entries"]] == [True]
    assert context(preexec_fn=limit) == 8192
