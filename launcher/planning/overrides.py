"""An engine's own arguments take the place of Stoker's settings, so that the plan is true of what runs."""

from dataclasses import asdict, replace

from launcher.backend import Change, Job, Overrides, Settings
from launcher.flags import flag_of


def with_overrides(job: Job, overrides: Overrides) -> tuple[Job, tuple[Change, ...]]:
    """A setting that the user gave both ways is a listed change."""
    given = {name: value for name, value in asdict(overrides).items() if value is not None}
    values = {name: value for name, value in given.items() if name in Settings.model_fields}
    if overrides.cache_bytes or overrides.memory_share:
        values["cache_tokens"] = None
    asked = {**dict(job.settings), "concurrency": job.settings.asked_concurrency}
    changes = [
        Change(flag_of(name), asked[name], value, "the arguments after `--` decide it")
        for name, value in values.items()
        if asked[name] not in (None, value)
    ]
    # Not validated: the engine's limits apply to its own arguments, and not ours.
    return replace(job, settings=job.settings.model_copy(update=values)), tuple(changes)
