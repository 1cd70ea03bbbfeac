"""Packs Stoker, lmdeploy, MII and the hardware check for a Linux machine that has a GPU and torch, but no
network. There, unpack the file and run gpu-kit/scripts/run-gpu-kit."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from uv import find_uv_bin

from launcher.backend.python.pip_settings import pip_settings, uv_variables
from launcher.units import size

ROOT = Path(__file__).parents[2]
PACKAGE = ("launcher", "backends", "profiles", "pyproject.toml", "README.md", "LICENSE")
CHECK = ("benchmarks/hardware", "scripts/run-gpu-kit", "tests/support/real_shapes.py")
# The kit uses the machine's own, since they must suit its card and each other.
MACHINE_HAS = "accelerate huggingface_hub numpy safetensors tokenizers torch transformers triton".split()
# For llama.cpp, object storage, several cards, images, other models than the check's, and MII's own server.
NOT_NEEDED = """py-rattler ray timm torchvision rdkit opencv-python-headless tilelang flash-linear-attention grpcio-tools
    cmake fastchat asyncio obstore nvidia-cublas-cu12 nvidia-cuda-runtime-cu12 nvidia-curand-cu12 nvidia-nccl-cu12""".split()
# TurboMind, MII's kernels for experts, and programs that only install or build.
UNUSED_FILES = (
    "lmdeploy/turbomind/_turbomind*",
    "lmdeploy/turbomind/lib64",
    "dskernels/libdeepspeedft.so",
    "bin/uv*",
)


def copy_sources(names, folder):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, folder / name)


def install_libraries(package, folder, python_version):
    """Stoker and both engines, at the pins of pyproject.toml."""
    (package / "excluded").write_text("\n".join([*MACHINE_HAS, *NOT_NEEDED]))
    command = [find_uv_bin(), "pip", "install", "--quiet", "--python", sys.executable, "--link-mode=copy"]
    command += ["--target", folder, "--excludes=excluded", f"--python-version={python_version}"]
    command += ["--python-platform=x86_64-manylinux_2_35", ".[lmdeploy,mii]"]
    subprocess.run(command, cwd=package, env=os.environ | uv_variables(pip_settings()), check=True)
    for path in [path for pattern in UNUSED_FILES for path in folder.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def pack(archive, python_version):
    with tempfile.TemporaryDirectory() as scratch:
        package, kit = Path(scratch, "package"), Path(scratch, "gpu-kit")
        copy_sources(PACKAGE, package)  # A build in the clone would keep files that have since been deleted.
        copy_sources(CHECK, kit)
        install_libraries(package, kit / "libraries", python_version)
        (kit / "python-version").write_text(python_version)
        (kit / "machine-has").write_text("\n".join(MACHINE_HAS))
        tar = ["tar", "--create", "--auto-compress", "--exclude=__pycache__", "--file", archive.absolute()]
        subprocess.run([*tar, kit.name], cwd=scratch, env=os.environ | {"XZ_OPT": "-T0"}, check=True)


def main():
    parser = argparse.ArgumentParser("scripts/pack-gpu-kit", description=__doc__)
    parser.add_argument("archive", nargs="?", type=Path, default=Path("gpu-kit.tar.xz"))
    parser.add_argument("--python-version", default="3.12", help="of the GPU machine (default: %(default)s)")
    options = parser.parse_args()
    try:
        pack(options.archive, options.python_version)
    except subprocess.CalledProcessError as error:
        sys.exit(f"The kit was not packed: {Path(error.cmd[0]).name} failed, for the reason above.")
    print(f"Wrote {options.archive}, {size(options.archive.stat().st_size)}")


if __name__ == "__main__":
    main()
