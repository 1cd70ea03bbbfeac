"""The routes, and what happens around every request."""

import asyncio
import re
import time
import traceback
import uuid
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from launcher.gateway import dialects
from launcher.gateway.access import OPEN_ROUTES, Access
from launcher.gateway.connections import Connections
from launcher.gateway.dialects import responses
from launcher.gateway.dialects.response_store import ResponseStore
from launcher.gateway.errors import HttpError
from launcher.gateway.metrics import RequestCounts, render
from launcher.gateway.routing import REQUEST_ID, ROUTED_TO, ROUTER, Router
from launcher.gateway.streams import ClientGone
from launcher.report import Reporter

ACCESS = web.AppKey("access", Access)
CONNECTIONS = web.AppKey("connections", Connections)
REPORTER = web.AppKey("reporter", Reporter)
UNROUTED = web.AppKey("unrouted", RequestCounts)
USABLE_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.A)
CLIENT_CLOSED = 499

routes = web.RouteTableDef()


def make_app(router: Router, access: Access, connections: Connections, reporter: Reporter) -> web.Application:
    app = web.Application(middlewares=[_track_request])
    app[ROUTER], app[ACCESS], app[REPORTER], app[UNROUTED] = router, access, reporter, RequestCounts()
    app[CONNECTIONS] = connections
    app.add_routes([*routes, *dialects.ROUTES])
    app[responses.STORE] = ResponseStore()
    app.on_response_prepare.append(_add_headers)
    return app


@routes.get("/livez")
async def alive(request: web.Request) -> web.Response:
    return web.json_response({"ok": True})


@routes.get("/readyz")
@routes.get("/health")
async def ready(request: web.Request) -> web.Response:
    """For every model; with ?model=NAME for that one, and with ?any for at least one."""
    router = request.app[ROUTER]
    proxies = [router.find(request.query["model"])] if "model" in request.query else router.proxies
    # The one that decides: the first that is not ready, or for ?any the first that is.
    deciding = (max if "any" in request.query else min)(proxies, key=lambda proxy: proxy.is_ready)
    document: dict[str, Any] = {"ok": deciding.is_ready, "stage": deciding.stage}
    if len(proxies) > 1:
        document["models"] = {proxy.name: {"ok": proxy.is_ready, "stage": proxy.stage} for proxy in proxies}
    return web.json_response(document, status=200 if deciding.is_ready else 503)


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    proxies = request.app[ROUTER].proxies
    await asyncio.gather(*(proxy.update_metrics() for proxy in proxies))
    parts = [({"model": proxy.name} if len(proxies) > 1 else {}, proxy.metrics) for proxy in proxies]
    page = render([*parts, ({}, request.app[UNROUTED])])
    return web.Response(body=page, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


@web.middleware
async def _track_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    offered = request.headers.get("X-Request-Id", "")
    request[REQUEST_ID] = offered if USABLE_REQUEST_ID.fullmatch(offered) else uuid.uuid4().hex
    started, status = time.monotonic(), CLIENT_CLOSED
    try:
        with request.app[CONNECTIONS].busy(request.protocol):
            response = await _handle(request, handler)
        status = response.status
        return response
    finally:
        if request.path not in OPEN_ROUTES:
            resource = request.match_info.route.resource
            route = resource.canonical if resource else "other"
            is_routed = ROUTED_TO in request and len(request.app[ROUTER].proxies) > 1
            counts = request[ROUTED_TO].metrics if is_routed else request.app[UNROUTED]
            counts.requests.labels(route, status).inc()
            request.app[REPORTER].request(request[REQUEST_ID], route, status, time.monotonic() - started)


async def _handle(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        request.app[ACCESS].check(request)
        return web.Response(status=204) if request.method == "OPTIONS" else await handler(request)
    except HttpError as refused:
        error = refused
    except web.HTTPException as unknown:
        error = HttpError(unknown.status, f"There is no route {request.method} {request.path}.")
    except (ClientGone, ConnectionError):
        return web.Response(status=CLIENT_CLOSED)
    except Exception as bug:  # Its message may quote the prompt, so only its place is logged.
        frames = "".join(traceback.format_tb(bug.__traceback__))
        request.app[REPORTER].warn(f"A request failed inside Stoker:\n{frames}{type(bug).__name__}")
        error = HttpError(500, "The request failed inside Stoker; its log has the details.")
    return dialects.error_response(request.path, error)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update({"X-Request-Id": request.get(REQUEST_ID, ""), "Server": "stoker"})
    response.headers.update(request.app[ACCESS].cors_headers(request))
    # A load balancer moves only new connections, so the client's next request can go to another replica.
    if request.app[ROUTER].is_draining or response.status == 503:
        response.headers["Connection"] = "close"
        response.force_close()
