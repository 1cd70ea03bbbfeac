"""Two engines that misbehave on request. A variable named after each lists what its successive starts do."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from launcher.backend import (
    Api,
    Backend,
    ConversionCost,
    Environment,
    Install,
    Launch,
    PythonNeeds,
    Support,
    run_task,
)
from launcher.errors import StokerError


class Present:
    """Says that it has torch, so that its starts are guarded like a real engine's."""

    summary, disk_bytes = "a script", 0

    def pick(self, job):
        return Environment(Path(sys.executable), {"torch": "2.13.0", "python": "3"})


class Built:
    """Takes SCRIPTED_BUILD_MINUTES, by its own word."""

    summary, disk_bytes = "a build", 0

    def pick(self, job):
        return next((found for found in job.environments if "built" in found.packages), None)

    def future_executable(self, home):
        return Path(sys.executable)

    def install(self, workspace):
        (workspace.folder() / "build-began").touch()
        if os.environ.get("SCRIPTED_BUILD_FAILS"):
            raise StokerError("install-failed", "The compiler crashed.")
        return Environment(Path(sys.executable), {"built": "1"})


class Copier:
    """A converter that copies the weights, slowly."""

    needs, target, cost = (), "a copy", ConversionCost()

    def convert(self, source, out, tools, engine, workspace):
        slowly = 'for n in 0 1 2 3; do dd if="$0" bs=512K skip=$n count=1 >> "$1"; sleep 0.1; done'
        command = ["sh", "-c", slowly, str(source / "model.safetensors"), str(out / "weights")]
        with workspace.reporter.stage("convert", "Converting to a copy") as stage:
            run_task(command, workspace, stage, cause="conversion-failed")


class Scripted(Backend):
    name = "scripted"
    kinds = ("cpu", "cuda")
    speed = 1000
    api = Api(extra_routes=frozenset({"/v1/embeddings"}), lacks=frozenset({"response_format"}))

    def support(self, job):
        if os.environ[self.name.upper()] == "absent":
            raise StokerError("device-unsupported", "This test leaves it out.", "None.")
        if self.name == "scripted" and os.environ.get("SCRIPTED_BUILD_MINUTES"):
            return Support(Built())
        steps = os.environ.get("SCRIPTED_STEPS", "").split()
        real = PythonNeeds("scripted", ("sample-kernels==1",), (), None, sys.version_info[:2], None, 0, True)
        return Support(real if "install" in steps else Present())

    def converter(self, job, support, setup):
        return Copier() if "convert" in os.environ.get("SCRIPTED_STEPS", "").split() else None

    def layouts(self, job, support):
        return [replace(layout, nodes=job.settings.nodes) for layout in super().layouts(job, support)]

    def install_for(self, job, support, setup):
        minutes = float(os.environ["SCRIPTED_BUILD_MINUTES"]) if isinstance(support.needs, Built) else 0
        return Install(support.needs, least_download_seconds=40 * minutes)

    def launch(self, job, support, setup, site):
        script = Path(__file__).with_name("scripted_engine.py")
        starts = job.settings.home / f"{self.name}-starts"
        arguments = (site.port, os.environ[self.name.upper()], starts, setup.dtype, setup.context, site.name)
        command = (str(site.environment.executable), str(script), *map(str, arguments))
        return Launch(command, {"MODEL": str(site.model)}, stop_seconds=1)


class Fallback(Scripted):
    name = "fallback"
    speed = 999
