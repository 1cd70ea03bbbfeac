"""Real engines and real models, installed and fetched by the product itself."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock
from uv import find_uv_bin

from launcher.backend.python.pins import pins_of
from launcher.backend.python.pip_settings import pip_settings, uv_variables
from launcher.errors import StokerError
from launcher.files import digest, write_atomically
from launcher.workers import messages
from support.cache import code_of, made_once
from support.commands import CACHE, TIMEOUT, succeed

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOME = CACHE / "home"
WITH_ENGINES = {"STOKER_SHARED_HOME": str(HOME)}
OUT = "the folder to fill"  # an argument for `checkpoint`
VLLM_CPU = Path(__file__).with_name("vllm_cpu")


def install(*arguments):
    return Path(succeed("install", *arguments, env={"STOKER_HOME": str(HOME)}, timeout=3600)["path"])


def snapshot(repo):
    """Not `snapshot_download`: it lists files by commit, which some mirrors do only in part."""
    from huggingface_hub import hf_hub_download, list_repo_files, model_info

    commit = model_info(repo).sha
    for name in list_repo_files(repo):
        if "/" not in name and name.endswith((".json", ".txt")):
            hf_hub_download(repo, name, revision=commit)
    folder = Path(hf_hub_download(repo, "model.safetensors", revision=commit)).parent
    (refs := folder.parent.with_name("refs")).mkdir(exist_ok=True)
    write_atomically(refs / "main", commit)  # for the tests that name the model offline
    return folder


def in_torch(python, function, *arguments, tools="torch_tools.py"):
    """Calls a function of `tools` in an engine's environment."""
    command = [
        python,
        Path(__file__).with_name(tools),
        function,
        json.dumps(arguments, default=str),
    ]
    env = {**os.environ, "HF_MODULES_CACHE": str(Path(os.environ["STOKER_HOME"], "reference-modules"))}
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, env=env)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


def reference_answer(python, function, *arguments, tools="torch_tools.py"):
    """Like `in_torch`, but kept between runs. For a function that writes no files and runs none of our code."""

    def fill(folder):
        answer = in_torch(python, function, *arguments, tools=tools)
        (folder / "answer.json").write_text(json.dumps(answer))

    code = code_of(python, Path(__file__).with_name(tools))
    folder = made_once(function, [str(python), arguments], code, fill)
    return json.loads((folder / "answer.json").read_text())


def checkpoint(python, function, *arguments, tools="torch_tools.py"):
    """The model that a function of `tools` writes to its argument OUT, kept between runs. It is read-only."""

    def fill(folder):
        filled = [folder / "model" if argument is OUT else argument for argument in arguments]
        in_torch(python, function, *filled, tools=tools)

    code = code_of(python, Path(__file__).with_name(tools))
    return made_once(function, [str(python), arguments], code, fill) / "model"


