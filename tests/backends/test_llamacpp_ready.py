"""Which of conda-forge's builds is installed, from a channel that is laid out as its recipe says."""

import hashlib
import io
import json
import tarfile

import pytest
from launcher.backends.llamacpp.install.source_build import SourceBuild
from support.models import write_model

from launcher.config import load_settings
from launcher.facts.gather import gather_facts
from launcher.planning.planner import make_plan
from launcher.report import Reporter
from launcher.workspace import Workspace

pytestmark = pytest.mark.slow

VULKAN, CUDA = ["libvulkan-loader"], ["__cuda", "cuda-version 12.9.*"]
SERVER = """#!/bin/sh
echo --ctx-size --device
"""


def add_package(channel, name, version, build="0", number=0, depends=()):
    index = {
        "name": name,
        "version": version,
        "build": build,
        "build_number": number,
        "depends": list(depends),
    }
    index["subdir"] = "linux-64"
    files = {"bin/llama-server": f"{SERVER}# {version} {build}\n"} if name == "llama.cpp" else {}
    paths = [{"_path": path, "path_type": "hardlink"} for path in files]
    files |= {
        "info/index.json": json.dumps(index),
        "info/paths.json": json.dumps({"paths_version": 1, "paths": paths}),
    }
    archive = channel / "linux-64" / f"{name}-{version}-{build}.tar.bz2"
    with tarfile.open(archive, "w:bz2") as tar:
        for path, text in files.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(text), 0o755
            tar.addfile(member, io.BytesIO(text.encode()))
    listing = json.loads((channel / "linux-64/repodata.json").read_text())
    listing["packages"][archive.name] = {**index, "sha256": hashlib.sha256(archive.read_bytes()).hexdigest()}
    (channel / "linux-64/repodata.json").write_text(json.dumps(listing))


@pytest.fixture
def channel(tmp_path, monkeypatch):
    folder = tmp_path / "mirror/conda-forge"
    for subdir in ("linux-64", "noarch"):
        (folder / subdir).mkdir(parents=True)
        (folder / subdir / "repodata.json").write_text(
            json.dumps({"info": {"subdir": subdir}, "packages": {}})
        )
    for name, version in (("libvulkan-loader", "1.4"), ("cuda-version", "12.9"), ("cuda-driver-dev", "12.9")):
        add_package(folder, name, version)
    add_package(folder, "llama.cpp", "7880", "cuda129_0", 200, CUDA)
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", folder.parent.as_uri())
    monkeypatch.setattr(SourceBuild, "install", lambda *_: None)  # It would compile for an hour.
    return folder


@pytest.fixture
def installed(home, tmp_path):
    """The release and build that a profile gets, or "source"."""

    def install(profile):
        settings = load_settings({"profile": profile, "backend": "llamacpp"})
        needs = make_plan(
            gather_facts(str(write_model(tmp_path / "model")), settings, to_run=False)
        ).support.needs
        server = needs.install(Workspace(settings, Reporter()))
        return server.executable.read_text().rpartition("# ")[2].strip() if server else "source"

    return install


def test_each_card_gets_the_newest_tested_build_for_it(channel, installed):
    for release in ("9222", "12767"):
        add_package(channel, "llama.cpp", release, "cpu_mkl_0", 0, VULKAN)
        add_package(channel, "llama.cpp", release, "cuda129_0", 200, VULKAN + CUDA)
    cards = ("rx-7900xtx", "rtx-3090", "gtx-1080")
    assert list(map(installed, cards)) == ["9222 cpu_mkl_0", "9222 cuda129_0", "9222 cuda129_0"]


def test_an_older_build_and_then_the_source_follow_one_that_cannot_be_solved(channel, installed):
    add_package(channel, "llama.cpp", "9222", "cuda129_0", 200, [*CUDA, "a-library-that-was-removed"])
    cards = ("rtx-3090", "gtx-1080", "arc-b580")
    assert list(map(installed, cards)) == ["7880 cuda129_0", "source", "source"]
