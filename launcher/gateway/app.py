"""The routes, and what happens around every request."""

import asyncio
import re
import time
import traceback
import uuid
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from launcher.backend.api import HttpError
from launcher.gateway import dialects, front_page
from launcher.gateway.caller import CALLER, Caller, current_caller
from launcher.gateway.dialects import responses
from launcher.gateway.dialects.response_store import ResponseStores
from launcher.gateway.engine_client import REQUEST_ID
from launcher.gateway.http import replica_tag
from launcher.gateway.http.access import ACCESS, OPEN_ROUTES, Access, is_loopback
from launcher.gateway.http.connections import Connections
from launcher.gateway.http.dialect import ClientGone
from launcher.gateway.metrics import NO_MODEL
from launcher.gateway.refusal_log import RefusalLog
from launcher.gateway.routing import ROUTED_TO, ROUTER, Router
from launcher.report import Reporter

CONNECTIONS = web.AppKey("connections", Connections)
REPORTER = web.AppKey("reporter", Reporter)
REFUSALS = web.AppKey("refusals", RefusalLog)
USABLE_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.A)
CLIENT_CLOSED = 499

routes = web.RouteTableDef()


def make_app(router: Router, access: Access, connections: Connections, reporter: Reporter) -> web.Application:
    app = web.Application(middlewares=[_track_request])
    app[ROUTER] = router
    app[ACCESS] = access
    app[REPORTER] = reporter
    app[CONNECTIONS] = connections
    app[REFUSALS] = RefusalLog(reporter, access.keyring)
    app.add_routes(routes)
    app.add_routes(front_page.routes)
    for dialect in dialects.DIALECTS:
        app.add_routes(dialect.routes)
    app[responses.STORES] = ResponseStores()
    app.on_response_prepare.append(_add_headers)
    return app


@routes.get("/livez")
async def alive(request: web.Request) -> web.Response:
    return web.json_response({"ok": True})


@routes.get("/readyz")
@routes.get("/health")
async def ready(request: web.Request) -> web.Response:
    """200 if every model is ready; with ?model=NAME if that one is, and with ?any if at least one is."""
    router = request.app[ROUTER]
    if not is_loopback(request.remote or "localhost"):
        router.last_probe = time.monotonic()
    hides_names = router.on_demand and not request.app[ACCESS].trusts_caller()
    proxies = router.proxies
    if "model" in request.query:
        name = request.query["model"]
        if hides_names and not router.is_listing and len(router.called(name)) != 1:
            raise HttpError(404, "There is no model of that name here.", "model_not_found", "model")
        proxies = [router.find(name)]
    if not proxies:
        is_ready = router.on_demand and not (router.is_listing or router.is_draining)
        return web.json_response({"ok": is_ready, "stage": "no model"}, status=200 if is_ready else 503)
    is_decisive = "any" in request.query  # The first model with this readiness decides.
    deciding = next((proxy for proxy in proxies if proxy.accepts_requests == is_decisive), proxies[0])
    document: dict[str, Any] = {"ok": deciding.accepts_requests, "stage": deciding.stage}
    if router.routes_by_name and "model" not in request.query:
        shown = router.in_use if hides_names else proxies
        document["models"] = {
            proxy.name: {"ok": proxy.accepts_requests, "stage": proxy.stage} for proxy in shown
        }
    return web.json_response(document, status=200 if deciding.accepts_requests else 503)


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    router = request.app[ROUTER]
    proxies = router.in_use
    await asyncio.gather(*(proxy.update_gauges(router.metrics.of(proxy.name)) for proxy in proxies))
    key_names = request.app[ACCESS].keyring.names_shown_to(current_caller().key_name)
    page = router.metrics.render([proxy.name for proxy in proxies], router.routes_by_name, key_names)
    return web.Response(body=page, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


@web.middleware
async def _track_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    offered = request.headers.get("X-Request-Id", "")
    REQUEST_ID.set(offered if USABLE_REQUEST_ID.fullmatch(offered) else uuid.uuid4().hex)
    caller = Caller()
    CALLER.set(caller)
    started = time.monotonic()
    status = CLIENT_CLOSED
    try:
        with request.app[CONNECTIONS].busy(request.protocol):
            response = await _handle(request, handler)
        status = response.status
        return response
    finally:
        if request.path not in OPEN_ROUTES:
            resource = request.match_info.route.resource
            route = resource.canonical if resource else "other"
            router = request.app[ROUTER]
            # An only model's series have no label, so its requests and the unrouted ones are one series.
            model = request[ROUTED_TO].name if ROUTED_TO in request and router.routes_by_name else NO_MODEL
            router.metrics.requests.labels(model, route, status).inc()
            if caller.key_name:
                router.metrics.by_key.count_request(model, caller.key_name, status)
                # A client that leaves has used tokens too. After a stop string they are counted already.
                for usage in caller.unfinished if status == CLIENT_CLOSED else ():
                    router.metrics.by_key.count_usage(request[ROUTED_TO].name, caller.key_name, usage)
            seconds = time.monotonic() - started
            request.app[REPORTER].request(REQUEST_ID.get(), route, status, seconds, caller.key_name)


async def _handle(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        await request.app[ACCESS].check(request)
        return web.Response(status=204) if request.method == "OPTIONS" else await handler(request)
    except HttpError as refused:
        error = refused
    except web.HTTPException as unknown:
        error = HttpError(unknown.status, f"There is no route {request.method} {request.path}.", "no_route")
    except (ClientGone, ConnectionError):
        return web.Response(status=CLIENT_CLOSED)
    except Exception as bug:  # Its message may quote the prompt, so only its place is logged.
        frames = "".join(traceback.format_tb(bug.__traceback__))
        request.app[REPORTER].warn(f"A request failed inside Stoker:\n{frames}{type(bug).__name__}")
        error = HttpError(500, "The request failed inside Stoker; its log has the details.")
    dialect = dialects.dialect_for(request.path)
    request.app[REFUSALS].note(request, dialect.format_error(error)[0], error)
    return await dialect.error_response(request, error)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update({"X-Request-Id": REQUEST_ID.get(), "Server": "stoker"})
    response.headers[replica_tag.HEADER] = replica_tag.TAG
    response.headers.update(request.app[ACCESS].cors_headers(request))
    # A load balancer moves only new connections, so the client's next request can go to another replica.
    router = request.app[ROUTER]
    if router.is_draining or router.is_down or response.status == 503:
        response.headers["Connection"] = "close"
        response.force_close()
