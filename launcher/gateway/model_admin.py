"""What a route may ask of the server about its set of models."""

from collections.abc import AsyncGenerator

from launcher.backend.api import HttpError
from launcher.gateway.proxy import EngineProxy
from launcher.report import Stage


class ModelAdmin:
    """For a set of models that clients cannot change. Its methods run on the gateway's thread."""

    async def discover(self) -> None:
        """On demand, list the models that have come to this machine, and unlist those that have gone."""

    async def describe(self, proxy: EngineProxy) -> None:
        """Read the model's files, if they are new. It then has a `task`, and a `card` if it can run."""

    async def refresh(self) -> None:
        """Discover the models, and describe each."""

    def pull(self, name: str) -> AsyncGenerator[Stage, None]:
        """Download a model from the hub, and list it. Yields the running stage a few times a second."""
        message = "A request may not start a download. On the server's machine, run `serve load MODEL`"
        raise HttpError(403, f"{message}, or start the server with --allow-pull.", "forbidden")

    async def delete(self, proxy: EngineProxy) -> None:
        """Unload a model, and remove its download and our copies of it."""
        message = "A request may not delete a model. On the server's machine, run `serve rm MODEL`"
        raise HttpError(403, f"{message}, or start the server with --allow-delete.", "forbidden")
