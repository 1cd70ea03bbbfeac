"""What a stored tuning, and speeds that were measured, mean for later plans."""

import json
import os
import time
from dataclasses import replace

import pytest
from support.commands import in_process
from support.models import EIGHT_B, write_model

from launcher.backend import Environment
from launcher.config import Settings
from launcher.errors import StokerError
from launcher.facts import learned
from launcher.facts.gather import gather_facts
from launcher.planning.calibrated import best_plan
from launcher.planning.fit import shares
from launcher.planning.measured import knobs_of
from launcher.planning.planner import make_plan
from launcher.planning.tuned import chosen_facts, question_of, target_of
from launcher.planning.tuning import Choice, Tuning
from launcher.server.remedies import Remedies
from launcher.tuning import tuner
from launcher.tuning.candidates import Candidate, Candidates
from launcher.tuning.engines import can_start_beside
from launcher.tuning.outcome import Outcome
from launcher.tuning.search import Duel

PROFILE = "apple-m4-48gb"


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", **EIGHT_B)


@pytest.fixture
def facts_for(model, home):
    def gather(profile=PROFILE, **options):
        return gather_facts(str(model), Settings(profile=profile, home=home, **options), to_run=True)

    return gather


def store(facts, **flags):
    choice = Choice(facts.models[0].origin.identity, flags, {"batch": "2048"})
    untuned = best_plan(facts)
    winner = best_plan(chosen_facts(choice, facts, best_plan))
    tuning = Tuning(choice, time.time(), "a summary", question_of(untuned, facts), target_of(winner))
    learned.remember_tuning(winner, tuning)
    return winner


def batch_of(plan):
    words = plan.preview().command
    return words[words.index("--ubatch-size") + 1] if "--ubatch-size" in words else None


def test_a_later_plan_uses_the_tuning_and_says_so(facts_for):
    assert make_plan(facts_for()).quantization != "5bit"
    store(facts_for(), backend="llamacpp", quantize="5bit")
    plan = make_plan(facts_for(context=4096, port=9000))
    assert (plan.quantization, batch_of(plan)) == ("5bit", "2048")
    document = plan.to_json()
    assert document["tuning"]["settings"] == {"backend": "llamacpp", "quantize": "5bit", "batch": "2048"}
    assert "asks for" not in json.dumps([document["reason"], document["changes"]])
    assert "`serve tune`" in json.dumps(document["changes"])


@pytest.mark.parametrize(
    "options",
    [
        {"strict": True},
        {"quantize": "none"},
        {"quantize": "4bit"},
        {"backend": "transformers"},
        {"prefer": "quality"},
        {"max_memory": "6500MiB"},
        {"profile": "apple-m2-16gb"},
    ],
    ids=str,
)
def test_it_never_goes_against_the_users_flags_or_to_another_machine(facts_for, options):
    before = make_plan(facts_for(**options)).to_json()
    store(facts_for(), backend="llamacpp", quantize="5bit")
    assert make_plan(facts_for(**options)).to_json() == before


def test_the_knobs_hold_wherever_a_plan_comes_to_the_same_engine_and_precision(facts_for):
    store(facts_for(), backend="llamacpp", quantize="5bit")
    plan = make_plan(facts_for(backend="llamacpp", quantize="5bit"))
    assert (batch_of(plan), plan.tuning.summary) == ("2048", "batch 2048")


def test_the_users_own_argument_wins_over_the_tuned_one(facts_for):
    store(facts_for())
    plan = make_plan(facts_for(engine_args=("-ub", "256")))
    assert plan.job.settings.engine_args == ("-ub", "256")
    assert "`serve tune` chose batch 2048, and you set 256." in plan.advice


def outcome_of(facts, knobs, verdict):
    """One duel, between the user's plan and that with these knobs."""
    first = Candidates(facts, best_plan(facts), (), ()).first
    choice = replace(first.choice, knobs=knobs)
    chosen = chosen_facts(choice, facts, best_plan, replaces_given=True)
    other = Candidate(choice, chosen, best_plan(chosen))
    champions = [first, other] if verdict == "won" else [first]
    return Outcome(champions, [Duel("batch", first, other, [0.2], verdict)], [], [], False, None)


def test_a_plan_tells_the_user_that_the_usual_value_beat_theirs(facts_for):
    poor = {"engine_args": ("-ub", "32")}
    (usual,) = [knob.value for knob in knobs_of(make_plan(facts_for())) if knob.name == "batch"]
    tuner._store(outcome_of(facts_for(**poor), {"batch": usual}, "won"), facts_for(**poor))
    assert f"`serve tune` chose batch {usual}, and you set 32." in make_plan(facts_for(**poor)).advice
    assert make_plan(facts_for()).tuning.summary == "the usual settings were the best"


def test_a_value_from_a_variable_is_named_once_it_has_won(facts_for, monkeypatch):
    command = {"profile": "cpu-16gb", "backend": "transformers"}
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    facts = facts_for(**command)
    usual = knobs_of(best_plan(facts))[0].choices[0]
    outcome = outcome_of(facts, {"threads": usual}, "lost")
    duel = replace(outcome.duels[0], move=f"threads {usual}", log_ratios=[-1])
    tuner._store(replace(outcome, duels=[duel]), facts)
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert make_plan(facts_for(**command)).tuning.summary == "threads 1"


