"""A backend from outside Stoker: your team's own build of llama-server, named by HOUSE_SERVER."""

import os

from launcher import StokerError
from launcher.backend import Backend, Job, Launch, Memory, Setup, Site, Support


class HouseBuild(Backend):
    name = "house"
    kinds = ("cpu",)
    speed = 100  # ahead of the built-in engines

    def support(self, job: Job) -> Support:
        if job.model.weights.format != "gguf":
            raise StokerError("format-unsupported", "It reads only GGUF files.", "Give it a GGUF file.")
        if "HOUSE_SERVER" not in os.environ:
            raise StokerError("engine-not-found", "HOUSE_SERVER is not set.", "Set it to the program's path.")
        return Support()

    def memory(self, job: Job, support: Support, setup: Setup) -> Memory:
        cache = job.model.shape.kv_bytes_per_token * setup.context
        return Memory(job.model.weights.stored_bytes, cache, overhead=200 * 2**20)

    def launch(self, job: Job, support: Support, setup: Setup, site: Site) -> Launch:
        command = (
            os.environ["HOUSE_SERVER"],
            *("--model", str(site.model / job.model.weights.files[0]), "--alias", site.name),
            *("--host", "127.0.0.1", "--port", str(site.port), "--ctx-size", str(setup.context)),
            *job.settings.engine_args,
        )
        return Launch(command, env={"LLAMA_API_KEY": site.key})
