"""Which build of llama.cpp a job gets, and when Stoker installs it."""

from pathlib import Path

from launcher.backend import Install, Job, Setup, StokerError

from .binary import LlamaServer, PlannedServer
from .build import SourceBuild
from .ready import ReadyBuild

Build = ReadyBuild | SourceBuild
LEAST_HIDDEN_SHARE = 2 / 3  # of a build's time, which a download must cover


def choose_builds(job: Job) -> tuple[Build, SourceBuild | None]:
    """The build to use; and the build from source, if this machine can make one."""
    try:
        source_build = SourceBuild.for_job(job)
    except StokerError:
        if ready := ReadyBuild.for_job(job, fallback=None):
            return ready, None
        raise
    if job.draft:  # A ready build may be too old for speculative decoding.
        return source_build, source_build
    return ReadyBuild.for_job(job, fallback=source_build) or source_build, source_build


def server_of(build: Build, job: Job) -> LlamaServer:
    """The installed server; or else what is known of the one that this build will install."""
    planned = PlannedServer(Path(), accelerator=build.api, is_ready=isinstance(build, ReadyBuild))
    return build.pick(job) or planned


def install_for(job: Job, setup: Setup, build: Build, source_build: SourceBuild | None) -> Install:
    if setup.spills and source_build:  # A ready build is slow on the CPU.
        build = source_build
    if isinstance(build, ReadyBuild):
        return Install(build)
    if setup.device.kind != "cpu":
        return Install(build, options=("--from-source",))
    if job.model.weights.format == "gguf":
        return Install(build)
    # Another engine runs safetensors on a CPU at once, so the user is not made to wait for a build.
    return Install(build, least_download_seconds=60 * build.minutes * LEAST_HIDDEN_SHARE)
