"""Stores of Ollama's: written by hand in its layout, or by the real program."""

import hashlib
import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from launcher.server.site import free_port

from .commands import eventually
from .models import write_gguf


def write_blob(store, content):
    text = content if isinstance(content, str) else json.dumps(content)
    digest = hashlib.sha256(text.encode()).hexdigest()
    (store / "blobs" / f"sha256-{digest}").write_text(text)
    return f"sha256:{digest}"


def write_stored_model(store, place, gibibytes=0.1, layers=(), **header):
    """`place` is HOST/OWNER/NAME/TAG. `layers` has the text or JSON of each layer besides the model."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, content in {"model": f"{place} {gibibytes}", **dict(layers)}.items():
        listed.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": write_blob(store, content)}
        )
    config = listed.pop() if "config" in dict(layers) else None
    manifest = store / "manifests" / place
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "config": config, "layers": listed}))
    return write_gguf(store / "blobs" / listed[0]["digest"].replace(":", "-"), gibibytes, **header)


@contextmanager
def real_ollama(folder):
    """Yields the program's address, and a function that creates a model in `folder`/store from a Modelfile."""
    if not shutil.which("ollama"):
        (pytest.fail if os.environ.get("RIGS_REQUIRED") else pytest.skip)("needs ollama; .ci/run installs it")
    own = {"OLLAMA_HOST": f"127.0.0.1:{free_port()}", "OLLAMA_MODELS": folder / "store", "HOME": folder}
    quiet = {"env": {**os.environ, **own, "OLLAMA_NO_CLOUD": "1"}, "stderr": subprocess.DEVNULL}

    def create(name, modelfile):
        (folder / "Modelfile").write_text(modelfile)
        subprocess.run(["ollama", "create", name, "-f", folder / "Modelfile"], check=True, **quiet)

    with subprocess.Popen(["ollama", "serve"], **quiet) as daemon:
        try:
            eventually(lambda: not subprocess.run(["ollama", "list"], **quiet).returncode)
            yield f"http://{own['OLLAMA_HOST']}", create
        finally:
            daemon.terminate()


def create_with_ollama(folder, name, modelfile):
    """Returns the store."""
    with real_ollama(folder) as (_, create):
        create(name, modelfile)
    return folder / "store"
