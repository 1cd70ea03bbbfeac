import argparse
from pathlib import Path

from relay import Relay, require


class Lmdeploy(Relay):
    def request(self, body):
        body.pop("structured_outputs", None)  # It ignores the fields that it does not know.
        if body.get("response_format", {}).get("type") == "regex_schema":
            body["structured_outputs"] = {"regex": body.pop("response_format")["regex_schema"]}
        return super().request(body)


def run():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for word in ("serve", "api_server"):
        parser.add_argument(word, choices=[word])
    parser.add_argument("model")
    parser.add_argument("--backend", choices=["pytorch"], required=True)
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], required=True)
    parser.add_argument("--server-name", choices=["127.0.0.1"], required=True)
    parser.add_argument("--api-keys", nargs="+", required=True)
    parser.add_argument("--model-name", required=True)
    parser.add_argument("--chat-template", choices=["hf"])
    parser.add_argument("--disable-fastapi-docs", action="store_true")
    for name in (
        "server-port",
        "tp",
        "session-len",
        "num-gpu-blocks",
        "max-batch-size",
        "max-prefill-token-num",
    ):
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()
    require(options.num_gpu_blocks >= 16, "too few blocks")
    require(
        options.api_keys[0].encode() not in Path("/proc/self/cmdline").read_bytes(),
        "the key is in the process list",
    )
    context = min(options.session_len, 64 * (options.num_gpu_blocks - 1))
    Lmdeploy(options.model_name, options.api_keys[0]).serve(
        options.model, context, options.server_name, options.server_port
    )
