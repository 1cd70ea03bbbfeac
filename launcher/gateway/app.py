"""The routes, and what happens around every request."""

import re
import time
import traceback
import uuid

from aiohttp import web
from aiohttp.typedefs import Handler

from launcher.gateway import dialects
from launcher.gateway.access import OPEN_ROUTES, Access
from launcher.gateway.dialects import responses
from launcher.gateway.dialects.response_store import ResponseStore
from launcher.gateway.errors import HttpError
from launcher.gateway.proxy import PROXY, REQUEST_ID, EngineProxy
from launcher.gateway.streams import ClientGone

ACCESS = web.AppKey("access", Access)
USABLE_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.A)
CLIENT_CLOSED = 499

routes = web.RouteTableDef()


def make_app(proxy: EngineProxy, access: Access) -> web.Application:
    app = web.Application(middlewares=[_track_request])
    app[PROXY], app[ACCESS] = proxy, access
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
    proxy = request.app[PROXY]
    return web.json_response(
        {"ok": proxy.is_ready, "stage": proxy.stage}, status=200 if proxy.is_ready else 503
    )


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    proxy = request.app[PROXY]
    page = proxy.metrics.render(proxy.is_ready, proxy.reporter.durations)
    return web.Response(body=page, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


@web.middleware
async def _track_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    offered = request.headers.get("X-Request-Id", "")
    request[REQUEST_ID] = offered if USABLE_REQUEST_ID.fullmatch(offered) else uuid.uuid4().hex
    proxy, started, status = request.app[PROXY], time.monotonic(), CLIENT_CLOSED
    try:
        response = await _handle(request, handler)
        status = response.status
        return response
    finally:
        if request.path not in OPEN_ROUTES:
            resource = request.match_info.route.resource
            route = resource.canonical if resource else "other"
            proxy.metrics.requests.labels(route, status).inc()
            proxy.reporter.request(request[REQUEST_ID], route, status, time.monotonic() - started)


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
    except Exception:
        request.app[PROXY].reporter.warn(f"A request failed inside Stoker:\n{traceback.format_exc()}")
        error = HttpError(500, "The request failed inside Stoker; its log has the details.")
    return dialects.error_response(request.path, error)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update({"X-Request-Id": request.get(REQUEST_ID, ""), "Server": "stoker"})
    response.headers.update(request.app[ACCESS].cors_headers(request))
