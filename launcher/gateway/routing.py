"""Finds the model that a request is for."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from launcher.gateway.proxy import PROXY, Exchange
from launcher.settings import Task


@asynccontextmanager
async def exchange_for(request: web.Request, task: Task | None = "generate") -> AsyncIterator[Exchange]:
    """With no task, the route is for every model."""
    async with request.app[PROXY].exchange(request) as exchange:
        if task:
            exchange.require_task(task)
        yield exchange
