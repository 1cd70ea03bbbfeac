"""Runs llama.cpp's converter for an EAGLE-3 or DFlash drafter.

Upstream copies the drafted model's tokenizer, of which the engine uses only the size and the mask token.
Numbered tokens stand in for it here, so that the model may be a GGUF file.
"""

import argparse
import importlib
import logging
import sys
from pathlib import Path
from typing import Any

import torch

from .gguf_generator import FILE_TYPES


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser()
    for name in ("tree", "source", "target", "outfile"):
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--outtype")
    parser.add_argument("--no-mtp", action="store_true")
    given = parser.parse_args(words)
    logging.basicConfig(level=logging.INFO)
    sys.path[:0] = [str(given.tree), str(given.tree / "gguf-py")]
    upstream = importlib.import_module("conversion")
    file_type = importlib.import_module("gguf").LlamaFileType[FILE_TYPES[given.outtype]]
    config = upstream.ModelBase.load_hparams(given.source, False)
    base = upstream.get_model_class(config["architectures"][0])
    with torch.inference_mode():
        converter = base(given.source, file_type, given.outfile, target_model_dir=given.target)
        converter.set_vocab = lambda: _add_numbered_tokens(converter.gguf_writer, config)
        converter.write()


def _add_numbered_tokens(writer: Any, config: dict[str, Any]) -> None:
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"[PAD{id}]" for id in range(config["vocab_size"])])
    mask = config.get("dflash_config", {}).get("mask_token_id")
    if mask is not None:
        writer.add_mask_token_id(mask)
