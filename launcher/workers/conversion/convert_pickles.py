"""The conversion worker: pickles in, safetensors out."""

import argparse
import gc
import os
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

from ..messages import refuse, send
from . import layout

INPUT_EMBEDDING = re.compile(r"(embed_tokens|wte|word_embeddings|tok_embeddings)\.weight$")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--dequantize", action="store_true")
    parser.add_argument("files", type=Path, nargs="+")
    options = parser.parse_args(arguments)
    gc.disable()  # It would spend a fifth of torch's import time looking for garbage.
    try:
        send(result=convert(options.files, options.out, options.dequantize))
    except layout.NotUnderstood as error:
        refuse("weights-non-tensor", str(error), layout.NOT_UNDERSTOOD_FIX)
    os._exit(0)


def convert(files: list[Path], out: Path, dequantize: bool) -> dict[str, Any]:
    import torch

    from . import four_bit
    from .shards import ShardWriter

    convert_4bit = four_bit.dequantize if dequantize else four_bit.translate
    writer = ShardWriter(out)
    left_out: list[str] = []
    unquantized: list[str] = []
    embedding = output = None
    for file in files:
        contents = layout.classify(load_pickle(file), torch.is_tensor)
        left_out += contents.training_state
        for name, tensor in contents.tensors.items():
            writer.add(name, tensor)
            send(advance=tensor.numel() * tensor.element_size())
            if INPUT_EMBEDDING.search(name):
                embedding = tensor
            elif name.endswith("lm_head.weight"):
                output = tensor
            elif tensor.dim() == 2 and name.endswith(".weight"):
                unquantized.append(name.removesuffix(".weight"))
        for name, weight in contents.quantized.items():
            four_bit.check(name, weight)
            for key, tensor in convert_4bit(name, weight).items():
                writer.add(key, tensor)
            send(advance=weight.packed.numel())
    writer.close()
    untied = embedding is not None and output is not None and not torch.equal(embedding, output)
    return {"left_out": left_out, "untied": untied, "unquantized": unquantized}


def load_pickle(file: Path) -> Any:
    import torch

    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL ([\w.]+)", str(error))
        name = found[1] if found else "an unknown object"
        refuse("weights-non-tensor", *layout.needs_code(file.name, name))
