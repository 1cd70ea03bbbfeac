"""Runs a release, and keeps what it stores in a folder named after it, without this machine's paths and name.

PYTHONPATH=tests python tests/release/record.py CLONE_OF_THE_RELEASE tests/release/COMMIT
"""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from support.commands import Server, scripted
from support.engines import SMOLLM, snapshot
from support.hub import FakeHub
from support.product_image import IMAGE
from support.stored import HUB_CACHE, PARTIAL, VULKAN_MACHINE, publish_large, publish_tiny, received_parts

CLONE, OUT = (Path(word).resolve() for word in sys.argv[1:])
SERVE = CLONE / ".venv/bin/serve"
HOME = Path("home")
REAL_ENGINES = {"PYTHONPATH": "", "STOKER_NO_INSTALL": "0"}


def call(*arguments, **variables):
    return subprocess.run(
        [SERVE, *arguments], env=os.environ | variables, stdout=subprocess.DEVNULL
    ).returncode


def start(*arguments, **variables):
    return Server(*arguments, env=variables, program=[SERVE])


def keep(*patterns):
    for pattern in patterns:
        paths = [path for path in Path().glob(pattern) if not path.is_symlink()]
        assert paths, pattern
        for path in paths:
            content = path.read_bytes()
            if path.suffix == ".json":
                text = content.decode().replace(str(HOME.resolve()), "/home/user/.cache/stoker")
                text = text.replace(f'"{socket.gethostname()}"', '"HOST"')
                content = re.sub(r'"birth": ".*"', '"birth": "BIRTH"', text).encode()
            target = OUT / path.with_name(path.name.replace(f"{socket.gethostname()}-", "HOST-"))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)


def kill_during_download(hub, after_bytes, *arguments, **variables):
    hub.is_holding.clear()
    hub.hold_at = hub.bytes_sent + after_bytes
    with subprocess.Popen([SERVE, "prepare", *arguments], env=os.environ | variables) as launcher:
        assert hub.is_holding.wait(120)
        for process in (launcher, *psutil.Process(launcher.pid).children(recursive=True)):
            process.kill()
    hub.hold_at = None


def record_model(hub):
    publish_tiny(hub, Path.cwd())
    assert call("doctor", "--profile", "cpu-16gb", "--save-profile", "profile.toml") == 0
    with start("org/tiny", "--profile", "profile.toml", SCRIPTED="crash:MemoryError;healthy"):
        keep("profile.toml", "home/measurements/*", "home/verified/*", "home/prepared/*/*")


def record_servers():
    shutil.rmtree(HOME / "servers")
    with start("org/tiny", "--name", "team/stopped"):
        pass
    assert call("org/tiny", "--name", "failed", "--port", "0", SCRIPTED="crash:it broke") != 0
    with start("org/tiny", "--name", "killed") as server:
        server.stop(signal.SIGKILL)
    with start("org/tiny", "org/other"):
        keep("home/servers/*.json", "home/servers/ended/*")


def record_partial_download(hub):
    weights = publish_tiny(hub, Path.cwd(), "org/partial", mebibytes=260) / "model.safetensors"
    kill_during_download(hub, 200 * 2**20, "org/partial")
    (progress,) = (path for path in Path().glob(f"{PARTIAL}/*.progress") if path.stat().st_size > 8)
    keep(str(progress))
    # The data is too large to keep, so the test writes it again.
    received = progress.with_suffix("").read_bytes()
    assert all(received[at : at + len(data)] == data for at, data in received_parts(progress, weights))


def record_replacement(hub):
    publish_large(hub, Path.cwd())
    kill_during_download(hub, 2**24, "org/large", "--profile", "a100-80gb", **REAL_ENGINES)
    keep("home/replacements/*")


def record_engine():
    Path("vulkan.toml").write_text(VULKAN_MACHINE)
    assert call("install", "llamacpp", "--profile", "vulkan.toml", **REAL_ENGINES) == 0
    (path,) = HOME.glob("engines/llamacpp-*-ready-*/stoker-files.json")
    listing = json.loads(path.read_text())  # It names thousands of files. The programs are enough.
    listing["files"] = {name: size for name, size in listing["files"].items() if name.startswith("bin/llama")}
    path.write_text(json.dumps(listing, indent=2) + "\n")
    keep("home/engines/llamacpp-*-ready-*/stoker-*.json")


def record_manifests():
    """The model must lie where the pod will have it, so the release runs with a /srv of its own. Needs root."""
    Path("node.toml").write_text('cores = 1\nmemory = "8 GiB"')
    place = 'mount -t tmpfs tmpfs /srv && cp -rL "$0" /srv/older && exec "$@"'
    flags = f"--profile node.toml --image {IMAGE} --replicas 2 --model-claim older --context 2048".split()
    command = ["unshare", "--mount", "sh", "-c", place, snapshot(SMOLLM), SERVE, "k8s", "/srv/older", *flags]
    Path("manifests.yaml").write_bytes(subprocess.check_output(command))
    keep("manifests.yaml")


with tempfile.TemporaryDirectory() as scratch, FakeHub(HUB_CACHE) as hub:
    os.chdir(scratch)
    record_manifests()
    os.environ |= hub.env | scripted() | {"STOKER_HOME": str(HOME.resolve())}
    os.environ["PYTHONPATH"] = str(CLONE / "tests/stand_ins/plugin")
    record_model(hub)
    publish_tiny(hub, Path.cwd(), "org/other")
    record_servers()
    record_partial_download(hub)
    record_replacement(hub)
    record_engine()
