"""What is tried after each kind of failure, on the built-in engines of a 3090."""

import pytest
from support.models import SEVEN_B, write_model

from launcher.causes import CAUSES
from launcher.config import Settings
from launcher.errors import StokerError
from launcher.facts.gather import gather_facts
from launcher.planning.planner import make_plan
from launcher.server.remedies import Remedies


@pytest.fixture(scope="module")
def attempts(tmp_path_factory):
    """Every plan that is tried when each one fails in the same way."""
    model = write_model(tmp_path_factory.mktemp("model"), **{**SEVEN_B, "num_hidden_layers": 8})

    def fail_all(cause, phase="start", **options):
        facts = gather_facts(str(model), Settings(profile="rtx-3090", **options), to_run=False)
        remedies, tried = Remedies(), []
        while len(tried) < 20:
            plan = make_plan(facts)
            tried.append((plan.backend_name, plan.setup.dtype, plan.setup.context))
            if not (step := remedies.after(StokerError(cause, "Failed.", phase=phase), plan, facts)):
                break
            facts = step[0]
        return tried

    return fail_all


FIRST = ("vllm", "bfloat16", 4096)


@pytest.mark.parametrize(
    ("cause", "second"),
    [
        ("host-out-of-memory", FIRST),
        ("context-too-long", ("vllm", "bfloat16", 2048)),
        ("dtype-unsupported", ("vllm", "float16", 4096)),
        ("dtype-overflow", ("vllm", "float32", 4096)),
        ("port-in-use", FIRST),
        ("jit-lock-stale", FIRST),
    ],
)
def test_the_remedy_is_tried_once_and_then_the_next_engine(attempts, cause, second):
    first_two, (following, *_) = attempts(cause)[:2], attempts(cause)[2]
    assert (first_two, following) == ([FIRST, second], "lmdeploy")


@pytest.mark.parametrize(
    ("cause", "phase"),
    [
        ("engine-failed", "start"),
        ("stalled", "start"),
        ("install-failed", "install"),
        ("unheard-of", "start"),
    ],
)
def test_an_engines_own_failure_tries_each_engine_once(attempts, cause, phase):
    engines = [engine for engine, *_ in attempts(cause, phase)]
    builds = ["llamacpp"] * (2 if phase == "start" else 1)  # conda-forge's, and then ours
    assert engines == ["vllm", "lmdeploy", "tgi", *builds, "transformers"]


def test_no_failure_of_a_download_changes_the_engine(attempts):
    assert [cause for cause in CAUSES if attempts(cause, "download") != [FIRST]] == []


@pytest.mark.parametrize(
    ("cause", "phase"),
    [
        ("stalled", "install"),
        ("killed", "install"),
        ("index-unreachable", "install"),
        ("killed", "prepare"),
        ("host-out-of-memory", "prepare"),
        ("disk-full", "start"),
        ("weights-corrupt", "start"),
        ("lock-timeout", "start"),
    ],
)
def test_a_fault_of_the_host_or_the_model_stops_at_once(attempts, cause, phase):
    assert attempts(cause, phase) == [FIRST]


def test_what_the_user_chose_is_kept(attempts):
    assert set(attempts("out-of-memory", backend="vllm", context=4096)) == {FIRST}
    assert attempts("out-of-memory", backend="vllm", context=4096, cache_tokens=4096, strict=True) == [FIRST]
    assert attempts("dtype-overflow", strict=True, dtype="bfloat16") == [FIRST]
