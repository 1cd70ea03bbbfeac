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

from launcher.causes import CAUSES
from launcher.cli.main import app
from launcher.config import Settings

ROOT = Path(__file__).parents[1]
SERVE = Path(sys.executable).with_name("serve")
COMMON = {"as_json", "verbose", "config"}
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
ON_A_GPU = ("meta-llama--Meta-Llama-3.1-8B", "--profile rtx-3090", "Changes ")


def commands():
    def row(name, command):
        shared = {*COMMON, *Settings.model_fields} - {"model"}
        own = [p for p in command.params if p.required or p.name not in shared]
        words = [p.opts[0] if p.opts[0].startswith("-") else p.metavar or p.name.upper() for p in own]
        usage = " ".join(word if p.required else f"[{word}]" for p, word in zip(own, words, strict=True))
        return f"`{f'serve {name} {usage}'.strip()}`", command.help

    return table(("Command", "Does"), *(row(*pair) for pair in get_command(app).commands.items()))


def settings():
    def default(field):
        return (
            "the user's cache folder"
            if field.default_factory
            else f"`{field.default}`"
            if field.default
            else ""
        )

    rows = ((f"`{name}`", default(field), field.description) for name, field in Settings.model_fields.items())
    return table(("Key", "Default", "Means"), *rows)


def causes():
    def row(cause):
        scope = f"{cause.scope}, or engine in a start" if cause.varies_by_engine else cause.scope
        code = str(cause.exit_code.value) if cause.exit_code else "3 or 4"
        return (
            f"`{cause.id}`",
            cause.summary,
            cause.fix,
            scope,
            cause.remedy.value if cause.remedy else "",
            code,
        )

    return table(("Cause", "Means", "Fix", "Scope", "Remedy", "Exit"), *sorted(map(row, CAUSES.values())))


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
            f"{textwrap.fill(story, 120)}\n\n{sample_plan(sample, flags, 'Command ', python, scratch)}"
        )
    return "\n\n".join(blocks)


def sample_plan(sample, flags, until, python, scratch):
    name = sample.partition("--")[2]
    subprocess.run([python, ROOT.parent / "shared/cases/hollow.py", sample, scratch / name], check=True)
    output = serve("plan", name, *flags.split(), cwd=scratch).partition(until)[0]
    return f"```\n$ serve plan {name} {flags}\n{output}```"


def manifests(scratch):
    sys.path.insert(0, str(ROOT / "tests"))
    from support.models import SEVEN_B, write_model

    model = write_model(scratch / "my-7b", **SEVEN_B)
    flags = ["--profile", "l4", "--image", "my-team/stoker:1", "--model-claim", "models"]
    return serve("k8s", model, *flags, cwd=scratch).replace(str(scratch), "/models")


def between_markers(path, **sections):
    text = (ROOT / path).read_text()
    for name, content in sections.items():
        text = re.sub(
            rf"(<!-- {name} -->\n).*?(\n<!-- end -->)", lambda m, c=content: m[1] + c + m[2], text, flags=re.S
        )
    return text


def main(scratch):
    pages = {
        "docs/reference.md": between_markers("docs/reference.md", commands=commands(), settings=settings()),
        "docs/troubleshooting.md": between_markers("docs/troubleshooting.md", causes=causes()),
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
        pages["README.md"] = between_markers("README.md", **{"on a gpu": on_a_gpu})
    for path, text in pages.items():
        if "--check" not in sys.argv:
            (ROOT / path).write_text(text)
        elif (ROOT / path).read_text() != text:
            sys.exit(f"{path} is out of date: run scripts/write_docs.py")


with tempfile.TemporaryDirectory() as folder:
    main(Path(folder))
