"""What scripts and backends can rely on, as sets of names. Run it in a release's environment to record that release."""

import dataclasses
import inspect
import json
import sys
import tempfile
from pathlib import Path

from typer.main import get_command

import launcher
from launcher import backend
from launcher.cli.main import app
from launcher.config import Settings
from support.commands import Server, run, scripted
from support.models import write_model

IMAGE = ("--image", "team/stoker:1")


def flags():
    commands = get_command(app).commands.items()
    return {f"{name} {flag}" for name, command in commands for p in command.params for flag in p.opts}


def key_paths(node, path):
    if isinstance(node, list):
        return {found for item in node for found in key_paths(item, f"{path}[]")}
    if isinstance(node, dict):
        return {found for key, value in node.items() for found in key_paths(value, f"{path}.{key}")} or {path}
    return {path}


def json_fields(folder):
    """Needs an empty STOKER_HOME."""
    model, env = write_model(folder / "tiny", chat_template=None), scripted()
    (folder / "builds/op").mkdir(parents=True)
    (folder / "builds/op/lock").touch()

    def document(*arguments, **variables):
        return run(*arguments, "--json", env=variables, input="No space left on device").json

    with Server(model, env=env) as server:
        documents = {
            "ready": server.ready,
            "plan": document("plan", model, "--profile", "rtx-3060-laptop"),
            "refusal": document("plan", model, "--profile", "t4", "--backend", "mindie"),
            "failure": document(model, "--port", "0", **scripted("crash")),
            "prepare": document("prepare", model, **env),
            "install": document("install", "scripted", **env),
            "explain": document("explain", "-"),
            "locks": document("locks", TORCH_EXTENSIONS_DIR=str(folder / "builds")),
            "doctor": document("doctor", "--profile", "rtx-3060-laptop"),
            "k8s": {**document("k8s", model, "--profile", "l4", *IMAGE), "manifests": None},
            **{name: document(name) for name in ("profiles", "cache", "ps", "logs", "stop")},
        }
    return {path for name, found in documents.items() for path in key_paths(found, name)}


def python_names():
    """The public names, and the members of every class that they lead to. Parameters are listed with their position."""
    public = {f"launcher.{name}": getattr(launcher, name) for name in launcher.__all__}
    public |= {f"backend.{name}": value for name, value in vars(backend).items() if is_ours(name, value)}
    classes = {value for value in public.values() if inspect.isclass(value)} | reached_through_arguments()
    functions = {name: value for name, value in public.items() if inspect.isfunction(value)}
    names = {*public, *(f"Settings.{name}" for name in Settings.model_fields)}
    for owner in classes:
        members = {name: value for name, value in vars(owner).items() if not name.startswith("_")}
        if dataclasses.is_dataclass(owner):
            names |= {f"{owner.__name__}.{field.name}" for field in dataclasses.fields(owner)}
        names |= {f"{owner.__name__}.{name}" for name in members if not name.startswith("model_")}
        functions |= {
            f"{owner.__name__}.{n}": value for n, value in members.items() if inspect.isfunction(value)
        }
        if dataclasses.is_dataclass(owner) or issubclass(owner, Exception):
            functions[owner.__name__] = owner
    for name, function in functions.items():
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            names.add(f"{name}({position}: {parameter.name})")
            if parameter.default is not parameter.empty:
                names.add(f"{name}({position}: {parameter.name} is optional)")
    return names


def is_ours(name, value):
    return not name.startswith("_") and (
        (name.isupper() and name not in ("ABC", "TYPE_CHECKING"))
        or getattr(value, "__module__", "").startswith("launcher")
    )


def reached_through_arguments():
    from launcher.models.model import Origin, Quantization, Shape, Weights
    from launcher.report import Reporter, Stage
    from launcher.workspace import Workspace

    return {Origin, Quantization, Shape, Weights, Reporter, Stage, Workspace}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = {"flags": flags(), "json": json_fields(Path(scratch)), "python": python_names()}
    json.dump({kind: sorted(names) for kind, names in found.items()}, sys.stdout, indent=0)
