"""How to start each adapter here: each function yields the arguments and variables for `serve`."""

import json
import os
import shutil
import sys
import sysconfig
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from launcher.backends.transformers import SERVER

from launcher import workers
from launcher.hardware.profiles import load_profile, to_toml
from support.commands import CACHE, ROOT, STAND_INS
from support.engines import (
    WITH_ENGINES,
    add_distribution,
    layered_environment,
    site_packages,
    uv,
)
from support.rigs import BASE_IMAGE, private_network, sh
from support.vulkan import WITH_LAVAPIPE, as_the_users_own, software_gpu

CDI_SPEC = Path("/var/run/cdi/stoker-test.json")
MINDIE_CONFIG = {
    "ServerConfig": {
        "ipAddress": "127.0.0.1",
        "managementIpAddress": "127.0.0.2",
        "port": 1025,
        "managementPort": 1026,
        "httpsEnabled": True,
        "interCommTLSEnabled": True,
    },
    "BackendConfig": {
        "npuDeviceIds": [[0, 1, 2, 3]],
        "ModelDeployConfig": {
            "maxSeqLen": 2560,
            "maxInputTokenLen": 2048,
            "ModelConfig": [{"worldSize": 4, "cpuMemSize": 0, "trustRemoteCode": False}],
        },
        "ScheduleConfig": {
            "maxPrefillBatchSize": 50,
            "maxPrefillTokens": 8192,
            "maxBatchSize": 200,
            "maxIterTimes": 512,
            "maxPreemptCount": 0,
        },
    },
}


def real_model_behind(python):
    return {
        "REAL_PYTHON": str(python),
        "REAL_WORKERS": str(workers.FOLDER),
        "REAL_SERVER": str(SERVER),
        "STOKER_LLGUIDANCE": sysconfig.get_path("platlib"),
    }


def profile(folder, name, **changes):
    (folder / "machine.toml").write_text(to_toml(replace(load_profile(name), **changes)))
    return "--profile", folder / "machine.toml"


def on_a_pretended_card(python, folder):
    """--force, because the torch of this Python is built for the CPU."""
    cores = len(os.sched_getaffinity(0))
    return "--engine-python", python, "--force", *profile(folder, "a10", cores=cores)


@contextmanager
def transformers(get, folder):
    get("engine_python")
    yield [get("smollm")], WITH_ENGINES


@contextmanager
def llamacpp(get, folder):
    yield [get("smollm_gguf")], WITH_ENGINES


@contextmanager
def llamacpp_ready(get, folder):
    """conda-forge's build, which is older than the pinned source. Here it computes on the CPU."""
    yield [get("smollm_gguf")], {"PATH": f"{get('ready_server').parent}:{os.environ['PATH']}"}


@contextmanager
def llamacpp_on_vulkan(get, folder):
    get("vulkan_server")
    yield [get("smollm_gguf"), *software_gpu(folder)], WITH_LAVAPIPE


@contextmanager
def llamacpp_spilled(get, folder):
    yield [get("smollm_gguf"), *software_gpu(folder, "800 MiB")], as_the_users_own(get("vulkan_server"))


@contextmanager
def house(get, folder):
    source = shutil.copytree(ROOT / "tests/release/075da35/outside_backend", folder / "source")
    uv("pip", "install", "--python", sys.executable, "--target", folder / "site", source)
    yield [get("smollm_gguf")], {"PYTHONPATH": str(folder / "site"), "HOUSE_SERVER": str(get("llama_server"))}


@contextmanager
def vllm_on_cpu(get, folder):
    yield [get("smollm"), "--engine-python", get("vllm_python")], {}


@contextmanager
def vllm(get, folder):
    python = get("engine_python")
    layered = layered_environment(folder / "env", STAND_INS, STAND_INS / "packages", site_packages(python))
    add_distribution(layered, "vllm", "0.35.0")
    yield (
        [get("smollm"), *on_a_pretended_card(layered, folder)],
        {
            **real_model_behind(python),
            "VLLM_PORT": "tcp://127.0.0.1:80",
        },
    )


@contextmanager
def lmdeploy(get, folder):
    yield [get("smollm"), *on_a_pretended_card(get("lmdeploy_python"), folder)], {}


@contextmanager
def mii(get, folder):
    yield [get("smollm_for_mii"), *on_a_pretended_card(get("mii_python"), folder)], {}


@contextmanager
def tgi(get, folder):
    python, settings, image = get("engine_python"), get("podman"), "localhost/stand-in/tgi:1"
    if list(CDI_SPEC.parent.glob("*nvidia*")) or list(Path("/etc/cdi").glob("*nvidia*")):
        pytest.skip("this machine has real GPUs for podman; run `pytest -m hardware`")
    variables = {**real_model_behind(python), "PYTHONPATH": STAND_INS}
    entry = json.dumps([str(python), str(STAND_INS / "programs/tgi_launcher.py")])
    (folder / "Containerfile").write_text(
        f"FROM {BASE_IMAGE}\nENV {' '.join(f'{k}={v}' for k, v in variables.items())}\nENTRYPOINT {entry}\n"
    )
    sh("podman", "build", "--pull=never", "--network=none", "-t", image, folder)
    # In place of baking in a gigabyte of torch, every container of this store sees ours.
    visible = {ROOT, CACHE / "home", Path(sys.base_prefix), Path("/usr/lib")}
    (folder / "containers.conf").write_text(
        f"{settings.read_text()}volumes={json.dumps([f'{path}:{path}:ro' for path in visible])}\n"
    )
    gpu = {"name": "0", "containerEdits": {"env": ["GRANTED_GPU=0"]}}
    CDI_SPEC.parent.mkdir(exist_ok=True)
    CDI_SPEC.write_text(json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [gpu]}))
    model = folder / "a model, 模型"
    model.mkdir()
    for path in get("smollm").iterdir():
        shutil.copyfile(path, model / path.name)
    try:
        with private_network():
            yield (
                [model, "--image", image, *profile(folder, "a10", container_runtime="podman")],
                {"CONTAINERS_CONF": str(folder / "containers.conf")},
            )
    finally:
        CDI_SPEC.unlink()


@contextmanager
def mindie(get, folder, config=None):
    """A user's own install, under a home whose path MindIE would refuse."""
    home = folder / "用户 one"
    service = home / "Ascend/mindie/latest/mindie-service"
    files = {
        service / "conf/config.json": config or json.dumps(MINDIE_CONFIG),
        service
        / "bin/mindieservice_daemon": f'#!/bin/sh\nexec "{sys.executable}" "{STAND_INS}/programs/mindie_daemon.py" "$@"\n',
        home / "Ascend/ascend-toolkit/set_env.sh": "export ASCEND_HOME_PATH=/cann\n",
        home / "Ascend/nnal/atb/set_env.sh": '[ $# = 0 ] && export ATB_HOME_PATH="$ASCEND_HOME_PATH/atb"\n',
        home / "Ascend/mindie/set_env.sh": f'export MINDIE_LOG_TO_STDOUT=0 MIES_INSTALL_PATH="{service}"\n',
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o750)
    variables = {
        "HOME": str(home),
        "STOKER_HOME": str(home / "stoker"),
        "PYTHONPATH": str(STAND_INS),
        "MIES_CONTAINER_IP": "127.0.0.9",
    }
    yield (
        [get("smollm"), *profile(folder, "ascend-910b", cores=1)],
        {**real_model_behind(get("engine_python")), **variables},
    )