def uv(*arguments, **options):
    env = {**os.environ, **uv_variables(pip_settings()), "UV_CACHE_DIR": str(HOME / "packages")}
    result = subprocess.run(
        [find_uv_bin(), *map(str, arguments)], capture_output=True, text=True, env=env, **options
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def cached_environment(name, *installs):
    """A virtual environment with these `uv pip install` argument lists, made once."""
    folder = CACHE / "environments" / name
    wanted = repr(tuple([_text_of(argument) for argument in arguments] for arguments in installs))
    with FileLock(CACHE / f"environment-{name}.lock"):
        if not (folder / "made-from").exists() or (folder / "made-from").read_text() != wanted:
            uv("venv", "--clear", "--python", sys.executable, folder)
            for arguments in installs:
                uv("pip", "install", "--compile-bytecode", "--python", folder / "bin/python", *arguments)
            (folder / "made-from").write_text(wanted)
    return folder / "bin/python"


def _text_of(argument):
    """A list of requirements counts by its text, so that every clone shares the environment."""
    if isinstance(argument, Path) and argument.is_file():
        return argument.read_text()
    return argument


def site_packages(python):
    return next(python.parents[1].glob("lib/python*/site-packages"))


def add_distribution(python, name, version):
    folder = site_packages(python) / f"{name}-{version}.dist-info"
    folder.mkdir(exist_ok=True)
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def layered_environment(folder, *paths):
    """An empty environment that also sees these folders."""
    uv("venv", "--python", sys.executable, folder)
    (site_packages(folder / "bin/python") / "layers.pth").write_text("\n".join(map(str, paths)))
    return folder / "bin/python"


@pytest.fixture(scope="session")
def engine_python():
    return install("transformers", "--quantize", "4bit")


@pytest.fixture(scope="session")
def old_engine_python():
    return install("transformers", "--quantize", "4bit", "--trust-remote-code")


@pytest.fixture(scope="session")
def llama_server(engine_python):
    return install("llamacpp", "--from-source")


@pytest.fixture(scope="session")
def vllm_python(engine_python):
    """The real vLLM, built for the CPU, on the torch of the transformers engine."""
    python = cached_environment(
        "vllm-cpu", ["-r", VLLM_CPU / "requirements.txt", "--excludes", VLLM_CPU / "excludes.txt"]
    )
    (site_packages(python) / "torch.pth").write_text(str(site_packages(engine_python)))
    add_distribution(
        python, "vllm", "0.32.0+cpu"
    )  # as its makers' builds are named, and as it looks itself up
    return python


@pytest.fixture(scope="session")
def smollm():
    return snapshot(SMOLLM)


@pytest.fixture(scope="session")
def distilgpt2():
    return snapshot("distilbert/distilgpt2")


@pytest.fixture(scope="session")
def opt(old_engine_python, distilgpt2):
    """An OPT that writes English, with only a pytorch_model.bin."""
    return checkpoint(old_engine_python, "make_opt", distilgpt2, OUT)


@pytest.fixture(scope="session")
def agent_model(engine_python, smollm):
    """It thinks and calls tools: see agent_model.py."""
    recipe = [
        Path(__file__).with_name(name).read_text() for name in ("agent_model.py", "agent_template.jinja")
    ]
    folder = CACHE / "models" / f"agent-{digest(recipe)}"
    with FileLock(CACHE / "agent-model.lock"):
        if not (folder / "model.safetensors").exists():
            in_torch(engine_python, "make", smollm, folder, tools="agent_model.py")
    return folder


@pytest.fixture(scope="session")
def as_gguf(llama_server, tmp_path_factory):
    """Converts a model with the product. Each is converted once in a run, whichever workers ask for it."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent

    def convert(model, *flags):
        env = {**WITH_ENGINES, "STOKER_HOME": str(folder / "conversions")}
        return Path(succeed("prepare", model, "--backend", "llamacpp", *flags, env=env)["path"], "model.gguf")

    return convert


@pytest.fixture(scope="session")
def smollm_gguf(as_gguf, smollm):
    return as_gguf(smollm, "--dtype", "float16")


@pytest.fixture(scope="session")
def smollm_float32_gguf(as_gguf, smollm):
    """For tests that compare two ways to compute one answer. At 16 bits their rounding differs."""
    return as_gguf(smollm, "--dtype", "float32")


@pytest.fixture(scope="session")
def hollow(shared, engine_python, tmp_path_factory):
    """Builds a real model at full size, as a sparse file, from part of its name."""
    root = tmp_path_factory.mktemp("hollow")

    def build(part):
        (name,) = [path.stem for path in shared.glob(f"cases/configs/*{part}*.json")]
        if not (root / name).exists():
            subprocess.run([engine_python, shared / "cases/hollow.py", name, root / name], check=True)
        return root / name

    return build


def peft_libraries():
    """For PYTHONPATH, beside an engine's torch."""
    return site_packages(cached_environment("peft", ["--no-deps", *pins_of("peft", sys.version_info[:2])]))


@contextmanager
def with_peft(python):
    """Yields a function that calls those of peft_tools.py, all in one process."""
    command = [python, Path(__file__).with_name("peft_tools.py")]
    env = {**os.environ, "PYTHONPATH": str(peft_libraries())}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
    ) as process:

        def call(function, *arguments):
            print(json.dumps([function, arguments], default=str), file=process.stdin, flush=True)
            received = {}
            for message in filter(None, map(messages.parse, process.stdout)):
                received |= message
                if {"answer", "failure"} & message.keys():
                    break
            if "error" in received:
                raise StokerError(**received["error"])
            assert "answer" in received, received.get("failure")
            return received["answer"]

        yield call
