"""The servers that `serve` is compared with: llama-server as upstream builds it, and Ollama."""

import os
import subprocess
from collections import namedtuple

from harness import commands, engines
from launcher.backends.llamacpp.install import source_tree

from launcher.files import digest
from launcher.server.site import free_port

Server = namedtuple("Server", "command url model env", defaults=[None])

CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"  # as in the model's template
NOT_FOR_SPEED = "LLAMA_BUILD_TESTS LLAMA_BUILD_EXAMPLES LLAMA_BUILD_APP LLAMA_USE_PREBUILT_UI LLAMA_OPENSSL"


def upstream_llama_server():
    """The same source as ours, without our additions and all at -O3. It is built once."""
    folder = commands.CACHE / f"upstream-{source_tree.COMMIT}"
    if not (folder / "bin/llama-server").exists():
        tree = engines.HOME / "engines" / source_tree.FOLDER / "tree"
        off = [f"-D{name}=OFF" for name in (*NOT_FOR_SPEED.split(), "BUILD_SHARED_LIBS")]
        subprocess.run(["cmake", "-S", tree, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *off], check=True)
        subprocess.run(["cmake", "--build", folder, "-t", "llama-server", f"-j{os.cpu_count()}"], check=True)
    return folder / "bin/llama-server"


def on_free_port(*command):
    port = free_port()
    return Server([*command, "--port", port], f"http://127.0.0.1:{port}", "any")


def ollama(weights, *create_flags, **variables):
    """`weights` is a GGUF file, or a checkpoint's folder for Ollama to convert."""
    url, name = f"http://127.0.0.1:{free_port()}", digest([str(weights), *create_flags])
    env = {"OLLAMA_HOST": url, "OLLAMA_MODELS": str(commands.CACHE / "ollama"), "OLLAMA_NO_CLOUD": "1"}
    env["OLLAMA_KEEP_ALIVE"] = "1h"  # It would unload the model while the others take their turns.
    _import_into_ollama(weights, name, create_flags, {**os.environ, **env})
    return Server(["ollama", "serve"], url, name, env | variables)


def _import_into_ollama(weights, name, flags, env):
    recipe = commands.CACHE / "Modelfile"
    recipe.write_text(f'FROM {weights}\nTEMPLATE """{CHATML}"""\nSYSTEM {SYSTEM}\n')
    quiet = {"env": env, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["ollama", "serve"], **quiet) as daemon:
        try:
            commands.eventually(lambda: not subprocess.run(["ollama", "list"], **quiet).returncode)
            if subprocess.run(["ollama", "show", name], **quiet).returncode:
                subprocess.run(["ollama", "create", name, "-f", recipe, *flags], check=True, **quiet)
        finally:
            daemon.terminate()
