"""Runs a miniature in transformers and, converted, in llama-server. It runs in the engine's Python."""

import hashlib
import http.client
import importlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass

import miniatures
import torch
from recipes import VOCABULARY, WINDOW

PROMPT = [3 + (index * index * 7 + index * 31) % 250 for index in range(44)]
LENGTHS = (WINDOW, 29, 37, 44)  # of the prefixes after which the next token's distribution is compared
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
TOKENIZER = {"model": {"vocab": {token: id for id, token in enumerate(TOKENS)}}, "added_tokens": []}
ENV = {**os.environ, "GGML_DISABLE_VULKAN": "1", "GGML_NO_BACKTRACE": "1"}
SERVER_FLAGS = """--ctx-size 256 --batch-size 64 --parallel 1 --threads 1 --threads-http 1 --flash-attn off --fit off
--cache-type-k f32 --cache-type-v f32 --cache-ram 0 --ctx-checkpoints 0 --no-warmup --no-webui --no-jinja
--chat-template chatml --device none""".split()


class NotConverted(Exception):
    """The converter or the engine stops at the model."""


@dataclass
class Prober:
    tree: object
    servers: list
    scratch: object

    def __post_init__(self):
        sys.path[:0] = [str(self.tree), str(self.tree / "gguf-py")]
        sys.path.append(str(miniatures.ROOT / "backends/llamacpp"))
        self.worker = importlib.import_module("workers.gguf_generator")
        self.answers = {}

    def in_transformers(self, model):
        """The log-probabilities after each prefix."""
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([PROMPT]), use_cache=False).logits[0]
        if not logits.isfinite().all():
            raise ArithmeticError("the logits are not finite")
        return logits[[length - 1 for length in LENGTHS]].log_softmax(-1)

    def in_llamacpp(self, server, file):
        """The likeliest tokens after each prefix, with their log-probabilities."""
        key = server, hashlib.sha256(file.read_bytes()).digest()
        if key not in self.answers:
            self.answers[key] = self._ask(server, file)
        return self.answers[key]

    def convert(self, model, config):
        folder = self.scratch / "model"
        shutil.rmtree(folder, ignore_errors=True)
        miniatures.save(model, config, folder)
        (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
        (folder / "tokenizer_config.json").write_text("{}")
        file = self.scratch / "model.gguf"
        try:
            with torch.inference_mode():
                converter = self.worker.open_converter(folder, file, "f32", no_mtp=True, eager=True)
                converter.set_vocab = lambda: _write_vocabulary(converter.gguf_writer)
                self.worker.write(converter, {})
        except Exception as error:
            raise NotConverted(f"converter: {error!r}"[:200]) from error
        header = converter.gguf_writer.kv_data[0]
        self.flags = []  # as the backend gives them
        for name in ("fast", "slow"):
            if beta := header.get(f"{converter.gguf_writer.arch}.rope.scaling.yarn_beta_{name}"):
                self.flags += [f"--yarn-beta-{name}", str(beta.value)]
        return file

    def _ask(self, server, file):
        address = str(self.scratch / "server.sock")
        (self.scratch / "server.sock").unlink(missing_ok=True)
        log = self.scratch / "server.log"
        command = [server, "--model", file, "--host", address, *SERVER_FLAGS, *self.flags]
        with (
            open(log, "w") as output,
            subprocess.Popen(command, stdout=output, stderr=output, env=ENV) as process,
        ):
            try:
                while process.poll() is None:
                    if answers := _complete(address):
                        return answers
                    time.sleep(0.01)
            finally:
                process.kill()
        lines = log.read_text(errors="replace").splitlines()
        errors = [line for line in lines if "error" in line or "ASSERT" in line] or lines[-1:]
        raise NotConverted(f"engine: {errors[0][-160:]}")


def _write_vocabulary(writer):
    """Each family's own tokenizer is large, and has no bearing on the logits."""
    assert len(TOKENS) == VOCABULARY
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"t{index}" for index in range(255)), "<0x0A>"])
    writer.add_token_types([3] * 3 + [1] * 255 + [6])


def _complete(address):
    """None while the server loads."""
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.settimeout(60)
    body = {
        "prompt": [PROMPT[:length] for length in LENGTHS],
        "n_predict": 1,
        "n_probs": 24,
        "temperature": 0,
    }
    try:
        connection.sock.connect(address)
        connection.request("POST", "/completion", json.dumps(body | {"cache_prompt": False}))
        response = connection.getresponse()
        reply = json.loads(response.read())
    except (ConnectionError, FileNotFoundError, http.client.HTTPException):
        return None
    finally:
        connection.close()
    if response.status == 503:
        return None
    if response.status != 200:
        raise NotConverted(f"engine: {reply}"[:200])
    tops = [each["completion_probabilities"][0]["top_logprobs"] for each in reply]
    return [{token["id"]: token["logprob"] for token in top} for top in tops]


def distances(reference, answers):
    """For each prefix, the largest difference of a log-probability, in standard deviations of the logits."""
    found = []
    for expected, answer in zip(reference, answers, strict=True):
        values = torch.tensor([-1e9 if value is None else value for value in answer.values()])
        found.append(round(float((expected[list(answer)] - values).abs().max() / expected.std()), 5))
    return found
