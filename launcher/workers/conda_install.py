"""Installs conda packages with py-rattler. CHANNEL is a variable, since it may hold a password."""

import argparse
import asyncio
import os
import re
import sys
from pathlib import Path

import rattler
from rattler.exceptions import GatewayError, InstallerError, SolverError

from .messages import UNREACHABLE, send

MOST_BUILDS_TRIED = 8


class Progress(rattler.InstallerReporter):
    def __init__(self) -> None:
        self._received: list[int] = []

    def on_download_start(self, cache_entry: int) -> int:
        self._received.append(0)
        return len(self._received) - 1

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        if (new := progress - self._received[download_idx]) > 2**20:
            self._received[download_idx] = progress
            send(advance=new)


def suitable_pins(builds: list[rattler.RepoDataRecord], mark: re.Pattern[str], has_cuda: bool) -> list[str]:
    """Each build with a dependency that matches `mark`, newest first."""
    pins = []
    for build in sorted(builds, key=lambda build: (build.version, build.build_number), reverse=True):
        needs_cuda = any(dependency.startswith("__cuda") for dependency in build.depends)
        if any(map(mark.match, build.depends)) and (has_cuda or not needs_cuda):
            pins.append(f"{build.name.normalized} =={build.version} {build.build}")
    return pins


async def install(options: argparse.Namespace) -> None:
    config = rattler.Config.load_from_default_locations("pixi")
    client = rattler.Client.from_config(config)
    channels = [os.environ["CHANNEL"]]
    gateway = rattler.Gateway(cache_dir=options.cache / "index", client=client)
    # An image is built where there is no driver, so the caller says which one to assume.
    os.environ["CONDA_OVERRIDE_CUDA"] = options.cuda
    system = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    choices = [options.specs]
    if options.built_with:
        first, *others = options.specs
        (builds, *_) = await gateway.query(channels, [rattler.Subdir.current()], [first], recursive=False)
        choices = [[pin, *others] for pin in suitable_pins(builds, options.built_with, bool(options.cuda))]
    failure = SolverError(f"No build of {options.specs[0]} suits this machine.")
    for specs in choices[:MOST_BUILDS_TRIED]:
        try:
            records = await rattler.solve(channels, specs, gateway, virtual_packages=system)
            break
        except SolverError as error:
            failure = error
    else:
        raise failure
    await rattler.install(
        records,
        options.prefix,
        options.cache / "packages",
        execute_link_scripts=False,
        show_progress=False,
        client=client,
        reporter=Progress(),  # type: ignore[abstract]  # Its other methods are optional.
    )


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--prefix", required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--cuda", default="", help="the CUDA version of the driver")
    parser.add_argument("--built-with", type=re.compile, help="a dependency of the first package")
    parser.add_argument("specs", nargs="+")
    try:
        asyncio.run(install(parser.parse_args(arguments)))
    except (GatewayError, InstallerError, SolverError) as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(UNREACHABLE if isinstance(error, GatewayError) else 1)
    os._exit(0)  # rattler's threads can crash an interpreter that shuts down normally.
