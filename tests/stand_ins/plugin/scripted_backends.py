"""Two engines that misbehave on request. A variable named after each lists what its successive starts do."""

import os
import sys
from pathlib import Path

from launcher.backend import Api, Backend, Environment, Launch, Support
from launcher.errors import StokerError


class Present:
    """Says that it has torch, so that its starts are guarded like a real engine's."""

    summary, disk_bytes = "a script", 0

    def pick(self, job):
        return Environment(Path(sys.executable), {"torch": "2.13.0", "python": "3"})


class Scripted(Backend):
    name = "scripted"
    kinds = ("cpu", "cuda")
    speed = 1000
    api = Api(extra_routes=frozenset({"/v1/embeddings"}), lacks=frozenset({"response_format"}))

    def support(self, job):
        if os.environ[self.name.upper()] == "absent":
            raise StokerError("device-unsupported", "This test leaves it out.", "None.")
        return Support(Present())

    def launch(self, job, support, setup, site):
        script = Path(__file__).with_name("scripted_engine.py")
        starts = job.settings.home / f"{self.name}-starts"
        arguments = (site.port, os.environ[self.name.upper()], starts, setup.dtype, setup.context, site.name)
        return Launch((sys.executable, str(script), *map(str, arguments)), stop_seconds=1)


class Fallback(Scripted):
    name = "fallback"
    speed = 999
