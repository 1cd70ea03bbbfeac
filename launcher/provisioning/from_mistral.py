"""Writes a model in Mistral's own formats as the files that transformers and the other engines read."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from launcher.errors import StokerError
from launcher.files import write_json
from launcher.models.file_selection import SAFETENSORS_INDEX
from launcher.models.formats.mistral_tokenizer import NAMED_TOKENS, TEKKEN, Vocabulary, read_vocabulary
from launcher.models.formats.tensors import Tensor, list_tensors
from launcher.models.model import Model
from launcher.units import MIB

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
# CLIP's, with which all of Mistral's image encoders were trained.
IMAGE_MEAN = (0.48145466, 0.4578275, 0.40821073)
IMAGE_STD = (0.26862954, 0.26130258, 0.27577711)
TENSOR_NAME = re.compile(r"(?P<layer>layers\.\d+\.)?(?P<part>.+)\.weight")
PARTS = {
    "tok_embeddings": "embed_tokens",
    "norm": "norm",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}
ROTATED = (".wq.weight", ".wk.weight")


def write_tokenizer(model: Model, folder: Path) -> None:
    """Write tokenizer.json, and the settings that the model lacks, into a folder of links to its files."""
    assert model.mistral_tokenizer is not None
    own = folder / model.mistral_tokenizer
    vocabulary = read_vocabulary(own)
    _as_tokenizer(vocabulary).save(str(folder / "tokenizer.json"))
    if own.name != TEKKEN and not (folder / "tokenizer.model").exists():
        (folder / "tokenizer.model").symlink_to(own.resolve())  # GGUF needs SentencePiece's scores.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": True, **NAMED_TOKENS}
    write_json(folder / "tokenizer_config.json", settings | {"clean_up_tokenization_spaces": False})
    has_processor = any((folder / f"{kind}_config.json").exists() for kind in ("preprocessor", "processor"))
    if model.vision and not has_processor:
        _write_processor(model.config, folder)


def _as_tokenizer(vocabulary: Vocabulary) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    ids = {token: id for id, token in enumerate(vocabulary.tokens)}
    merges = list(vocabulary.merges())
    tokenizer: Any
    if vocabulary.pattern:
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
        into_words = pre_tokenizers.Split(Regex(vocabulary.pattern), "isolated")
        into_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([into_words, into_bytes])
        tokenizer.decoder = decoders.ByteLevel()
    else:
        unknown = NAMED_TOKENS["unk_token"]
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        # Mistral encodes each text between two special tokens apart, so each begins with a space.
        spaces = [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        tokenizer.normalizer = normalizers.Sequence(spaces)
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.add_special_tokens(list(vocabulary.special.values()))
    start = NAMED_TOKENS["bos_token"]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{start} $A", pair=f"{start} $A {start}:1 $B:1", special_tokens=[(start, ids[start])]
    )
    return tokenizer


def _write_processor(config: Mapping[str, Any], folder: Path) -> None:
    encoder = config.get("vision_config") or {}
    patch = encoder.get("patch_size", 16)
    images = {
        "image_processor_type": "PixtralImageProcessor",
        "size": {"longest_edge": encoder.get("image_size", 1024)},
        "patch_size": {"height": patch, "width": patch},
        "image_mean": IMAGE_MEAN,
        "image_std": IMAGE_STD,
    }
    tokens = {"patch_size": patch, "spatial_merge_size": config.get("spatial_merge_size", 1)}
    write_json(folder / "preprocessor_config.json", {"processor_class": "PixtralProcessor", **images})
    write_json(folder / "processor_config.json", {"processor_class": "PixtralProcessor", **tokens})


def write_weights(model: Model, folder: Path) -> Iterator[int]:
    """Copy the weights under transformers' names, and yield the bytes of each write. No value changes."""
    weight_map: dict[str, str] = {}
    total = len(model.weights.files)
    for number, name in enumerate(model.weights.files, 1):
        shard = f"model-{number:05}-of-{total:05}.safetensors"
        original = model.origin.folder / model.origin.files[name]
        tensors = {_renamed(tensor.name): tensor for tensor in list_tensors(original)}
        with open(original, "rb") as source, open(folder / shard, "wb") as out:
            out.write(_header(tensors))
            for tensor in tensors.values():
                source.seek(tensor.offset)
                row = tensor.stored_bytes // tensor.shape[0]
                is_rotated = tensor.name.endswith(ROTATED)
                step = model.shape.head_size * row if is_rotated else 16 * MIB
                for start in range(0, tensor.stored_bytes, step):
                    data = source.read(min(step, tensor.stored_bytes - start))
                    yield out.write(_in_halves(data, row) if is_rotated else data)
        weight_map |= dict.fromkeys(tensors, shard)
    index = {"metadata": {"total_size": model.weights.stored_bytes}, "weight_map": weight_map}
    write_json(folder / SAFETENSORS_INDEX, index)
    write_json(folder / "config.json", model.config)


def _renamed(name: str) -> str:
    if name == "output.weight":
        return "lm_head.weight"
    found = TENSOR_NAME.fullmatch(name)
    if not found or found["part"] not in PARTS:
        raise StokerError("conversion-failed", f"The tensor {name} is not one of a Mistral model's.")
    return f"model.{found['layer'] or ''}{PARTS[found['part']]}.weight"


def _in_halves(head: bytes, row_bytes: int) -> bytes:
    """Reorder one head's rows. Mistral rotates neighbouring values together, and transformers the halves."""
    rows = [head[start : start + row_bytes] for start in range(0, len(head), row_bytes)]
    return b"".join(rows[0::2] + rows[1::2])


def _header(tensors: Mapping[str, Tensor]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        offsets = [end, end + tensor.stored_bytes]
        entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
        end += tensor.stored_bytes
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
