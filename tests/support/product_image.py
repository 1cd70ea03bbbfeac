"""The product's image, for all tests. It is kept between runs, and a change of our source adds only a thin layer."""

import hashlib
import os
import subprocess

import pytest
from filelock import FileLock

from launcher.backend.python.pip_settings import pip_settings
from launcher.files import digest, tomllib
from support.commands import CACHE, ROOT
from support.rigs import BASE_IMAGE, sh

IMAGE = "localhost/stoker-test:1"
WHOLE_BUILD = "localhost/stoker-test-whole:1"
BUILD_ARGUMENTS = (f"--build-arg=BASE={BASE_IMAGE}", "--build-arg=ROUTER=yes")
NEW_SOURCE = f"""FROM {WHOLE_BUILD}
USER root
COPY . /source
RUN /opt/stoker/launcher/bin/pip install --no-cache-dir /source && rm -r /source
USER 10001:10001
"""


@pytest.fixture(scope="session")
def image(podman, tmp_path_factory):
    return build_image(tmp_path_factory.mktemp("image"))


def build_image(scratch):
    """Bring IMAGE up to date. The real Dockerfile runs when it, or the packages that it installs, have changed."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    del extras["dev"]
    recipe = digest((ROOT / "Dockerfile").read_text(), BUILD_ARGUMENTS, extras)
    source = _source_digest()
    labels = (f"--label=recipe={recipe}", f"--label=source={source}")
    with FileLock(CACHE / "image.lock"):
        earlier = [inspect(name, ".Id") for name in (IMAGE, WHOLE_BUILD)]
        if inspect(WHOLE_BUILD, ".Labels.recipe") != recipe:
            _build(scratch, *BUILD_ARGUMENTS, *labels, "-t", WHOLE_BUILD, "-t", IMAGE)
        if inspect(IMAGE, ".Labels.source") != source:
            (scratch / "Containerfile").write_text(NEW_SOURCE)
            _build(scratch, "--file", scratch / "Containerfile", *labels, "-t", IMAGE)
        for replaced in earlier:
            if inspect(replaced, ".RepoTags") == "[]":
                subprocess.run(["podman", "rmi", replaced], capture_output=True)
    return IMAGE


def inspect(name, field):
    """A field of an image, or an empty text if there is no such image."""
    command = ["podman", "image", "inspect", "--format={{" + field + "}}", name]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def _source_digest():
    files = [path for folder in ("backends", "launcher", "profiles") for path in (ROOT / folder).rglob("*")]
    files = [path for path in files if path.is_file() and "__pycache__" not in path.parts]
    contents = {
        str(path.relative_to(ROOT)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in [*files, ROOT / "pyproject.toml"]
    }
    return digest(sorted(contents.items()))


def _build(scratch, *flags):
    """Build with this machine's pip settings, as a company's build would."""
    kept = {key: value for key, value in pip_settings().items() if key in ("index-url", "find-links", "cert")}
    config = scratch / "pip.conf"
    config.write_text("[global]\n" + "".join(f"{key} = {value}\n" for key, value in kept.items()))
    paths = [path for value in kept.values() for path in value.split() if os.path.exists(path)]
    mounts = [f"--volume={config}:/etc/pip.conf:ro", *(f"--volume={path}:{path}:ro" for path in paths)]
    always = ("--pull=never", "--format=docker", "--network=host", "--layers=false")
    sh("podman", "build", *always, *mounts, *flags, ROOT)
