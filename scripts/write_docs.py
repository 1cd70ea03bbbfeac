"""Writes the parts of the manual that come from the code. With --check, fails if one is out of date.

The plans of real models need the samples in ../shared, and a Python with torch after --cases.
"""

import os
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from backend_reference import backend_reference, table
from typer.main import get_command

from launcher.causes import CAUSES, Remedy
from launcher.cli.main import app
from launcher.config import Settings

ROOT = Path(__file__).parents[1]
SERVE = Path(sys.executable).with_name("serve")
COMMON = {"as_json", "verbose", "config"}
SCOPES = {
    "host": "## Faults of the machine or the command",
    "model": "## Faults of the model",
    "engine": "## Faults of the engine",
}
CASES = {
    "facebook--opt-1.3b": (
        "**A laptop.** MII waited three silent hours on a dead build lock, beside the wrong CUDA toolkit.",
        "--profile rtx-3060-laptop",
    ),
    "OpenGVLab--InternVL2-4B": (
        "**A 2080 Ti.** A bfloat16 model on lmdeploy gave a ptxas error, until five config keys were edited.",
        "--profile rtx-2080ti --backend lmdeploy --trust-remote-code",
    ),
    "WisdomShell--CodeShell-7B-Chat-int4": (
        "**A 3090.** TGI's weight conversion died on old bitsandbytes lists.",
        "--profile rtx-3090 --trust-remote-code",
    ),
    "baichuan-inc--Baichuan2-13B-Chat": (
        "**Eight Ascend 910ProB.** MindIE loaded the model, then raised an IndexError in warm-up.",
        "--profile ascend-910prob:8 --trust-remote-code",
    ),
}
CASE_LINES = ("Model", "Engine", "Changes", "Rejected")
ON_A_GPU = (
    "meta-llama--Meta-Llama-3.1-8B",
    "--profile rtx-3090",
    ("Machine", "Model", "Engine", "Capacity", "Memory", "Changes", "Install", "Wait", "Prefer"),
)


def commands():
    def row(name, command):
        shared = {*COMMON, *Settings.model_fields} - {"model"}
        own = [p for p in command.params if p.required or p.name not in shared]
        words = [p.opts[0] if p.opts[0].startswith("-") else p.metavar or p.name.upper() for p in own]
        usage = " ".join(word if p.required else f"[{word}]" for p, word in zip(own, words, strict=True))
        return f"`{f'serve {name} {usage}'.strip()}`", command.help

    return table(("Command", "Does"), *(row(*pair) for pair in get_command(app).commands.items()))


def settings():
    def row(name, field):
        has_default = not field.default_factory and field.default
        return (
            f"`{name}`",
            f"{field.description} Default: `{field.default}`." if has_default else field.description,
        )

    return table(("Key", "Means"), *(row(*pair) for pair in sorted(Settings.model_fields.items())))


def causes():
    ordered = sorted(CAUSES.values(), key=lambda cause: cause.id)
    blocks = []
    for scope, heading in SCOPES.items():
        rows = [cause_row(cause) for cause in ordered if cause.scope == scope]
        blocks += [heading, table(("Cause", "Means", "Fix"), *rows)]
    remedies = [
        (remedy.value, ", ".join(f"`{cause.id}`" for cause in ordered if cause.remedy is remedy))
        for remedy in Remedy
    ]
    blocks += ["## Automatic remedies", table(("Stoker tries", "After"), *remedies)]
    return "\n\n".join(blocks)


def cause_row(cause):
    name = f"`{cause.id}`"
    if cause.varies_by_engine:
        name += "†"
    if cause.exit_code:
        name += f" (exit {cause.exit_code.value})"
    return name, cause.summary, cause.fix


def example_backend():
    """The example's source, without its docstring."""
    source = (ROOT / "examples/outside_backend/hf_serve.py").read_text()
    return f"```python\n{source[source.index('from launcher') :]}```"


def serve(*arguments, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith("STOKER_")}
    return subprocess.run(
        [SERVE, *arguments], cwd=cwd, env=env, check=True, capture_output=True, text=True
    ).stdout


def cases(python, scratch):
    blocks = []
    for sample, (story, flags) in CASES.items():
        blocks.append(
            f"{textwrap.fill(story, 120)}\n\n{sample_plan(sample, flags, CASE_LINES, python, scratch)}"
        )
    return "\n\n".join(blocks)


def sample_plan(sample, flags, labels, python, scratch):
    """The plan for a sample model, with only the lines under these labels."""
    name = sample.partition("--")[2]
    subprocess.run([python, ROOT.parent / "shared/cases/hollow.py", sample, scratch / name], check=True)
    if "Rejected" in labels:
        flags += " -v"
    entries = re.split(r"^(?=\S)", serve("plan", name, *flags.split(), cwd=scratch), flags=re.M)
    output = "".join(entry for entry in entries if entry.startswith(labels))
    return f"```console\n$ serve plan {name} {flags}\n{output}```"


def manifests(scratch):
    sys.path.insert(0, str(ROOT / "tests"))
    from support.models import SEVEN_B, write_model

    model = write_model(scratch / "my-7b", **SEVEN_B)
    flags = ["--profile", "l4", "--image", "my-team/stoker:1", "--keep-cache"]
    flags += ["--model-claim", "models", "--model-path", "my-7b"]
    return serve("k8s", model, *flags, cwd=scratch).replace(str(scratch), "/home/me")


def between_markers(path, **sections):
    text = (ROOT / path).read_text()
    for name, content in sections.items():
        assert f"<!-- {name} -->" in text, f"{path} has no marker for {name}"
        text = re.sub(
            rf"(<!-- {name} -->\n).*?(\n<!-- end -->)", lambda m, c=content: m[1] + c + m[2], text, flags=re.S
        )
    return text


def main(scratch):
    pages = {
        "docs/reference.md": between_markers("docs/reference.md", commands=commands(), settings=settings()),
        "docs/errors.md": between_markers("docs/errors.md", causes=causes()),
        "docs/backends.md": between_markers(
            "docs/backends.md", example=example_backend(), protocol=backend_reference()
        ),
        "examples/kubernetes.yaml": manifests(scratch),
    }
    if "--cases" in sys.argv:
        pages["examples/README.md"] = between_markers(
            "examples/README.md", cases=cases(sys.argv[-1], scratch)
        )
        on_a_gpu = sample_plan(*ON_A_GPU, sys.argv[-1], scratch)
        pages["docs/planning.md"] = between_markers("docs/planning.md", **{"on a gpu": on_a_gpu})
    for path, text in pages.items():
        if "--check" not in sys.argv:
            (ROOT / path).write_text(text)
        elif (ROOT / path).read_text() != text:
            sys.exit(f"{path} is out of date: run scripts/write_docs.py")


with tempfile.TemporaryDirectory() as folder:
    main(Path(folder))
