"""vLLM on CUDA. The real parser judges the flags, in test_contracts.py; the replies are the real engine's."""

import argparse
import json
import os
from pathlib import Path

from relay import Refused, Relay, require

RECORDED = json.loads((Path(__file__).parents[2] / "recorded.json").read_text())


class Vllm(Relay):
    post_routes = (*RECORDED["routes"], "/tokenize", "/detokenize")
    no_key, no_route = RECORDED["refusals"]["no key"], RECORDED["refusals"]["no route"]

    def request(self, body):
        if body.get("model", self.name) != self.name:
            raise Refused(*RECORDED["refusals"]["no model"])
        if (body.get("max_tokens") or 0) > options.max_model_len:
            message = f"max_tokens={body['max_tokens']} cannot be greater than max_model_len."
            raise Refused(400, {"error": {"message": message}})
        if body.get("max_tokens", 0) is None:
            body["max_tokens"] = options.max_model_len
        return body

    def reply(self, document):
        if empty := RECORDED["empty fields"].get(document.get("object")):
            parts = [("reply", document), ("usage", document.get("usage") or {})]
            for choice in document["choices"]:
                parts += [("choice", choice), ("message", choice.get("message", {}))]
            for part, fields in parts:
                fields |= {key: None for key in empty[part] if key not in fields}
        return document

    def error(self, status, message):
        is_too_long = str(options.max_model_len) in message
        return RECORDED["refusals"]["too long"] if is_too_long else super().error(status, message)


parser = argparse.ArgumentParser(allow_abbrev=False)
for name in ("serve", "model", "--host", "--served-model-name", "--chat-template"):
    parser.add_argument(name)
for name in ("--port", "--max-model-len"):
    parser.add_argument(name, type=int)
options, _ = parser.parse_known_args()
require(os.environ["CUDA_VISIBLE_DEVICES"].replace(",", "").isdigit(), "invalid literal for int()")
require(os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID", "CUDA and NVML number the cards differently")
require(os.environ.get("VLLM_NO_USAGE_STATS") == "1", "telemetry is on")
require(not os.environ.get("VLLM_PORT", "").startswith("tcp:"), "VLLM_PORT appears to be a URI")
model = Path(options.model)
if options.chat_template:  # The worker behind the relay reads its template from the model's folder.
    model = Path(options.chat_template).with_name("relayed")
    model.mkdir()
    for path in Path(options.model).iterdir():
        if path.name != "chat_template.jinja":
            (model / path.name).symlink_to(path)
    (model / "chat_template.jinja").symlink_to(options.chat_template)
Vllm(options.served_model_name, os.environ["VLLM_API_KEY"]).serve(
    model, options.max_model_len, options.host, options.port
)
