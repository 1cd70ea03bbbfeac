"""Real podman, and a network of a test's own."""

import ctypes
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from filelock import FileLock

from support.commands import CACHE

CLONE_NEWNET = 0x40000000
BASE_IMAGE = "localhost/stoker-test-base:1"


def sh(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
    return result.stdout


def require_rig(*programs):
    missing = [str(program) for program in programs if not shutil.which(program)] + ["root"] * (
        os.geteuid() != 0
    )
    if missing:
        (pytest.fail if os.environ.get("RIGS_REQUIRED") else pytest.skip)(
            f"this rig needs {', '.join(missing)}; .ci/run installs it"
        )


@contextmanager
def private_network():
    """For this thread, and whatever it starts. Bridges and firewall rules vanish with it."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as original:
        assert libc.unshare(CLONE_NEWNET) == 0
        try:
            sh("ip", "link", "set", "lo", "up")
            yield
        finally:
            assert libc.setns(original.fileno(), CLONE_NEWNET) == 0


@pytest.fixture(scope="session")
def podman(tmp_path_factory):
    with podman_store(tmp_path_factory.mktemp("podman")) as config:
        yield config


@contextmanager
def podman_store(run):
    """Makes plain `podman` use a store of its own, with a Debian base image. Yields its config file."""
    require_rig("podman", "runc", "debootstrap", "ip")
    store = CACHE / "podman"
    (run / "storage.conf").write_text(
        f'[storage]\ndriver="overlay"\ngraphroot="{store}/root"\nrunroot="{store}/run"\n'
    )
    (run / "containers.conf").write_text(
        f'[engine]\nruntime="runc"\ncgroup_manager="cgroupfs"\nevents_logger="file"\ntmp_dir="{store}/tmp"\n'
        f'[network]\nnetwork_backend="netavark"\nnetwork_config_dir="{run}/net"\n'
        '[containers]\ndefault_ulimits=["nofile=4096:4096","nproc=4096:4096"]\n'
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_STORAGE_CONF", str(run / "storage.conf"))
        patch.setenv("CONTAINERS_CONF", str(run / "containers.conf"))
        with FileLock(CACHE / "podman.lock"):
            _make_base_image(run)
        yield run / "containers.conf"


def _make_base_image(run):
    if subprocess.run(["podman", "image", "exists", BASE_IMAGE]).returncode:
        sh(
            "debootstrap",
            "--variant=minbase",
            "--include=python3,python3-venv,ca-certificates",
            "bookworm",
            run / "root",
        )
        sh("tar", "-C", run / "root", "-cf", run / "base.tar", ".")
        sh("podman", "import", "--change", "ENV PATH=/usr/sbin:/usr/bin", run / "base.tar", BASE_IMAGE)
