import argparse
import os
import signal
from pathlib import Path

from relay import Refused, Relay, require


class Tgi(Relay):
    def request(self, body):
        if not 0 < body.get("top_p", 0.5) < 1:
            raise Refused(*self.error(400, "`top_p` must be > 0.0 and < 1.0"))
        require("max_completion_tokens" not in body, "old tags ignore max_completion_tokens")
        require("presence_penalty" not in body, "presence_penalty 0 means a repetition penalty of 2")
        match body.get("response_format"):
            case {"type": "json", "value": {"properties": _} as schema}:
                body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
            case {"type": "regex", "value": str(pattern)}:
                body["structured_outputs"] = {"regex": pattern}
                del body["response_format"]
            case given if given:
                raise Refused(422, {"error": "Failed to deserialize the JSON body: response_format"})
        self.end = "<|im_end|>" if body.get("stream") and "prompt" in body else ""
        self.stop = next(iter(body.get("stop", [])), "")
        return body

    def reply(self, document):
        for choice in document["choices"]:
            if choice["finish_reason"] == "stop":
                choice["finish_reason"] = "stop_sequence" if self.stop else "eos_token"
                part = choice.get("delta") or choice.get("message")
                (part or choice)["content" if part else "text"] += self.stop or self.end
        return {**document, "model": "/model"}

    def error(self, status, message):
        return 422, {"error": f"Input validation error: {message}", "error_type": "validation"}


parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--model-id", type=Path, required=True)
parser.add_argument("--dtype", choices=["float16", "bfloat16"])
parser.add_argument("--hostname", required=True)
parser.add_argument("--cuda-memory-fraction", type=float, required=True)
for name in (
    "port",
    "num-shard",
    "max-input-length",
    "max-total-tokens",
    "max-batch-prefill-tokens",
    "max-concurrent-requests",
    "max-stop-sequences",
):
    parser.add_argument(f"--{name}", type=int, required=True)
options = parser.parse_args()
require(options.max_input_length < options.max_total_tokens, "ArgumentValidation: input must be below total")
require(
    options.max_batch_prefill_tokens >= options.max_input_length,
    "ArgumentValidation: prefill must hold one input",
)
require(os.environ.get("USAGE_STATS") == "off", "usage statistics are on")
require(os.environ.get("GRANTED_GPU"), "no GPU was passed in")
require(all(path.exists() for path in options.model_id.iterdir()), "a link dangles")
require(not os.access(options.model_id, os.W_OK), "the model's folder is writable")
require(
    os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_frsize >= 2**30, "too little shared memory"
)
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
Tgi("tgi").serve(str(options.model_id), options.max_total_tokens, options.hostname, options.port)