def test_a_plan_says_that_its_tuning_was_disturbed(facts_for):
    outcome = outcome_of(facts_for(), {"batch": "2048"}, "won")
    tuner._store(replace(outcome, is_disturbed=True), facts_for())
    assert "the CPU was busy" in make_plan(facts_for()).tuning.summary


@pytest.mark.parametrize(("verdict", "is_replaced"), [("open", False), ("lost", True), ("won", True)])
def test_an_earlier_result_is_replaced_only_after_its_verdict(facts_for, verdict, is_replaced):
    outcome = outcome_of(facts_for(), {"batch": "2048"}, verdict)
    assert replace(outcome, earlier=outcome.duels[0].challenger).has_compared == is_replaced


def test_a_conversion_needs_room_beside_the_engines_that_run(facts_for):
    plan = make_plan(facts_for())
    room = shares.taken_by(plan) + shares.taken_by(plan)
    greedy = replace(plan, recipe=replace(plan.recipe, memory_bytes=room[shares.HOST]))
    assert can_start_beside(replace(plan, recipe=replace(plan.recipe, memory_bytes=0)), [plan], room)
    assert not can_start_beside(greedy, [plan], room)
    greedy.model_folder.mkdir(parents=True)
    assert can_start_beside(greedy, [plan], room)


def test_too_few_timings_do_not_replace_a_measured_speed(facts_for):
    plan = make_plan(facts_for())
    learned.remember_speeds(plan, [50, 50, 50])
    learned.remember_speeds(plan, [20], replaces_earlier=True)
    assert make_plan(facts_for()).speed.source == "measured"


def test_it_ends_when_the_model_changes(facts_for, model):
    store(facts_for())
    assert make_plan(facts_for()).tuning
    write_model(model, **EIGHT_B | {"rope_theta": 12345})
    assert make_plan(facts_for()).tuning is None


def test_it_ends_when_the_engine_changes(facts_for, tmp_path):
    (program := tmp_path / "engine").touch()
    plan = replace(store(facts := facts_for()), environment=Environment(program, {"engine": "1"}))
    assert target_of(plan) != target_of(replace(plan, environment=Environment(program, {"engine": "2"})))
    learned.remember_tuning(plan, learned.with_learned(facts).tunings[0])
    assert learned.with_learned(facts).tunings
    os.utime(program, (0, 0))  # upgraded in place
    assert not learned.with_learned(facts).tunings


def test_a_tuned_start_that_fails_is_tried_again_untuned(facts_for):
    untuned = make_plan(facts_for())
    store(facts_for())
    error = StokerError("engine-failed", "It crashed.", phase="start")
    retry = Remedies().after(error, make_plan(facts_for()), facts_for())
    assert make_plan(retry.facts).preview().command == untuned.preview().command


@pytest.mark.parametrize(
    "damage",
    [
        {"format": 2},
        {"choice": None, "samples": None},
        {"choice": {"model": "x", "flags": {"trust_remote_code": True}}, "estimate": -1},
        {"choice": {"model": "x", "flags": {"quantize": "7bit"}}, "setup": 1},
        {"time": 1e300, "samples": [0, -1, 0]},
        {"time": "soon", "samples": [float("nan")] * 3},
        b"",
        b"\xff\x00[",
        b"[]",
    ],
    ids=str,
)
def test_a_damaged_file_is_harmless(facts_for, home, damage):
    untuned = make_plan(facts := facts_for()).to_json()
    learned.remember_speeds(store(facts), [1, 1, 1])
    for path in home.glob("*/*/*.json"):
        is_raw = isinstance(damage, bytes)
        path.write_bytes(damage if is_raw else json.dumps(json.loads(path.read_text()) | damage).encode())
    assert (facts_for().tunings, facts_for().speeds) == ((), ())
    assert make_plan(facts_for()).to_json() == untuned


def test_the_cache_lists_and_clears_them(facts_for):
    learned.remember_speeds(store(facts_for()), [1, 1, 1])
    assert [entry["kind"] for entry in in_process("cache")["entries"] if entry["kind"] != "hub"] == [
        "tunings",
        "speeds",
    ]
    in_process("cache", "--clean", "tunings")
    assert make_plan(facts_for()).tuning is None
    assert facts_for().speeds


@pytest.mark.parametrize("rate", [3, 300])
def test_measured_speeds_correct_the_range_and_never_the_precision(facts_for, rate):
    first = make_plan(facts_for())
    four_bits = make_plan(facts_for(quantize="4bit")).speed
    learned.remember_speeds(first, [rate, 10 * rate])
    assert make_plan(facts_for()).speed == first.speed  # Two replies prove nothing.
    learned.remember_speeds(first, [rate])
    later = make_plan(facts_for())
    assert later.preview().command == first.preview().command
    assert (later.speed.low + later.speed.high) / 2 == pytest.approx(rate, rel=0.01)
    assert "as measured here" in later.describe_capacity()
    scaled = make_plan(facts_for(quantize="4bit")).speed
    assert scaled.source == "scaled"
    assert (scaled.low + scaled.high) / 2 == pytest.approx(rate * four_bits.low / first.speed.low, rel=0.02)
    assert make_plan(facts_for(engine_args=("-ub", "32"))).speed.source == "estimated"
