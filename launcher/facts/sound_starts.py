"""Stores the latest start of a model that passed the sanity check, so that an equal one can skip checks."""

from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from launcher.files import digest, file_stamp, read_record, slug, write_record
from launcher.models.model import Model
from launcher.planning.plan import Plan

FORMAT = 1
FOLDER = "starts"


def recall_answer(plan: Plan, conditions: str) -> object:
    """What the model answered after its latest sound start, if that had these conditions."""
    record = read_record(_path(plan.job.settings.home, plan.model), FORMAT) or {}
    return record.get("answer") if record.get("conditions") == conditions else None


def has_started(home: Path, model: Model) -> bool:
    """Whether these very files have passed every check of a start."""
    record = read_record(_path(home, model), FORMAT) or {}
    return record.get("checked_files") == files_digest(model)


def remember(plan: Plan, conditions: str, answer: str | None) -> None:
    settings = plan.job.settings
    path = _path(settings.home, plan.model)
    checked = None if settings.force else files_digest(plan.model)
    with suppress(OSError):  # A full disk is no reason to stop a server.
        write_record(path, FORMAT, {"checked_files": checked, "conditions": conditions, "answer": answer})


def forget(plan: Plan) -> None:
    with suppress(OSError):
        _path(plan.job.settings.home, plan.model).unlink()


def files_digest(model: Model) -> str:
    """By their stamps: people also edit the small files of a download, whose revision then stays the same."""
    paths = sorted(origin.folder / name for origin in model.origins for name in origin.files.values())
    return digest([file_stamp(path) for path in paths], model.task, _stoker_version())


@cache
def _stoker_version() -> str:
    return version("stoker")


def _path(home: Path, model: Model) -> Path:
    origin = model.origin
    return home / FOLDER / f"{slug(origin.name)}-{digest(origin.location, model.weights.files)}.json"
