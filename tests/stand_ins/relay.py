"""An engine's HTTP habits, in front of a real model that our own worker runs on the CPU."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Refused(Exception):
    """Its arguments are a status and a JSON document."""


class Relay:
    get_routes = ("/health", "/v1/models")
    post_routes = ("/v1/chat/completions", "/v1/completions")
    no_key, no_route = (401, {"error": "Unauthorized"}), (404, {"error": "Not found"})

    def __init__(self, name, key=None):
        self.name, self.key = name, key

    def request(self, body):
        if body.get("model", self.name) != self.name:
            raise Refused(404, {"error": {"message": f"The model {body['model']} does not exist."}})
        return body

    def reply(self, document):
        return document

    def error(self, status, message):
        return status, {"error": {"message": message}}

    def serve(self, model, context, host, port, on_ready=lambda: None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.inner = probe.getsockname()[1]
        arguments = (
            f"--port {self.inner} --device cpu --dtype float32 --context {context} --concurrency 8".split()
        )
        command = [
            os.environ["REAL_PYTHON"],
            os.environ["REAL_WORKERS"],
            os.environ["REAL_SERVER"],
            model,
            "--name",
            self.name,
        ]
        worker = subprocess.Popen([*command, *arguments], env={**os.environ, "STOKER_ENGINE_KEY": "inner"})
        threading.Thread(target=lambda: os._exit(worker.wait() and 1), daemon=True).start()
        while socket.socket().connect_ex(("127.0.0.1", self.inner)):
            time.sleep(0.1)
        server = ThreadingHTTPServer((host, port), Handler)
        server.relay = self
        on_ready()
        server.serve_forever()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        relay = self.server.relay
        self.send(200 if self.path in relay.get_routes else 404, {"data": [{"id": relay.name}]})

    def do_POST(self):
        relay, body = self.server.relay, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            if relay.key and self.headers["Authorization"] != f"Bearer {relay.key}":
                raise Refused(*relay.no_key)
            if self.path not in relay.post_routes:
                raise Refused(*relay.no_route)
            data = json.dumps(relay.request(body)).encode()
            inner = urllib.request.Request(
                f"http://127.0.0.1:{relay.inner}{self.path}", data, {"Authorization": "Bearer inner"}
            )
            with urllib.request.urlopen(inner) as reply:
                if not body.get("stream"):
                    return self.send(200, relay.reply(json.load(reply)))
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
                for line in reply:
                    if line.startswith(b"data: {"):
                        line = f"data:{json.dumps(relay.reply(json.loads(line[5:])))}\n".encode()
                    self.wfile.write(line)
        except Refused as refused:
            self.send(*refused.args)
        except urllib.error.HTTPError as error:
            self.send(*relay.error(error.code, json.load(error)["error"]["message"]))
        return None

    def send(self, status, document):
        self.wfile.write(
            f"HTTP/1.0 {status} -\r\nContent-Type: application/json\r\n\r\n{json.dumps(document)}".encode()
        )


def require(condition, complaint):
    if not condition:
        sys.exit(f"Error: {complaint}")
