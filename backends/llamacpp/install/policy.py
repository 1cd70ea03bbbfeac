"""Which build of llama.cpp a job gets, and when Stoker installs it."""

from launcher.backend import Install, Job, Setup, StokerError

from .ready_build import ReadyBuild
from .source_build import SourceBuild

LEAST_HIDDEN_SHARE = 2 / 3  # of a build's time, which a download must cover


def choose_build(job: Job) -> ReadyBuild | SourceBuild:
    try:
        source_build = SourceBuild.for_job(job)
    except StokerError:
        if ready := ReadyBuild.for_job(job, fallback=None):
            return ready
        raise
    if job.draft:  # A ready build may be too old for speculative decoding.
        return source_build
    return ReadyBuild.for_job(job, fallback=source_build) or source_build


def for_offloading(build: ReadyBuild | SourceBuild) -> SourceBuild | None:
    """A ready build is too slow on the CPU. None if this machine cannot make another."""
    return build.fallback if isinstance(build, ReadyBuild) else build


def install_for(job: Job, setup: Setup, build: ReadyBuild | SourceBuild) -> Install:
    if setup.spills:
        build = for_offloading(build) or build
    if isinstance(build, ReadyBuild):
        return Install(build)
    if setup.device.kind != "cpu":
        return Install(build, options=("--from-source",))
    if job.model.weights.format == "gguf":
        return Install(build)
    # Another engine runs safetensors on a CPU at once, so the user is not made to wait for a build.
    return Install(build, least_download_seconds=60 * build.minutes * LEAST_HIDDEN_SHARE)
