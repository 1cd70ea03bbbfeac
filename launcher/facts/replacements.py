"""Remembers which published quantisation was served for a model, so that later starts need no search."""

from pathlib import Path

from launcher.files import digest, read_record, slug, write_json
from launcher.models.model import Origin

FORMAT = 1


def remember(home: Path, original: str, replacement: str) -> None:
    path = _path(home, original)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"format": FORMAT, "model": original, "replacement": replacement})


def recall(home: Path, original: str) -> list[str]:
    """The replacement's repository, if there was one."""
    record = read_record(_path(home, original), FORMAT) or {}
    return [found] if isinstance(found := record.get("replacement"), str) else []


def record(home: Path, asked: Origin, served: Origin) -> None:
    if served.repo != asked.repo:
        remember(home, str(asked.repo), str(served.repo))


def _path(home: Path, original: str) -> Path:
    return home / "replacements" / f"{slug(original)}-{digest(original)}.json"
