"""Running an engine's image in docker or podman."""

import csv
import io
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from launcher.backend import (
    GIB,
    Device,
    Environment,
    Job,
    Site,
    StokerError,
    Workspace,
    command_output,
    digest,
    options,
    run_task,
)

MODEL = "/model"  # The image's entry point splits its arguments on spaces, so the path is a plain one.
OWNER_LABEL = "stoker.home"
PREFIX = "stoker-"


@dataclass(frozen=True)
class PulledImage(Environment):
    image: str = ""


@dataclass(frozen=True)
class Image:
    runtime: str
    name: str
    disk_bytes: int = 16 * GIB
    short_name: str | None = None  # without its registry, if a copy from any other will do

    @property
    def summary(self) -> str:
        return f"the image {self.name}"

    def pick(self, job: Job) -> Environment | None:
        """A name without its registry matches the same image from any registry."""
        name = self.short_name or self.name
        copies = [
            found
            for found in job.environments
            if isinstance(found, PulledImage) and f"/{found.image}".endswith((f"/{name}", f"/{name}:latest"))
        ]
        return min(copies, key=lambda found: found.image != self.name, default=None)

    def future_executable(self, home: Path) -> Path:
        return Path(self.runtime)

    def install(self, workspace: Workspace) -> Environment:
        with workspace.reporter.stage("install", f"Pulling {self.name}") as stage:
            try:
                # docker's daemon does the work, and its client says nothing while a large layer arrives.
                pull = [self.runtime, "pull", "--", self.name]
                run_task(pull, workspace, stage, show_output=True, is_silent=True)
            except StokerError as error:
                if error.cause in ("disk-full", "killed", "stalled"):  # Any other fault leaves other engines.
                    raise
                fix = "Check its name and the way to its registry, or give --image a copy on a mirror."
                message = f"{self.name} could not be pulled."
                raise StokerError("install-failed", message, fix, details=error.details) from error
        return PulledImage(Path(self.runtime), image=self.name)


def pulled_images(runtime: str, wanted: str) -> Iterator[Environment]:
    stem = wanted.partition("@")[0]
    for name in command_output(runtime, "images", "--format", "{{.Repository}}:{{.Tag}}").split():
        if stem in name:
            yield PulledImage(Path(runtime), image=name)
    if "@" in wanted and command_output(runtime, "image", "inspect", "--format", "{{.Id}}", "--", wanted):
        yield PulledImage(Path(runtime), image=wanted)


def name_of(site: Site) -> str:
    return PREFIX + site.scratch.name


def run_command(
    runtime: str, image: str, devices: tuple[Device, ...], site: Site, variables: Mapping[str, str]
) -> tuple[str, ...]:
    flags = options(rm=True, pull="never", stop_timeout=1, name=name_of(site), label=_owner(site))
    flags += options(log_driver="none")  # The runtime would store all output, which may quote prompts.
    flags += options(publish=f"127.0.0.1:{site.port}:80", shm_size="1g") + _device_flags(runtime, devices)
    flags += options(mount=_read_only(site.model, Path(MODEL)))
    # Each file that the prepared copy links to is mounted at its own path, so that the links resolve.
    for target in sorted({path.readlink() for path in site.model.glob("*") if path.is_symlink()}):
        flags += options(mount=_read_only(target, target))
    for name, value in variables.items():
        flags += options(env=f"{name}={value}")
    return (runtime, "run", *flags, "--", image)


def remove_abandoned(runtime: str, site: Site) -> None:
    """Remove containers whose launcher and keeper were both killed. Their private folders are gone by now."""
    ours = options(all=True, filter=f"label={_owner(site)}", format="{{.Names}}")
    for name in command_output(runtime, "ps", *ours).split():
        if not site.scratch.with_name(name.removeprefix(PREFIX)).exists():
            command_output(runtime, "rm", "--force", name)


def _owner(site: Site) -> str:
    return f"{OWNER_LABEL}={digest(socket.gethostname(), site.scratch.parent)}"


def _device_flags(runtime: str, devices: tuple[Device, ...]) -> tuple[str, ...]:
    selectors = ",".join(device.selector for device in devices)
    if devices[0].kind == "rocm":
        access = options(group_add="video", env=f"HIP_VISIBLE_DEVICES={selectors}")
        return ("--device", "/dev/kfd", "--device", "/dev/dri", *access)
    if runtime == "docker":
        return ("--gpus", f'"device={selectors}"')  # The quotes are docker's own: the value is CSV.
    return tuple(word for device in devices for word in ("--device", f"nvidia.com/gpu={device.selector}"))


def _read_only(source: Path, target: Path) -> str:
    fields = ["type=bind", f"source={source}", f"target={target}", "readonly"]
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(fields)
    return row.getvalue()
