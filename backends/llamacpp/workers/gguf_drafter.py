"""Runs llama.cpp's converter for an EAGLE-3 or DFlash drafter.

Upstream copies the drafted model's tokenizer, of which the engine uses only the size and the mask token.
Numbered tokens stand in for it here, so that the model may be a GGUF file.
"""

import argparse
import importlib
from pathlib import Path
from typing import Any

import torch

from .gguf_generator import file_type, start


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--target", type=Path)
    given = start(parser, words)
    upstream = importlib.import_module("conversion")
    config = upstream.ModelBase.load_hparams(given.source, False)
    base = upstream.get_model_class(config["architectures"][0])
    with torch.inference_mode():
        converter = base(given.source, file_type(given.outtype), given.outfile, target_model_dir=given.target)
        converter.set_vocab = lambda: _add_numbered_tokens(converter.gguf_writer, config)
        converter.write()


def _add_numbered_tokens(writer: Any, config: dict[str, Any]) -> None:
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"[PAD{id}]" for id in range(config["vocab_size"])])
    mask = config.get("dflash_config", {}).get("mask_token_id")
    if mask is not None:
        writer.add_mask_token_id(mask)
