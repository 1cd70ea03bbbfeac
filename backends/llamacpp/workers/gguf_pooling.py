"""Runs llama.cpp's converter for a model that embeds or reranks, and adds what that converter leaves out.

llama.cpp drops BERT's pooler and the dense layers of sentence-transformers, and takes every token for one of
the first text. The first two go into its classifier head. For the third, the embedding table gets a second
half, in which each token already has the second text's type; the gateway sends the ids that go with it.
"""

import argparse
import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoTokenizer

from .gguf_generator import converter_class, file_type, read_config, start, write

POOLING_TYPES = {"mean": "MEAN", "cls": "CLS", "lasttoken": "LAST"}
TYPES = "embeddings.token_type_embeddings.weight"
Named = tuple[str, Any]


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--tokenizer", type=Path)
    parser.add_argument("--facts", type=json.loads)
    parser.add_argument("--facts-key")
    given = start(parser, words)
    config = read_config(given.source)
    if given.facts["pooling"].get("scoring"):  # It is a language model, whatever head it was saved with.
        config["architectures"] = [config["architectures"][0].replace("SequenceClassification", "CausalLM")]
    base = converter_class(config, given.no_mtp)
    tokenizer = AutoTokenizer.from_pretrained(given.source, trust_remote_code=False)
    tokenizer.backend_tokenizer.save(str(given.tokenizer))
    with torch.inference_mode():
        converter = _extended(base, given.facts, tokenizer)(
            given.source,
            file_type(given.outtype),
            given.outfile,
            hparams=config,
            sentence_transformers_dense_modules=True,
        )
        converter.gguf_writer.add_string(given.facts_key, json.dumps(given.facts))
        if given.facts["pooling"].get("scoring") and (head := _own_head(given.source)):
            converter.gguf_writer.add_string("stoker.score_weights", json.dumps(head))
        write(converter, {})


def _own_head(folder: Path) -> list[list[float]]:
    """The weights of a classifier's one layer, for the gateway to apply. Empty if there is none."""
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as tensors:
            if "score.weight" in list(tensors.keys()):
                return list(tensors.get_tensor("score.weight").float().tolist())
    return []


def _extended(base: Any, facts: dict[str, Any], tokenizer: Any) -> Any:
    gguf = importlib.import_module("gguf")
    pooling = facts["pooling"]
    reranks = not pooling["modes"]
    dense = pooling["dense"] if base.model_arch == gguf.MODEL_ARCH.BERT else []  # Others have their own way.
    has_two_types = reranks and any(tokenizer.backend_tokenizer.encode("a", "a").type_ids)
    vocabulary = tokenizer.backend_tokenizer.get_vocab_size()

    class Converter(base):  # type: ignore[misc]
        model_arch = base.model_arch

        def _is_qwen3_reranker(self) -> bool:
            return False  # Upstream would add a head and a prompt, which are the gateway's part.

        @classmethod
        def filter_tensors(cls, item: Named) -> Any:
            name, load = item
            if name.removeprefix("bert.").startswith("pooler.dense.") and reranks:
                name = f"classifier.dense.{name.rpartition('.')[2]}"
            elif name.startswith(("classifier.", "pre_classifier.", "score.")) and not reranks:
                return None
            return super().filter_tensors((name, load))

        def generate_extra_tensors(self) -> Iterator[Named]:
            yield from super().generate_extra_tensors()
            yield from _as_head(self.dir_model, dense)

        def modify_tensors(self, values: Any, name: str, layer: int | None) -> Iterator[Named]:
            for new_name, new_values in super().modify_tensors(values, name, layer):
                is_doubled = has_two_types and new_name == "token_embd.weight"
                yield new_name, self._doubled(new_values) if is_doubled else new_values

        def _doubled(self, table: Any) -> Any:
            first = second = table[:vocabulary]
            if TYPES in self.model_tensors and "token_type_ids" in tokenizer.model_input_names:
                types = self.model_tensors[TYPES]().float()
                second = first + (types[1] - types[0])
            return torch.cat([first, second])

        def get_vocab_base(self) -> tuple[list[str], list[int], str]:
            tokens, kinds, splitter = super().get_vocab_base()
            if has_two_types:
                tokens = tokens[:vocabulary] + _placeholders(vocabulary)
                kinds = kinds[:vocabulary] + [gguf.TokenType.UNUSED] * vocabulary
            return tokens, kinds, splitter

        def set_vocab(self) -> None:
            try:
                super().set_vocab()
            except (NotImplementedError, FileNotFoundError):
                # The gateway tokenizes, so a tokenizer that llama.cpp does not know is no obstacle.
                writer = self.gguf_writer
                writer.add_tokenizer_model("bert")
                count = 2 * vocabulary if has_two_types else self.hparams["vocab_size"]
                writer.add_token_list(_placeholders(count))
                writer.add_token_type_count(self.hparams.get("type_vocab_size", 1))

        def set_gguf_parameters(self) -> None:
            super().set_gguf_parameters()
            writer = self.gguf_writer
            if base.model_arch == gguf.MODEL_ARCH.MODERN_BERT:  # Upstream takes this key for an RMS norm's.
                writer.add_layer_norm_eps(self.hparams["norm_eps"])
            mode = None if reranks else gguf.PoolingType[POOLING_TYPES[pooling["modes"][0]]]
            writer.add_pooling_type(gguf.PoolingType.RANK if reranks or dense else mode)
            if reranks or dense:  # /v1/embeddings then gives what the head does.
                outputs = dense[-1]["outputs"] if dense else 1
                writer.add_embedding_length_out(outputs)
                writer.add_classifier_output_labels([str(index) for index in range(outputs)])
            if dense:
                writer.add_classifier_pooling_type(mode)

    return Converter


def _placeholders(count: int) -> list[str]:
    return [f"[TOKEN{index}]" for index in range(count)]


def _as_head(folder: Path, layers: list[dict[str, Any]]) -> Iterator[Named]:
    """Fold dense layers into llama.cpp's classifier head: an optional square tanh layer, then a linear."""
    if not layers:
        return
    hidden = layers[0]["inputs"]
    weight, bias = torch.eye(hidden), torch.zeros(hidden)
    for layer in layers:
        path = folder / layer["folder"] / layer["weights"]
        is_pickle = path.suffix != ".safetensors"
        stored = torch.load(path, "cpu", weights_only=True) if is_pickle else load_file(path)
        own = stored["linear.weight"].float()
        weight, bias = own @ weight, own @ bias + stored.get("linear.bias", 0)
        if layer["activation"] == "Tanh":
            padding = torch.eye(hidden, layer["outputs"])
            yield "classifier.dense.weight", padding @ weight
            yield "classifier.dense.bias", padding @ bias
            weight, bias = padding.T.contiguous(), torch.zeros(layer["outputs"])
    yield "classifier.out_proj.weight", weight
    yield "classifier.out_proj.bias", bias
