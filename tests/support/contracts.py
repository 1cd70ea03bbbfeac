"""Engines that need a GPU, installed at the product's own pins, and asked questions that need none."""

import json
import re
import subprocess
import sys

from support.commands import ROOT, TIMEOUT
from support.engines import cached_environment, site_packages, uv

GPU_ONLY = re.compile(
    r"torch(vision|audio|codec|-c-dlpack-ext)?==|nvidia-(?!ml-py)|cuda-|triton|flash|cupy|nccl|ray==|timm|tilelang|quack|humming|tokenspeed|pynvvideo|nixl"
)


def resolve(plan):
    """For Linux with CUDA, whatever this machine is."""
    platform = (
        "--python-platform",
        "x86_64-manylinux_2_35",
        "--python-version",
        "{}.{}".format(*sys.version_info),
    )
    pins = "\n".join(pin.replace("torch==", "torch===") for pin in plan.to_json()["pins"])
    return uv("pip", "compile", "-", *platform, "--no-header", "--no-annotate", input=pins).split()


def real_engine(name, plan, engine_python):
    """Everything that the pins resolve to, with the CPU's torch in place of what only a GPU can load."""
    python = cached_environment(
        name, ["--no-deps", *(pin for pin in resolve(plan) if not GPU_ONLY.match(pin))]
    )
    (site_packages(python) / "torch.pth").write_text(str(site_packages(engine_python)))
    return python


def ask(python, *calls, checks="contract_checks.py"):
    command = [python, ROOT / "tests/support" / checks, json.dumps(calls, default=str)]
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        stdin=subprocess.DEVNULL,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])
