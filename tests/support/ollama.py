"""Stores of Ollama's: written by hand in its layout, or by the real program."""

import hashlib
import json
import os
import shutil
import subprocess

import pytest

from launcher.server.site import free_port

from .commands import eventually
from .models import write_gguf


def write_stored_model(store, place, gibibytes=0.1, layers=(), **header):
    """`place` is HOST/OWNER/NAME/TAG. The layers besides the model hold a word each."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind in ("model", *layers):
        digest = hashlib.sha256(f"{place} {kind}".encode()).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_text(kind)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    manifest = store / "manifests" / place
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return write_gguf(store / "blobs" / listed[0]["digest"].replace(":", "-"), gibibytes, **header)


def create_with_ollama(folder, name, modelfile):
    """Returns the store."""
    if not shutil.which("ollama"):
        (pytest.fail if os.environ.get("RIGS_REQUIRED") else pytest.skip)("needs ollama; .ci/run installs it")
    (folder / "Modelfile").write_text(modelfile)
    own = {"OLLAMA_HOST": f"127.0.0.1:{free_port()}", "OLLAMA_MODELS": folder / "store", "HOME": folder}
    quiet = {"env": {**os.environ, **own, "OLLAMA_NO_CLOUD": "1"}, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["ollama", "serve"], **quiet) as daemon:
        try:
            eventually(lambda: not subprocess.run(["ollama", "list"], **quiet).returncode)
            subprocess.run(["ollama", "create", name, "-f", folder / "Modelfile"], check=True, **quiet)
        finally:
            daemon.terminate()
    return folder / "store"
