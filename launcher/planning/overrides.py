"""An engine's own arguments take the place of Stoker's settings, so that the plan is true of what runs."""

from dataclasses import replace

from launcher.backend import Change, Job, Overrides
from launcher.flags import flag_of

SETTINGS = ("context", "concurrency", "cache_tokens", "cache_bits", "dtype", "quantize")


def with_overrides(job: Job, overrides: Overrides) -> tuple[Job, tuple[Change, ...]]:
    """A setting that the user gave both ways is a listed change."""
    values = {name: value for name in SETTINGS if (value := getattr(overrides, name)) is not None}
    if overrides.cache_bytes or overrides.memory_share:
        values["cache_tokens"] = None
    asked = {**dict(job.settings), "concurrency": job.settings.asked_concurrency}
    changes = [
        Change(flag_of(name), asked[name], value, "the arguments after `--` decide it")
        for name, value in values.items()
        if asked[name] not in (None, value)
    ]
    return replace(job, settings=job.settings.changed(**values)), tuple(changes)
