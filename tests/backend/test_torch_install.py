"""Which build of torch is taken, with real uv and an index on loopback."""

import io
import re
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from launcher.backend.python.installer import make_venv
from launcher.backend.python.torch_builds import CPU_BUILD
from launcher.config import Settings
from launcher.errors import StokerError
from launcher.report import Reporter, Stage
from launcher.workspace import Workspace

DEFAULT, FOR_CPU = CPU_BUILD.version, f"{CPU_BUILD.version}+cpu"


def wheel(version):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        files = {"METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n", "RECORD": ""}
        for name, text in {**files, "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"}.items():
            archive.writestr(f"torch-{version}.dist-info/{name}", text)
    return data.getvalue()


class Index(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        index, found = self.server, re.search(r"torch-(.+?)-py3", self.path.replace("%2B", "+"))
        if found:
            index.asked.add(found[1])
        if index.fault == "down" or (found and found[1] == FOR_CPU and index.fault):
            return self.misbehave()
        links = "".join(
            f'<a href="/{name}">{name}</a>'
            for name in (f"torch-{v}-py3-none-any.whl" for v in index.versions)
        )
        body = wheel(found[1]) if found else links.encode()
        self.wfile.write(
            f"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        )
        return self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def misbehave(self):
        if self.server.fault == "kill":
            next(child for child in psutil.Process().children(recursive=True) if child.name() == "uv").kill()
        elif self.server.fault == "stall":
            self.rfile.read()
        else:
            self.send_error(503)


@pytest.fixture
def install(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Index) as index:
        threading.Thread(target=index.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
        variables = {
            "PIP_CONFIG_FILE": "/dev/null",
            "PIP_INDEX_URL": f"http://127.0.0.1:{index.server_port}/simple",
            "HTTPS_PROXY": "http://127.0.0.1:1",  # PyTorch's own index is out of reach.
            "UV_HTTP_RETRIES": "0",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

        def run(versions, fault=None, stall_timeout=120):
            index.versions, index.fault, index.asked = versions, fault, set()
            workspace = Workspace(Settings(home=tmp_path, stall_timeout=stall_timeout), Reporter())
            try:
                make_venv(tmp_path / "env", (), workspace, Stage("install", "Installing"), torch=CPU_BUILD)
            except StokerError as error:
                return error.cause, index.asked
            return next(tmp_path.glob("env/lib/*/site-packages/torch-*")).name, index.asked

        yield run
        index.shutdown()


@pytest.mark.parametrize("versions", [(FOR_CPU, DEFAULT), (DEFAULT,)])
def test_the_default_build_is_taken_only_if_no_reachable_index_has_a_cpu_build(install, versions):
    assert install(versions) == (f"torch-{versions[0]}.dist-info", {versions[0]})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("stall", "stalled"), ("kill", "killed"), ("error", "index-unreachable"), ("down", "index-unreachable")],
)
def test_a_failed_install_of_the_cpu_build_does_not_go_on_to_the_default_one(install, fault, cause):
    found, asked = install((FOR_CPU, DEFAULT), fault, stall_timeout=3 if fault == "stall" else 120)
    assert (found, DEFAULT in asked) == (cause, False)
