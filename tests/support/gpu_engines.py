"""The real lmdeploy and MII, at the product's own pins, on a CPU. stand_ins/without_a_gpu has their kernels."""

import tempfile
from pathlib import Path

import pytest

import launcher
from support.commands import STAND_INS
from support.contracts import real_engine
from support.engines import OUT, cached_environment, checkpoint, layered_environment, site_packages
from support.models import OPT_1_3B, write_model

KERNELS = STAND_INS / "without_a_gpu"
# numpy 2.4 breaks Triton's interpreter.
TRITON = ["--no-deps", "triton==3.6.0", "numpy==2.3.5"]


def as_installed(name, engine_python):
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder), **OPT_1_3B) if name == "mii" else write_model(Path(folder))
        return real_engine(name, launcher.plan(model, backend=name, profile="a10", force=True), engine_python)


def with_kernels(name, folder, *pythons):
    """A line of a .pth file runs in every process of the environment, also in those that an engine spawns."""
    return layered_environment(folder, *map(site_packages, pythons), KERNELS, f"import {name}_on_cpu")


@pytest.fixture(scope="session")
def lmdeploy_python(engine_python, tmp_path_factory):
    layers = cached_environment("triton", TRITON), as_installed("lmdeploy", engine_python), engine_python
    return with_kernels("lmdeploy", tmp_path_factory.mktemp("lmdeploy"), *layers)


@pytest.fixture(scope="session")
def mii_python(engine_python, tmp_path_factory):
    return with_kernels(
        "mii", tmp_path_factory.mktemp("mii"), as_installed("mii", engine_python), engine_python
    )


@pytest.fixture(scope="session")
def smollm_for_mii(engine_python, smollm):
    """The same model with a key head for each query head. MII has no kernel for three that share one."""
    return checkpoint(engine_python, "repeat_key_heads", smollm, OUT)
