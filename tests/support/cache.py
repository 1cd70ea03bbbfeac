"""Results of other people's code, such as reference answers, kept between runs. Nothing of the product's is kept here."""

import shutil
from pathlib import Path

from filelock import FileLock

from launcher.files import digest
from support.commands import CACHE


def made_once(name, arguments, made_with, fill):
    """The folder that `fill(folder)` has filled. Tests must not write to it.

    Each set of `arguments` has its own folder. It is filled again when a file among the arguments has changed,
    or anything in `made_with`, which lists the code that `fill` runs.
    """
    folder = CACHE / "made" / f"{name}-{digest(arguments)}"
    stamp = folder / "made-from"
    wanted = digest(made_with, [_file_stamps(path) for path in _paths_in(arguments)])
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not stamp.exists() or stamp.read_text() != wanted:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            stamp.write_text(wanted)
    return folder


def code_of(python, script):
    """For `made_with`: a script's text, and the releases of the packages that it can import."""
    (packages,) = python.parents[1].glob("lib/python*/site-packages")
    layers = [Path(line) for file in packages.glob("*.pth") for line in file.read_text().splitlines()]
    folders = [packages, *(layer for layer in layers if layer.is_absolute())]
    return script.read_text(), sorted(info.name for folder in folders for info in folder.glob("*.dist-info"))


def _paths_in(value):
    if isinstance(value, Path):
        yield value
    elif isinstance(value, dict):
        yield from _paths_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _paths_in(item)


def _file_stamps(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
