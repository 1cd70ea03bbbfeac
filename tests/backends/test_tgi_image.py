"""Which image TGI runs. The container runtime is a script, so nothing is ever pulled."""

from dataclasses import replace

import pytest
from launcher.backends.tgi import Tgi
from support.models import SEVEN_B, write_model

from launcher.config import load_settings
from launcher.facts.gather import gather_facts
from launcher.planning.planner import make_plan

SHORT = "huggingface/text-generation-inference:3.3.7"
FULL = f"ghcr.io/{SHORT}"
MIRRORED = f"mirror.example/cache/{SHORT}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), **SEVEN_B)


@pytest.mark.parametrize(
    ("profile", "given", "present", "expected", "is_pulled"),
    [
        ("a10", None, [], FULL, True),
        ("mi300x", None, [FULL], f"{FULL}-rocm", True),
        ("mi300x", None, [FULL, f"{SHORT}-rocm"], f"{SHORT}-rocm", False),
        ("a10", None, [SHORT], SHORT, False),
        ("a10", None, [MIRRORED], MIRRORED, False),
        ("a10", None, [MIRRORED, FULL], FULL, False),
        ("a10", None, [f"not-{SHORT}", f"{FULL}-rocm"], FULL, True),
        ("a10", MIRRORED, [FULL], MIRRORED, True),
        ("a10", "mine", ["localhost/mine:latest"], "localhost/mine:latest", False),
    ],
)
def test_a_copy_from_any_registry_spares_the_pull(
    model, tmp_path, profile, given, present, expected, is_pulled
):
    runtime = tmp_path / "docker"
    runtime.write_text(f"#!/bin/sh\necho {' '.join(present)}\n")
    runtime.chmod(0o755)
    settings = load_settings({"profile": profile, "backend": "tgi", "image": given})
    facts = gather_facts(str(model), settings, to_run=False)
    found = tuple(Tgi().discover(replace(facts.machine, container_runtime=str(runtime)), settings))
    plan = make_plan(replace(facts, environments=found))
    assert (expected in plan.preview().command, bool(plan.to_install)) == (True, is_pulled)
