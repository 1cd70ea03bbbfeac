"""Loads the model, opens the private port, and generates until it is stopped."""

import argparse
import gc
import os
import signal
import sys
from pathlib import Path

from .threads import follow_free_cores, shorten_spinning


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    signal.signal(signal.SIGINT, lambda *_: os._exit(0))  # Nothing here needs saving.
    # Collecting while torch and transformers import finds nothing, and costs a fifth of the start.
    gc.disable()
    sys.setswitchinterval(0.001)
    if options.device == "cpu":
        shorten_spinning()

    import torch

    from ..openai_api import pretrained
    from ..openai_api.server import serve_in_background
    from .loading import load_model, load_processor
    from .packed import PackedModel
    from .scheduler import Scheduler
    from .serial import SerialRunner

    if hasattr(torch.backends.cuda, "enable_cudnn_sdp"):
        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each length, and so for each token.
    tokenizer = pretrained.load_tokenizer(options.model, options.trust_remote_code)
    model = load_model(options)
    if options.device == "cpu":
        follow_free_cores(model)
    processor = load_processor(options.model) if options.images else None
    vocabulary = model.get_input_embeddings().weight.shape[0]
    service = pretrained.make_service(options, tokenizer, vocabulary, processor)
    with torch.inference_mode():
        capacity = max(options.cache_tokens, options.context)
        batched = None if options.serial else PackedModel.if_possible(model, options.context, capacity)
        runner = (
            Scheduler(batched, capacity, options.concurrency, batched.cache)
            if batched
            else SerialRunner(model)
        )
        gc.freeze()
        gc.enable()
        serve_in_background(service, options.port)
        mode = "batching" if batched else "one request at a time"
        print(f"Listening on port {options.port}, {mode}", flush=True)
        runner.run(service.queue)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="transformers engine", allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--name", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--device", choices=("cpu", "cuda", "npu", "mps"), required=True)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--context", type=int, required=True)
    parser.add_argument("--cache-tokens", type=int, default=0)
    parser.add_argument("--concurrency", type=int, required=True)
    parser.add_argument("--quantize", choices=("8bit", "4bit"))
    for switch in ("--serial", "--images", "--allow-image-urls", "--model-code", "--trust-remote-code"):
        parser.add_argument(switch, action="store_true")
    return parser.parse_args(arguments)
