"""llama.cpp's real Vulkan back end, on Mesa's software device."""

import os
from pathlib import Path

import pytest

from support.commands import succeed
from support.engines import HOME, WITH_ENGINES

# Without this, llama.cpp passes over a software device.
WITH_LAVAPIPE = {**WITH_ENGINES, "GGML_VK_VISIBLE_DEVICES": "0"}


def software_gpu(folder, free="1500 MiB"):
    """The flags for a machine whose GPU has this much free."""
    card = f'kind = "vulkan"\nname = "llvmpipe"\nmemory = "2 GiB"\nmemory_free = "{free}"'
    (folder / "lavapipe.toml").write_text(f'cores = 1\nmemory = "8 GiB"\n[[accelerator]]\n{card}\n')
    return "--profile", folder / "lavapipe.toml"


def as_the_users_own(server):
    """Only a build from source may spill, and CI has no time for one. The user's own build may too."""
    return {**WITH_LAVAPIPE, "PATH": f"{server.parent}:{os.environ['PATH']}"}


@pytest.fixture(scope="session")
def ready_server(tmp_path_factory):
    """conda-forge's build. It also runs on the CPU, without a Vulkan driver."""
    machine = software_gpu(tmp_path_factory.mktemp("vulkan"))
    env = {**WITH_LAVAPIPE, "STOKER_HOME": str(HOME)}
    return Path(succeed("install", "llamacpp", *machine, env=env, timeout=1800)["path"])


@pytest.fixture(scope="session")
def vulkan_server(engine_python, ready_server):
    if not list(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*")):
        why = "this rig needs mesa-vulkan-drivers; .ci/run installs it"
        (pytest.fail if os.environ.get("RIGS_REQUIRED") else pytest.skip)(why)
    return ready_server
