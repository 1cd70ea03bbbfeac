"""Loads the model, opens the private port, and answers until it is stopped."""

import argparse
import gc
import json
import os
import signal
import sys
from pathlib import Path

from .sizes import STEP_TOKENS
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

    from launcher.workers.openai_api.service_setup import load_tokenizer

    from .loading import load_model
    from .task_loops import serve_generation, serve_pooling

    if options.threads:
        torch.set_num_threads(options.threads)
    if hasattr(torch.backends.cuda, "enable_cudnn_sdp"):
        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each length, and so for each token.
    tokenizer = load_tokenizer(options.model, options.trust_remote_code)
    model = load_model(options)
    if options.device == "cpu":
        follow_free_cores(model)
    serve = serve_generation if options.task == "generate" else serve_pooling
    with torch.inference_mode():
        serve(options, model, tokenizer)


def common_parser(program: str) -> argparse.ArgumentParser:
    """The arguments that the MII worker takes too."""
    parser = argparse.ArgumentParser(prog=program, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("--name", required=True)
    for number in ("--port", "--context", "--concurrency"):
        parser.add_argument(number, type=int, required=True)
    parser.add_argument("--cache-tokens", type=int, default=0)
    parser.add_argument("--end-tokens", type=json.loads, default=[])
    parser.add_argument("--trust-remote-code", action="store_true")
    return parser


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = common_parser("transformers engine")
    parser.add_argument("--device", choices=("cpu", "cuda", "npu", "mps"), required=True)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--quantize", choices=("8bit", "4bit"))
    parser.add_argument("--task", choices=("generate", "embed", "rerank"), default="generate")
    parser.add_argument("--pooling", type=json.loads)
    parser.add_argument("--batch-tokens", type=int, default=0)
    parser.add_argument("--step-tokens", type=_positive, default=STEP_TOKENS)
    parser.add_argument("--most-allocated", type=_positive, help="bytes on each card")
    parser.add_argument("--threads", type=_positive)
    for switch in (
        "--serial",
        "--in-chunks",
        "--even-split",
        "--images",
        "--allow-image-urls",
        "--model-code",
    ):
        parser.add_argument(switch, action="store_true")
    return parser.parse_args(arguments)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
