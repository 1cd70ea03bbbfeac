"""Remembers what a model answered after a sound start, so that an equal start needs only that one answer."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

from launcher.facts.calibrations import chips
from launcher.files import digest, file_stamp, read_record, slug, write_json
from launcher.gateway.upstream import Upstream
from launcher.planning.measured import engine_digest
from launcher.planning.plan import Plan
from launcher.provisioning.prepare import served_files
from launcher.server.sanity.generation import find_doubts, short_answer

FORMAT = 1
FOLDER = "starts"


def check_start(plan: Plan, upstream: Upstream) -> list[str]:
    """What the model failed at. The trials are left out if it answers as it did when it last passed them."""
    settings = plan.job.settings
    path = _path(plan)
    conditions = _conditions(plan, upstream)
    record = read_record(path, FORMAT) or {}
    answer = None
    if record.get("conditions") == conditions:
        answer = short_answer(upstream, settings.start_timeout)
        if answer and answer == record.get("answer"):
            return []

    with suppress(OSError):
        path.unlink()
    doubts = find_doubts(upstream, settings.start_timeout, needs_chat=not settings.force)
    if doubts:
        return doubts
    answer = answer or short_answer(upstream, settings.start_timeout)
    if answer:
        with suppress(OSError):  # A full disk is no reason to stop a server.
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, {"format": FORMAT, "conditions": conditions, "answer": answer})
    return []


def _conditions(plan: Plan, upstream: Upstream) -> str:
    """A digest of the files, the engine, the settings, the machine and Stoker's version."""
    settings = plan.job.settings
    files = [file_stamp(path) for part in plan.parts for path in sorted(served_files(part).values())]
    engine = (engine_digest(plan), plan.environment and file_stamp(plan.environment.executable))
    # The cache's size follows the free memory, which differs at every start.
    setup = replace(plan.setup, devices=(), cache_size=0)
    template = upstream.rules.template
    chosen = (setup, settings.engine_args, settings.force, template and template.jinja)
    return digest(files, engine, chosen, chips(plan.job.machine), _stoker_version())


@cache
def _stoker_version() -> str:
    return version("stoker")


def _path(plan: Plan) -> Path:
    origin = plan.model.origin
    name = f"{slug(origin.name)}-{digest(origin.location, plan.backend_name)}.json"
    return plan.job.settings.home / FOLDER / name
