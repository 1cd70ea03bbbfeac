"""The key that ties saved conversations to the model, the engine and the settings that computed them."""

import os
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from launcher.backend import Site
from launcher.files import digest
from launcher.planning.plan import Plan
from launcher.provisioning.prepare import served_files


def state_key(plan: Plan, site: Site) -> str:
    """A digest that changes with all that can change the KV cache's values or layout.

    The cache's size and the concurrency are left out: they follow the free memory, and change neither.
    """
    setup = plan.setup
    environment = site.environment
    arguments = plan.job.settings.engine_args
    files = [path for part in plan.parts for path in served_files(part).values()]
    files.append(environment.executable)
    files += [Path(word.rpartition("=")[2]) for word in arguments if "/" in word]  # such as an adapter
    prefixes = plan.backend.variable_prefixes
    return digest(
        version("stoker"),  # Our workers are part of the engine.
        plan.backend_name,
        dict(environment.packages),
        sorted(map(_stamp, files)),
        [setup.dtype, setup.quantize, setup.cache_bits, setup.context, setup.speculation.methods],
        [setup.device.kind, len(setup.devices)],
        arguments,
        # With several names each conversation says whose it is. Otherwise all are the only name's.
        site.has_several_key_names or site.key_names,
        {name: value for name, value in os.environ.items() if name.startswith(prefixes)},
    )


def _stamp(path: Path) -> str:
    with suppress(OSError, ValueError):
        stat = path.stat()
        return f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ino}"
    return str(path)
