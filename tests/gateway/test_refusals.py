"""Refused requests: their remedies, and their lines in the log. And the front page, which strangers may see."""

import asyncio
import re
from urllib.parse import quote

import pytest
from aiohttp.test_utils import make_mocked_request
from support.commands import QUESTION, Server, run, scripted

from launcher.backend.api import HttpError
from launcher.config import Settings
from launcher.gateway import refusal_log
from launcher.gateway.http.keyring import Keyring
from launcher.report import Reporter

KEY = {"Authorization": "Bearer open-sesame"}
NAME = "<b>ours</b>"


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["--name", NAME, "--allow-host", "*.home.example,LLM.example:8443"]
    flags += ["--allow-origin", "vscode-webview://*,http://[::1]:3000"]
    with Server(tiny, *flags, env={**scripted(), "STOKER_API_KEY": "open-sesame"}) as running:
        yield running


def logged(server):
    lines = run("logs", server.url.rpartition(":")[2]).out.splitlines()
    return [line for line in lines if "Refused" in line]


def test_the_flags_that_refusals_name_let_those_requests_in(server, serve, tiny):
    strangers = [{"Host": "host.docker.internal:8000"}, {"Origin": "app://obsidian.md"}]
    flags = []
    for headers in strangers:
        reply = server.request("/api/tags", headers={**KEY, **headers})
        assert reply.status == 403
        flags += re.search(r"(--allow-\w+) (\S+)$", reply.json["error"]).groups()
    opened = serve(tiny, *flags, env=scripted())
    assert [opened.request("/api/tags", headers=headers).status for headers in strangers] == [200, 200]
    assert opened.request("/api/tags", headers={"Host": "other.example"}).status == 403


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "llm.example"}, 200),
        ({"Host": "nas.home.example:80"}, 200),
        ({"Host": "home.example.other.example"}, 403),
        ({"Host": "[bad"}, 403),
        ({"Origin": "vscode-webview://1a2b"}, 200),
        ({"Origin": "http://[::1]:3000"}, 200),
        ({"Origin": "http://1:3000"}, 403),
    ],
)
def test_patterns_of_hosts_and_origins(server, headers, status):
    assert server.request("/v1/models", headers={**KEY, **headers}).status == status


def test_the_log_has_each_cause_on_one_line_without_prompts_or_keys(server):
    server.request("/api/tags", headers={"Host": "proxy.example"})
    server.request("/api/tags", headers={"Origin": "https://a.example; rm x"})
    server.request("/v1/models?key=open-sesame", headers={"Authorization": "Bearer wrong-secret"})
    server.request("/open-sesame/" + quote("\nReady    forged\x1b[2J\u2028"), headers=KEY)
    by_the_engine = server.request("/api/chat", {"messages": QUESTION, "fails": 400}, headers=KEY)
    assert "cannot go on" in by_the_engine.text  # An engine's words may quote the prompt.
    lines = logged(server)
    for words in (
        "--allow-host proxy.example",
        "--allow-origin ORIGIN",
        "401 GET /v1/models",
        "400 POST /api/chat",
    ):
        assert any(words in line for line in lines), lines
    assert any(r"404 GET /KEY/\nReady    forged\x1b[2J\u2028 from 127.0.0.1" in line for line in lines)
    assert all(line.startswith("Refused  ") for line in lines)
    assert not re.search("sesame|wrong-secret|cannot go on|France|rm x", "".join(lines))


def test_a_flood_is_counted_and_hides_no_other_status(monkeypatch):
    class Lines(Reporter, list):
        def fact(self, label, text):
            self.append(text)

    async def flood():
        for status in [404] * 1000 + [403]:
            log.note(
                make_mocked_request("GET", "/" + "x" * 5000), status, HttpError(status, "No.", "no_route")
            )
        await asyncio.sleep(0.01)
        log.note(make_mocked_request("GET", "/later"), 404, HttpError(404, "No.", "no_route"))

    monkeypatch.setattr(refusal_log, "WINDOW_SECONDS", 0)
    lines = Lines()
    log = refusal_log.RefusalLog(lines, Keyring(Settings(), lines))
    asyncio.run(flood())
    assert [line[:3] for line in lines] == ["404"] * 10 + ["403", "404", "404"]
    assert ("990 more" in lines[-2], "/later" in lines[-1], max(map(len, lines)) < 200) == (True, True, True)


def test_the_front_page_shows_the_models_only_with_the_key(server):
    page = server.request("/", headers=KEY).text
    assert (f"{NAME}  ready" in page, f"{server.url}/v1" in page, "Ollama is running" in page) == (True,) * 3
    stranger = server.request("/")
    assert (stranger.status, "ours" in stranger.text, "Bearer KEY" in stranger.text) == (200, False, True)
    assert server.request("/", method="HEAD").status == 200
    assert server.request("/", {"inputs": "Hi"}).status == 401  # TGI's route
    assert "generated_text" in server.request("/", {"inputs": "Hi"}, headers=KEY).text


def test_the_front_page_suits_its_reader(server):
    page = server.request("/", headers={**KEY, "Accept": "text/html,*/*"})
    assert (page.headers.get_content_type(), NAME in page.text) == ("text/html", False)
    assert "&lt;b&gt;ours" in page.text
    assert server.request("/", headers={"Accept": "application/json"}).text == "Ollama is running"
