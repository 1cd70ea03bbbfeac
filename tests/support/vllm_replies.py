"""Records the real vLLM's replies, for its stand-in to give.

To record again: python -m support.vllm_replies PID, in tests/, with the engine of `serve run SmolLM2 --context 1024`.
"""

import json
import sys

import psutil

from support.commands import QUESTION, STAND_INS, request

RECORDED = STAND_INS / "packages/vllm/recorded.json"
CHAT = "/v1/chat/completions"


def record(engine):
    command, key = engine.cmdline(), engine.environ()["VLLM_API_KEY"]
    port, name = (command[command.index(flag) + 1] for flag in ("--port", "--served-model-name"))

    def ask(route, key=key, **fields):
        body = {"model": name, "temperature": 0, "max_tokens": 1, **fields}
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        return request(f"http://127.0.0.1:{port}{route}", body, headers)

    refusals = {
        "no key": ask(CHAT, key="wrong", messages=QUESTION),
        "no route": ask("/v1/embeddings", input="hi"),
        "no model": ask(CHAT, model="other", messages=QUESTION),
        "too long": ask(CHAT, messages=[{"role": "user", "content": "word " * 2000}]),
    }
    chat = ask(CHAT, messages=QUESTION).json
    completion = ask("/v1/completions", prompt="One,").json
    paths = request(f"http://127.0.0.1:{port}/openapi.json").json["paths"]
    return {
        "routes": sorted(path for path in paths if path.startswith("/v1/") and "post" in paths[path]),
        "refusals": {
            case: [reply.status, json.loads(reply.text.replace(f": {name}.", ": NAME."))]
            for case, reply in refusals.items()
        },
        "empty fields": {reply["object"]: _empty_fields(reply) for reply in (chat, completion)},
    }


def _empty_fields(reply):
    (choice,) = reply["choices"]
    parts = {"reply": reply, "usage": reply["usage"], "choice": choice, "message": choice.get("message", {})}
    return {part: [key for key, value in fields.items() if value is None] for part, fields in parts.items()}


if __name__ == "__main__":
    RECORDED.write_text(json.dumps(record(psutil.Process(int(sys.argv[1]))), indent=2) + "\n")
