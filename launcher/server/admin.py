"""The catalogue as the gateway's routes may use it. A request never names a path."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from launcher.backend.api import HttpError
from launcher.errors import StokerError
from launcher.gateway.model_admin import ModelAdmin
from launcher.gateway.proxy import EngineProxy
from launcher.process.probe import in_background
from launcher.report import Stage
from launcher.server.catalog import Catalog
from launcher.server.progress import EVERY_SECONDS, Progress
from launcher.stores.table import HUBS, parse_reference

HUB_ID = re.compile(r"((hf|huggingface)\.co/)?\w[\w.-]{0,95}/\w[\w.-]{0,95}(:\w[\w.-]{0,95})?", re.A)
STATUSES = {"model-not-found": 404, "usage": 400, "model-in-use": 409, "model-not-ours": 403}

T = TypeVar("T")


class CatalogAdmin(ModelAdmin):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._discovering = asyncio.Lock()
        self._discoveries = 0  # that have begun
        self._describing = asyncio.Lock()

    async def discover(self) -> None:
        """Requests that arrive together share one look at the disk."""
        begun_before = self._discoveries
        async with self._discovering:
            if self._discoveries == begun_before:
                self._discoveries += 1
                await _in_thread(self._catalog.discover)

    async def describe(self, proxy: EngineProxy) -> None:
        for runner in self._catalog.on_demand_runners:
            if runner.proxy is proxy and runner.may_need_describing:
                await _in_thread(partial(self._catalog.describe, [runner]))

    async def refresh(self) -> None:
        await self.discover()
        async with self._describing:
            await _in_thread(partial(self._catalog.describe, self._catalog.on_demand_runners))

    def pull(self, name: str) -> AsyncGenerator[Stage, None]:
        if not self._catalog.settings.allow_pull:
            return super().pull(name)
        name = name.removesuffix(":latest")
        with _as_http_error():
            is_on_a_hub = HUB_ID.fullmatch(name) and parse_reference(name).store in HUBS.values()
        if not is_on_a_hub:
            message = "Stoker pulls from the Hub, and not from Ollama's library. Give OWNER/NAME[:Q4_K_M]."
            raise HttpError(400, message, "invalid_model", "model")
        return self._pulling(name)

    async def _pulling(self, name: str) -> AsyncGenerator[Stage, None]:
        progress = Progress(partial(self._catalog.pull, name))
        try:
            while not progress.result.done():
                await asyncio.sleep(EVERY_SECONDS)
                if stage := progress.stage:
                    yield stage
        finally:
            progress.cancel()
        with _as_http_error():
            progress.result.result()

    async def delete(self, proxy: EngineProxy) -> None:
        if self._catalog.settings.allow_delete:
            await _in_thread(partial(self._catalog.delete, proxy))
        else:
            await super().delete(proxy)


async def _in_thread(work: Callable[[], T]) -> T:
    """The work goes on if the client leaves."""
    with _as_http_error():
        return await asyncio.shield(asyncio.wrap_future(in_background(work)))


@contextmanager
def _as_http_error() -> Iterator[None]:
    try:
        yield
    except StokerError as error:
        raise HttpError(STATUSES.get(error.cause, 500), f"{error.message} {error.fix}", error.cause) from None
