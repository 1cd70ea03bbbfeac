"""A backend from outside gets what the built-in ones do, by answering the planner's questions."""

from dataclasses import dataclass, replace

import pytest
from support.models import EIGHT_B, write_gguf, write_model

from launcher import StokerError
from launcher.backend import GIB, Backend, Launch, Layout, Memory, Support, require
from launcher.config import load_settings
from launcher.facts.gather import gather_facts
from launcher.planning.planner import make_plan


class Plain(Backend):
    name = "plain"
    kinds = ("cuda",)

    def launch(self, job, support, setup, site):
        return Launch(("plain",))


@dataclass(frozen=True)
class Decided(Support):
    layer_bytes: int = 0


class Offloading(Plain, Backend[Decided]):
    def support(self, job):
        return Decided(layer_bytes=GIB)

    def offloads(self, job, support, setup):
        return [replace(setup, cpu_layers=count) for count in range(4, 32, 4)]

    def memory(self, job, support, setup):
        return Memory((32 - setup.cpu_layers) * support.layer_bytes, 0, 0)

    def launch(self, job, support, setup, site):
        return Launch(("plain", str(support.layer_bytes)))


class Pipelined(Plain):
    def layouts(self, job, support):
        return [Layout(1), Layout(3, stages=3)]


def plan(model, *backends, **flags):
    facts = gather_facts(str(model), load_settings({"profile": "rtx-3090", **flags}), to_run=False)
    return make_plan(replace(facts, backends=backends), finds_larger=False)


def refusal(model, *backends, **flags):
    with pytest.raises(StokerError) as raised:
        plan(model, *backends, **flags)
    return raised.value


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path, **EIGHT_B)


def test_the_least_offload_that_fits_is_taken_and_the_backend_gets_its_support_back(model):
    made = plan(model, Offloading())
    assert (made.setup.cpu_layers, made.preview().command) == (12, ("plain", str(GIB)))
    assert refusal(model, Offloading(), strict=True).cause == "out-of-memory"


def test_only_the_layouts_that_a_backend_offers_are_used(model):
    three = {"profile": "rtx-3090:3", "devices": "0,1,2"}
    assert plan(model, Pipelined(), **three).setup.stages == 3
    assert refusal(model, Plain(), **three).cause == "parallel-indivisible"
    assert "one node only" in refusal(model, Plain(), nodes=2).message


def test_a_refused_format_names_the_backends_that_read_it(tmp_path):
    class Checking(Plain):
        def support(self, job):
            require.not_gguf(job)

    class Declaring(Plain):
        formats = ("safetensors",)

    class Reader(Plain):
        name = "reader"
        formats = ("gguf",)

    gguf = write_gguf(tmp_path / "model.gguf", 1)
    for backend in (Checking(), Declaring()):
        assert refusal(gguf, backend, Reader(), backend="plain").fix.startswith("Use --backend reader.")
        assert refusal(gguf, backend).fix == "Choose another --backend."
    assert refusal(write_model(tmp_path / "other"), Reader()).cause == "format-unsupported"
