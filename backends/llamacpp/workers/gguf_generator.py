"""Runs llama.cpp's converter for a model that generates, and adds what that converter leaves out."""

import argparse
import importlib
import json
import logging
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .config_spellings import add_spellings
from .packed_weights import adapt_scales

FILE_TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "bf16": "MOSTLY_BF16", "q8_0": "MOSTLY_Q8_0"}
NO_SINK = -1e4  # As a logit of attention it gets no weight, and it fits in 16 bits.
END_KEYS = tuple(f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--window", action="store_true")
    parser.add_argument("--rules", type=json.loads)
    given = start(parser, words)
    with torch.inference_mode():
        converter = open_converter(given.source, given.outfile, given.outtype, given.no_mtp, given.window)
        write(converter, given.rules)


def start(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Parse a worker's own options and those of every conversion, and put upstream's tree on the path."""
    for name in ("tree", "source", "outfile"):
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--outtype")
    parser.add_argument("--no-mtp", action="store_true")
    given = parser.parse_args(words)
    logging.basicConfig(level=logging.INFO)
    sys.path[:0] = [str(given.tree), str(given.tree / "gguf-py")]
    return given


def read_config(source: Path) -> Any:
    config = importlib.import_module("conversion").ModelBase.load_hparams(source, False)
    add_spellings(config.get("text_config") or config)
    return config


def converter_class(config: dict[str, Any], no_mtp: bool) -> Any:
    upstream = importlib.import_module("conversion")
    base = upstream.get_model_class(upstream.get_model_architecture(config, upstream.ModelType.TEXT))
    base.no_mtp = no_mtp and base.supports_mtp_export
    return base


def file_type(outtype: str) -> Any:
    return importlib.import_module("gguf").LlamaFileType[FILE_TYPES[outtype]]


def open_converter(
    source: Path, outfile: Path, outtype: str, no_mtp: bool, window: bool = False, eager: bool = False
) -> Any:
    """Upstream's converter for this model. Its source tree must be on the path."""
    config = read_config(source)
    base = converter_class(config, no_mtp)
    if window:
        base = with_window(base, importlib.import_module("gguf"))
    converter = base(source, file_type(outtype), outfile, hparams=config, eager=eager)
    converter = getattr(converter, "impl", converter)  # Mistral 3's class only chooses another.
    adapt_scales(converter)
    return converter


def write(converter: Any, rules: dict[str, Any]) -> None:
    """Write the file, with `rules["end_tokens"]` and `rules["sampling"]` in its header."""
    prepare_metadata = converter.prepare_metadata

    def with_additions(vocab_only: bool) -> None:
        prepare_metadata(vocab_only=vocab_only)
        _add_rope(converter.gguf_writer, converter.rope_parameters)
        _add_yarn_scale(converter.gguf_writer, converter.rope_parameters)
        _add_end_tokens(converter.gguf_writer, rules.get("end_tokens", []))
        _add_sampling(converter.gguf_writer, rules.get("sampling", {}))

    converter.prepare_metadata = with_additions
    converter.write()


def with_window(base: Any, gguf: Any) -> Any:
    """A Mistral as granite_swa, which is llama with a sliding window, attention sinks and multipliers."""

    class Converter(base):  # type: ignore[misc]
        model_arch = gguf.MODEL_ARCH.GRANITE_SWA

        def set_gguf_parameters(self) -> None:
            super().set_gguf_parameters()
            kinds = self.hparams.get("layer_types") or ["sliding_attention"] * self.block_count
            self.gguf_writer.add_sliding_window(self.hparams["sliding_window"])
            self.gguf_writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in kinds])
            self.gguf_writer.add_logit_scale(1.0)

        def generate_extra_tensors(self) -> Iterator[tuple[str, Any]]:
            yield from super().generate_extra_tensors()
            for layer in range(self.block_count):
                name = self.format_tensor_name(gguf.MODEL_TENSOR.ATTN_SINKS, layer)
                yield name, torch.full([self.hparams["num_attention_heads"]], NO_SINK)

    return Converter


def _add_rope(writer: Any, rope: dict[str, Any]) -> None:
    """Some of upstream's classes write no base or linear scale, though the engine would follow both."""
    header = writer.kv_data[0]
    if rope.get("rope_theta") and f"{writer.arch}.rope.freq_base" not in header:
        writer.add_rope_freq_base(rope["rope_theta"])
    if rope.get("rope_type") == "linear" and f"{writer.arch}.rope.scaling.type" not in header:
        writer.add_string(f"{writer.arch}.rope.scaling.type", "linear")
        writer.add_rope_scaling_factor(rope["factor"])


def _add_yarn_scale(writer: Any, rope: dict[str, Any]) -> None:
    """The engine scales attention by YaRN's usual factor. Add the ratio of the model's own to that."""
    rope = rope.get("full_attention", rope)
    if rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return
    known = (f"{writer.arch}.rope.scaling.{name}" for name in ("attn_factor", "yarn_log_multiplier"))
    if any(key in writer.kv_data[0] for key in known):
        return

    def scale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, rope["factor"]))

    own = rope.get("attention_factor")
    if own is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        own = scale(rope["mscale"]) / scale(rope["mscale_all_dim"])
    if own is not None and not math.isclose(own, scale(1), rel_tol=1e-4):
        writer.add_rope_scaling_attn_factors(own / scale(1))


def _add_end_tokens(writer: Any, ids: list[int]) -> None:
    """llama.cpp has a key for each of three end tokens. The whole list goes where Ollama keeps it."""
    header = writer.kv_data[0]
    stated = {header[key].value for key in END_KEYS if key in header}
    free_keys = [key for key in END_KEYS if key not in header]
    for key, id in zip(free_keys, (id for id in ids if id not in stated), strict=False):
        writer.add_uint32(key, id)
    if len(ids) > 1:
        writer.add_array("tokenizer.ggml.eos_token_ids", ids)


def _add_sampling(writer: Any, sampling: dict[str, float]) -> None:
    """Every value is stated, since llama.cpp has defaults of its own for those that are not."""
    for name, value in sampling.items():
        key = f"general.sampling.{name}"
        writer.remove_key(key)
        if name == "top_k":
            writer.add_int32(key, value)
        else:
            writer.add_float32(key, value)
