"""A model folder that passes the daemon's checks on names, owners and modes."""

import os
import re
import shutil
import stat
import tempfile
from pathlib import Path

from launcher.backend import Site

MODEL = "model"
ALLOWED_PATH = re.compile(r"[A-Za-z0-9_./-]+")  # after links are resolved
BACKUP_SUFFIX = ".before-stoker"


def folder_for(site: Site) -> Path:
    """A folder whose path the daemon accepts. STOKER_HOME's may have spaces or Chinese characters."""
    name = f"stoker-{site.scratch.name}"
    places = (site.scratch.resolve() / "mindie", Path(tempfile.gettempdir()).resolve() / name)
    return next((place for place in places if ALLOWED_PATH.fullmatch(str(place))), Path("/tmp", name))


def stage_model(site: Site) -> Path:
    stage = folder_for(site)
    stage.mkdir(0o750)
    (stage / MODEL).mkdir(0o750)
    for path in site.model.iterdir():
        if path.is_file() and path.suffix not in (".bin", ".pt", ".pth", ".pkl", ".gguf"):
            place = _link_weights if path.suffix == ".safetensors" else _copy
            place(path.resolve(), stage / MODEL / path.name)
    return stage


def original_of(stock: Path) -> Path:
    """The config as MindIE installed it. After a crash, ours may still be in its place."""
    backup = stock.with_name(stock.name + BACKUP_SUFFIX)
    return backup if backup.exists() else stock


def set_aside(stock: Path) -> None:
    if original_of(stock) == stock:
        stock.rename(stock.with_name(stock.name + BACKUP_SUFFIX))


def cleanup_command(stage: Path, replaced: Path | None) -> tuple[str, ...]:
    restore = f'; mv -f "$2{BACKUP_SUFFIX}" "$2"' if replaced else ""
    return ("sh", "-c", f'rm -rf "$1"{restore}', "sh", str(stage), str(replaced or ""))


def _link_weights(source: Path, target: Path) -> None:
    if source.stat().st_mode & stat.S_IWOTH:
        return _copy(source, target)
    if ALLOWED_PATH.fullmatch(str(source)):
        return target.symlink_to(source)
    try:
        return os.link(source, target)
    except OSError:
        return _copy(source, target)


def _copy(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    target.chmod(0o640)
