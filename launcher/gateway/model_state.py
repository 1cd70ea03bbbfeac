"""The states of a served model. `serve ps` shows their values."""

from enum import Enum


class ModelState(Enum):
    STARTING = "starting"  # for the first time, or again after it was unloaded
    READY = "ready"
    UNLOADED = "unloaded"  # the next request loads it, and waits
    RESTARTING = "restarting"  # its engine failed
    FAILED = "failed"  # so did the restarts; it is tried again now and then
