"""Drafters: small GGUF files that guess a model's next tokens from its hidden states."""

import re

from launcher.models.config_values import as_list
from launcher.models.drafters import HEADS_OF
from launcher.models.formats.gguf_header import Header
from launcher.models.model import DrafterFacts, DraftingMethod

METHODS: tuple[DraftingMethod, ...] = ("mtp", "dflash", "eagle3")  # best first
BLOCK = re.compile(r"blk\.(\d+)\.")


def drafting_method(header: Header) -> DraftingMethod | None:
    """How the file drafts. None if it is a model of its own."""
    if header.kind.startswith("eagle"):
        return "eagle3"
    if header.kind.startswith("dflash") or header.get("target_layers") is not None:
        return "dflash"
    if HEADS_OF.fullmatch(header.kind) or holds_only_heads(header):
        return "mtp"
    return None


def holds_only_heads(header: Header) -> bool:
    """Whether every block in the file is a prediction head. The heads are a model's last blocks."""
    blocks = header.get("block_count")
    heads = header.get("nextn_predict_layers")
    if not isinstance(blocks, int) or not isinstance(heads, int) or not 0 < heads <= blocks:
        return False
    numbers = [int(found[1]) for tensor in header.tensors if (found := BLOCK.match(tensor.name))]
    return min(numbers, default=0) >= blocks - heads


def read_drafter_facts(header: Header) -> DrafterFacts:
    method = drafting_method(header)
    if method is None:
        return DrafterFacts()
    key = "embedding_length"
    if HEADS_OF.fullmatch(header.kind):
        key = "embedding_length_out"
    elif method == "eagle3":
        key = "target_hidden_size"
    layers = tuple(layer for layer in as_list(header.get("target_layers")) if isinstance(layer, int))
    tokens = max(0, header.number("block_size") - 1) if method == "dflash" else 0
    return DrafterFacts(header.number(key), read_layers=layers, tokens=tokens)
