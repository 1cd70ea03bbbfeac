"""Remembers which published quantisation was served for a model, so that later starts need no search."""

from pathlib import Path

from launcher.files import digest, read_record, slug, write_json
from launcher.models.origin import Origin

FORMAT = 1


def record(home: Path, asked: Origin, served: Origin) -> None:
    """Remember what is served, if it is not what was asked for."""
    if served.location != asked.location:
        path = _path(home, asked.location)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"format": FORMAT, "model": asked.location, "replacement": served.location})


def recall(home: Path, original: str) -> list[str]:
    """The address of the replacement for the model at the address `original`, if there was one."""
    found = (read_record(_path(home, original), FORMAT) or {}).get("replacement")
    return [found] if isinstance(found, str) else []


def _path(home: Path, original: str) -> Path:
    return home / "replacements" / f"{slug(original)}-{digest(original)}.json"
