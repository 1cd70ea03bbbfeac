"""llama.cpp's build for a profile, which runs on any CPU of its architecture."""

import os
import platform
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from launcher.backends.llamacpp.install import inventory
from launcher.backends.llamacpp.install.source_build import SourceBuild
from launcher.backends.llamacpp.install.toolchain import Toolchain
from support.commands import Server, eventually, request, succeed
from support.engines import WITH_ENGINES

from launcher.backend import digest
from launcher.config import load_settings
from launcher.hardware.profiles import load_profile
from launcher.server.site import free_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="images are for Linux")

VARIANTS = ("BUILD_SHARED_LIBS", "GGML_BACKEND_DL", "GGML_CPU_ALL_VARIANTS")
PORTABLE_HOME = os.environ.get("PORTABLE_HOME")


def real(profile, **changes):
    return replace(load_profile(profile), is_profile=False, **changes)


def pretend_installed(executable):
    executable.parent.mkdir(parents=True)
    executable.touch()
    record = '{"format": 1, "executable": "bin/llama-server", "accelerator": "cpu", "features": []}'
    (executable.parents[1] / "stoker-environment.json").write_text(record)
    return executable


def install(machine, home):
    return pretend_installed(SourceBuild(machine, "cpu", Toolchain()).future_executable(home))


def found(machine, home):
    return [server.executable for server in inventory.find_installs(machine, load_settings({"home": home}))]


@pytest.mark.parametrize(("profile", "api"), [("cpu-16gb", "cpu"), ("l4", "cuda"), ("arc-b580", "vulkan")])
def test_only_a_build_for_a_profile_has_the_variants(profile, api):
    portable, native = (SourceBuild(it, api, Toolchain()) for it in (load_profile(profile), real(profile)))
    assert [portable._settings()[name] for name in ("GGML_NATIVE", *VARIANTS)] == ["OFF", "ON", "ON", "ON"]
    assert [native._settings().get(name) for name in ("GGML_NATIVE", *VARIANTS)] == ["ON", "OFF", None, None]


def test_it_is_found_on_other_cpus_after_a_native_build_and_not_on_other_architectures(tmp_path, monkeypatch):
    portable, native = install(load_profile("cpu-16gb"), tmp_path), install(real("cpu-16gb"), tmp_path)
    assert found(real("cpu-16gb"), tmp_path) == [native, portable]
    assert found(real("cpu-16gb", cpu="An old CPU", cpu_flags=frozenset()), tmp_path) == [portable]
    assert found(real("l4"), tmp_path) == [portable]
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    assert found(real("cpu-16gb", arch="riscv64"), tmp_path) == []


def test_the_released_versions_build_for_a_cpu_profile_is_still_found_for_it(tmp_path):
    key = digest(("f5e6915", "x86_64", "CPU", "avx", "avx2", "f16c", "fma"))
    old = pretend_installed(tmp_path / f"engines/llamacpp-cpu-{key}/bin/llama-server")
    assert found(replace(load_profile("cpu-16gb"), cpu="CPU"), tmp_path) == [old]


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    """The real build, moved away from where it was made."""
    if not (PORTABLE_HOME and shutil.which("qemu-x86_64") and platform.machine() == "x86_64"):
        pytest.skip(
            "the build is too long for CI: install qemu-user, and set PORTABLE_HOME to a folder for it"
        )
    made = succeed(
        "install",
        "llamacpp",
        "--profile",
        "cpu-16gb",
        env={"STOKER_HOME": PORTABLE_HOME, **WITH_ENGINES},
        timeout=7200,
    )
    folder = Path(made["path"]).parents[1]
    moved = tmp_path_factory.mktemp("moved") / "engines" / folder.name
    return shutil.copytree(folder, moved, symlinks=True) / inventory.EXECUTABLE


@pytest.mark.slow
def test_every_variant_has_our_patch(portable):
    variants = list(portable.parent.glob("libggml-cpu-*.so"))
    assert len(variants) > 10
    assert [path.name for path in variants if b"threads have a free core" not in path.read_bytes()] == []


@pytest.mark.slow
def test_it_converts_quantizes_and_serves_with_its_own_libraries(portable, smollm):
    home = {"STOKER_HOME": str(portable.parents[3]), **WITH_ENGINES}
    flags = ("--backend", "llamacpp", "--profile", "cpu-16gb", "--quantize", "4bit", "--context", 256)
    with Server(smollm, *flags, env=home) as server:
        assert "Paris" in server.answer()
        mapped = {Path(part.path) for process in server.descendants for part in process.memory_maps()}
    assert {path.parent for path in mapped if path.name.startswith("libggml")} == {portable.parent}


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "variant"), [("Nehalem", "sse42"), ("Haswell", "haswell")])
def test_an_older_cpu_gets_its_own_variant(portable, smollm_gguf, cpu, variant):
    server = ("qemu-x86_64", "-cpu", cpu, portable, "-m", smollm_gguf, "-c", "64", "-t", "1", "--no-warmup")
    url = f"http://127.0.0.1:{(port := free_port())}"

    def is_ready():
        with suppress(OSError):
            return request(f"{url}/health").status == 200
        return process.poll() is not None

    with subprocess.Popen([*server, "--port", str(port)], stdout=subprocess.DEVNULL) as process:
        try:
            eventually(is_ready, timeout=600)
            reply = request(f"{url}/v1/completions", {"prompt": "1, 2, 3", "max_tokens": 3, "temperature": 0})
            mapped = Path(f"/proc/{process.pid}/maps").read_text()
        finally:
            process.kill()
    assert set(re.findall(r"libggml-cpu-(\w+)", mapped)) == {variant}
    assert reply.json["choices"][0]["text"] == ", 4"
