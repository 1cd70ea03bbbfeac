"""An engine that answers at once, after doing whatever its script says."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import file_baton

broken = []  # the status that it answers every request with, once it has one
signal.signal(signal.SIGUSR1, lambda *_: broken.append(503))
port, script, starts, dtype, context, name = sys.argv[1:]
with open(starts, "a+") as record:
    record.seek(0)
    number = len(record.readlines())
    print(dtype, context, port, file=record)
act, _, detail = script.split(";")[min(number, script.count(";"))].partition(":")

if "install" in os.environ.get("SCRIPTED_STEPS", ""):
    import sample_kernels.attention  # noqa: F401
if original := os.environ.get("SCRIPTED_WEIGHTS"):  # With any other weights, it writes nonsense.
    (weights,) = [
        path for name in ("weights", "model.safetensors") for path in Path(os.environ["MODEL"]).glob(name)
    ]
    if weights.read_bytes() != Path(original).read_bytes():
        Path(starts).with_name("met-damage").touch()
        act, detail = "say", " damaged"


def waiting_for_ever():
    while True:
        time.sleep(0.1)


def for_a_while():
    end = time.monotonic() + float(detail or "inf")
    return itertools.takewhile(lambda _: time.monotonic() < end, itertools.count())


match act:
    case "crash":
        sys.exit(detail or "something went wrong")
    case "hang":
        waiting_for_ever()
    case "heartbeat":
        for second in for_a_while():
            print(f"{time.strftime('%Y-%m-%d %H:%M:%S')} waiting for server to start... ({second}s)")
            time.sleep(0.2)
    case "spin":
        for _ in for_a_while():
            pass
    case "talk":
        for step in for_a_while():
            print(f"loaded shard {step}")
            time.sleep(0.3)
    case "download":
        with open("download", "wb", buffering=0) as file:
            for _ in for_a_while():
                file.write(bytes(4096))
                time.sleep(0.1)
    case "lock" | "baton":
        lock = Path(os.environ["TORCH_EXTENSIONS_DIR"], "op", "lock")
        lock.parent.mkdir(exist_ok=True)
        if detail:
            lock.touch()
        if act == "baton":
            file_baton.wait(lock)
        while lock.exists():
            time.sleep(0.1)
    case "meet":
        while len(Path(starts).read_text().splitlines()) < 2:
            time.sleep(0.1)
    case "build":
        lock = Path(os.environ["TORCH_EXTENSIONS_DIR"], "op", "lock")
        lock.parent.mkdir(exist_ok=True)
        with open(lock, "x"):
            waiting_for_ever()
    case "family":
        for escape in ({"preexec_fn": os.setpgrp}, {"start_new_session": True}):
            subprocess.Popen(["sh", "-c", "trap '' INT TERM HUP; sleep 1000; :"], **escape)


def continuation(prompt):
    """What follows in a count, or where the last two words came before."""
    words = prompt.split() if isinstance(prompt, str) else []
    if len(words) > 3 and all(word.rstrip(",").isdecimal() for word in words):
        return f" {int(words[-1].rstrip(',')) + 1}"
    earlier = [at for at in range(2, len(words) - 8) if words[at - 2 : at] == words[-2:]]
    return " " + " ".join(words[earlier[0] :][:4]) if earlier else None


health_checks, requests = itertools.count(), itertools.count()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    hangs_up = False

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.reply({"data": [{"id": name}]}, 503 if act == "unhealthy" and next(health_checks) > 0 else 200)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.hangs_up:
            raise ConnectionAbortedError
        self.hangs_up = body.get("hang_up") is True
        if self.misbehaves(body):
            return None
        word = detail if act == "say" else "word "
        count, is_chat = min(body.get("max_tokens", 2), 10**6), "chat" in self.path
        if act == "chat":
            word, count = f"{body['messages'][0]['content']} 5, 6, 7" if is_chat else "", 1
        elif act != "say" and (known := continuation(body.get("prompt"))):
            word, count = known, 1
        if body.get("recite") is True or (act == "recite" and body.get("stream") and is_chat):
            word, count = " ".join(f"{it['role']}:{it['content']}" for it in body["messages"]), 1
        usage = {"prompt_tokens": 3, "completion_tokens": count}
        if act == "slow" and count > 8:
            time.sleep(float(detail))
        if body.get("block") is True:
            waiting_for_ever()
        if "fills_queue" in body:
            broken.append(503)
            time.sleep(body["fills_queue"])
            broken.clear()
        if body.get("think") is True:
            end = time.monotonic() + 3
            while time.monotonic() < end:
                pass

        def choice(text, reason, key):
            return {
                "index": 0,
                "finish_reason": reason,
                **({key: {"content": text}} if is_chat else {"text": text}),
            }

        if not body.get("stream"):
            return self.reply(
                {
                    "model": name,
                    "choices": [choice(word * count, body.get("finish", "length"), "message")],
                    "usage": usage,
                    "received": body,
                }
            )
        self.wfile.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
        )
        chunk = json.dumps({"model": name, "choices": [choice(word, None, "delta")]})
        while count > 1000 and "pause" not in body:  # One write for each would be slower than the gateway.
            self.wfile.write(f"{len(chunk) + 8:x}\r\ndata: {chunk}\n\n\r\n".encode() * 100)
            count -= 100
        for _ in range(count):
            self.event(chunk)
            if isinstance(body.get("pause"), float):
                time.sleep(body["pause"])
        if not body.get("cut"):
            self.event(json.dumps({"choices": [choice("", "length", "delta")]}))
            self.event(json.dumps({"choices": [], "usage": usage}))
            self.event("[DONE]")
        return self.wfile.write(b"0\r\n\r\n")

    def misbehaves(self, body):
        """Does what the request's own fields ask for. True if that was the reply."""
        if act == "break" and next(requests) == int(detail):
            broken.append(503)
        if body.get("echo_prompt") is True:
            print(body["messages"][-1]["content"])
        if "raises" in body:  # In hexadecimal, so that these words are in no request.
            try:
                raise RuntimeError(bytes.fromhex(body["raises"]).decode())
            except RuntimeError:
                traceback.print_exc()
        if body.get("exit") is True:
            os._exit(1)
        if "breaks" in body:
            broken.append(body["breaks"])
        if status := body.get("fails") or next(iter(broken), None):
            self.reply({"error": {"message": "It cannot go on."}}, status)
        return bool(status)

    def event(self, data):
        self.wfile.write(f"{len(data) + 8:x}\r\ndata: {data}\n\n\r\n".encode())

    def reply(self, document, status=200):
        data = json.dumps(document)
        self.wfile.write(
            f"HTTP/1.1 {status} -\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
        )


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *_):
        pass  # Clients hang up on purpose.


with contextlib.suppress(KeyboardInterrupt):
    Server(("127.0.0.1", int(port)), Handler).serve_forever()
