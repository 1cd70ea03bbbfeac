"""GET /: the models, their state, and how to connect."""

import html

from aiohttp import web

from launcher.gateway.http.access import ACCESS
from launcher.gateway.routing import ROUTER, Router

OLLAMA_GREETING = "Ollama is running"  # by which that program's clients know a server
HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; img-src data:",
    "Vary": "Accept",
    "X-Content-Type-Options": "nosniff",
}
HTML = """<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>Stoker</title>
<pre>{}</pre>
</html>
"""

routes = web.RouteTableDef()


@routes.get("/")
async def front_page(request: web.Request) -> web.Response:
    """HTML for a browser, Ollama's one line for a program that asks for JSON, and otherwise text."""
    accepted = request.headers.get("Accept", "")
    is_browser = "text/html" in accepted
    if "application/json" in accepted and not is_browser:
        return web.Response(text=OLLAMA_GREETING, headers=HEADERS)
    text = (await _page(request)).encode(errors="replace").decode()  # A name need not be valid UTF-8.
    if is_browser:
        return web.Response(text=HTML.format(html.escape(text)), content_type="text/html", headers=HEADERS)
    return web.Response(text=text, headers=HEADERS)


async def _page(request: web.Request) -> str:
    access = request.app[ACCESS]
    router = request.app[ROUTER]
    models = ["They are shown only to a client that sends the API key."]
    if access.trusts_caller():
        await router.admin.discover()
        models = _models(router)
    url = f"http://{request.host}"
    clients = [f"OpenAI     {url}/v1", f"Anthropic  {url}", f"Ollama     {url}  (as in OLLAMA_HOST={url})"]
    if access.keyring.keys:
        clients.append("Send the key as `Authorization: Bearer KEY`.")
    lines = [
        "Stoker is running.",
        "",
        "Models",
        *(f"  {line}" for line in models),
        "",
        "Base URL for a client of",
        *(f"  {line}" for line in clients),
        "",
        f'Ollama\'s clients may look for the words "{OLLAMA_GREETING}".',
    ]
    return "\n".join(lines) + "\n"


def _models(router: Router) -> list[str]:
    """A line for each, the loaded ones first."""
    proxies = sorted(router.proxies, key=lambda proxy: not proxy.is_loaded)
    width = max((len(proxy.name) for proxy in proxies), default=0)
    lines = [f"{proxy.name:<{width}}  {proxy.stage}" for proxy in proxies]
    if any(proxy.stage == "unloaded" for proxy in proxies):
        lines.append("A request loads a model that is unloaded.")
    return lines or ["None yet. Add one with `serve load MODEL`."]
