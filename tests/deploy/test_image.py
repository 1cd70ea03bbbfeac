"""The real Dockerfile, run as its manifest says."""

import json
import subprocess

import pynvml
import pytest
from support.commands import QUESTION, ROOT, eventually, succeed
from support.engines import SMOLLM
from support.rigs import sh

from launcher.stores.huggingface.hub_cache import hub_cache

ISOLATED = ("--network=none", "--cgroup-parent=stoker-test", "--cgroups=no-conmon")
DRIVER = "/usr/local/nvidia/lib64"


def test_the_image_serves_as_its_manifest_says(image, smollm, tmp_path):
    (tmp_path / "node.toml").write_text('cores = 2\nmemory = "16 GiB"')
    made = succeed("k8s", SMOLLM, "--profile", tmp_path / "node.toml", "--image", image, "--context", "2048")
    pod = made["manifests"][1]["spec"]["template"]["spec"]
    (prepare,), (server,) = pod["initContainers"], pod["containers"]
    for name in ("cache", "profile", "key"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o777)
    (tmp_path / "profile/profile.toml").write_text((tmp_path / "node.toml").read_text())
    (tmp_path / "key/api-key").write_text("sesame")
    (tmp_path / "ending").touch(0o666)
    (tmp_path / "ending").chmod(0o666)

    def podman_run(container, *flags, more=()):
        volumes = {
            tmp_path / "cache": "/cache",
            tmp_path / "profile": "/etc/stoker:ro",
            tmp_path / "key": "/etc/stoker-key:ro",
            hub_cache(): "/hub:ro",
            tmp_path / "ending": "/dev/termination-log",
        }
        locked_down = [
            "--read-only",
            "--cap-drop=all",
            "--user=12345:12345",
            "--passwd=false",
            *ISOLATED,
        ]
        variables = [
            "HF_HUB_CACHE=/hub",
            "HF_HUB_OFFLINE=1",
            "STOKER_PORT=tcp://127.0.0.1:1",
        ]
        limit = container["resources"]["limits"]["memory"].replace("Mi", "m")
        options = [
            f"--memory={limit}",
            *(f"--volume={a}:{b}" for a, b in volumes.items()),
            *(f"--env={v}" for v in variables),
        ]
        return subprocess.run(
            ["podman", "run", *flags, *locked_down, *options, image, *container["args"], *more],
            capture_output=True,
            text=True,
            cwd=tmp_path,
        )

    def inside(route, body=None):
        program = f"import urllib.request as u; print(u.urlopen(u.Request('http://127.0.0.1:8000{route}', {body and json.dumps(body).encode()}, {{'x-api-key': 'sesame'}})).read().decode())"
        return subprocess.run(
            ["podman", "exec", name, "python3", "-c", program], capture_output=True, text=True
        ).stdout

    prepared = podman_run(prepare, "--rm")
    assert prepared.returncode == 0, prepared.stderr
    name = podman_run(server, "--detach").stdout.strip()
    try:
        eventually(
            lambda: (
                inside("/readyz") or sh("podman", "inspect", "--format={{.State.Status}}", name) == "exited\n"
            ),
            timeout=300,
        )
        assert "Paris" in inside("/v1/chat/completions", {"messages": QUESTION, "temperature": 0}), (
            subprocess.run(["podman", "logs", name], capture_output=True).stderr
        )
        sh("podman", "exec", name, "sh", "-c", "true & exec true")
        eventually(lambda: "Z" not in sh("podman", "top", name, "state").split())
        sh("podman", "stop", "--time=60", name)
        assert sh("podman", "inspect", "--format={{.State.ExitCode}}", name) == "0\n"
    finally:
        sh("podman", "rm", "--force", name)
    too_long = ["--context", "99999", "--cache-tokens", "99999"]
    assert podman_run(server, "--rm", more=too_long).returncode == 3
    assert (tmp_path / "ending").read_text().startswith("context-too-long")


def test_it_finds_a_driver_that_is_mounted_as_on_gke(image, tmp_path):
    """The stand-in for NVML fails in a way that only a loaded library can."""
    for name in ("lib64", "bin"):
        (tmp_path / name).mkdir()
    source = f"int nvmlInitWithFlags(int flags) {{ return {pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}; }}"
    sh("gcc", "-shared", "-o", tmp_path / "lib64/libnvidia-ml.so.1", "-xc", "-", input=source)
    (tmp_path / "bin/nvidia-smi").write_text("#!/bin/sh\nexec stoker doctor --json\n")
    for path in (tmp_path / "bin/nvidia-smi", tmp_path):
        path.chmod(0o755)
    mounted = (f"--volume={tmp_path}:/usr/local/nvidia:ro", "--entrypoint=nvidia-smi")
    assert "the kernel still runs the old one" in sh("podman", "run", "--rm", *ISOLATED, *mounted, image)


@pytest.mark.parametrize(
    ("in_base", "expected"), [("", DRIVER), ("ENV LD_LIBRARY_PATH=/opt/lib", f"/opt/lib:{DRIVER}")]
)
def test_a_bases_own_libraries_come_first_and_the_working_folder_is_not_searched(
    podman, tmp_path, in_base, expected
):
    (ours,) = [line for line in (ROOT / "Dockerfile").read_text().splitlines() if "LD_LIBRARY_PATH" in line]
    (tmp_path / "Containerfile").write_text(f"FROM scratch\n{in_base}\n{ours}\n")
    made = sh("podman", "build", "--quiet", "--layers=false", tmp_path).split()[-1]
    variables = json.loads(sh("podman", "inspect", "--format={{json .Config.Env}}", made))
    sh("podman", "rmi", made)
    assert f"LD_LIBRARY_PATH={expected}" in variables
