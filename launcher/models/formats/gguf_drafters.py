"""Drafters: small GGUF files that guess a model's next tokens from its hidden states."""

import re
from typing import Literal

from launcher.models.config_values import as_list
from launcher.models.formats.gguf_header import Header
from launcher.models.model import Model

Method = Literal["mtp", "eagle3", "dflash"]

METHODS: tuple[Method, ...] = ("mtp", "dflash", "eagle3")  # best first
# An architecture that only holds the prediction heads of another one, such as gemma4-assistant.
HEADS_OF = re.compile(r"(?P<target>.+)[-_](assistant|mtp)")
BLOCK = re.compile(r"blk\.(\d+)\.")


def drafting_method(header: Header) -> Method | None:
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


def target_keys(header: Header) -> dict[str, int]:
    """What a drafter says about the model that it drafts for, as keys of its config. 0 is unstated."""
    key = "embedding_length"
    if HEADS_OF.fullmatch(header.kind):
        key = "embedding_length_out"
    elif drafting_method(header) == "eagle3":
        key = "target_hidden_size"
    read_layers = [layer for layer in as_list(header.get("target_layers")) if isinstance(layer, int)]
    return {"target_hidden_size": header.number(key), "last_target_layer": max(read_layers, default=0)}


def why_not_for(drafter: Model, model: Model) -> str | None:
    """What shows that the drafter was made for another model. None if nothing does."""
    hidden = drafter.config["target_hidden_size"]
    if hidden and hidden != model.shape.hidden:
        return f"it reads hidden states of {hidden} values, not {model.shape.hidden}"
    if drafter.config["last_target_layer"] > model.shape.layers:
        return f"it reads layer {drafter.config['last_target_layer']} of {model.shape.layers}"
    if drafter.shape.vocabulary != model.shape.vocabulary:
        return f"it has {drafter.shape.vocabulary} tokens, not {model.shape.vocabulary}"
    if drafter.drafts_by == "mtp" and model.weights.format == "gguf":
        named = HEADS_OF.fullmatch(drafter.architecture)
        target = named["target"] if named else drafter.architecture
        if target != model.architecture:
            return f"it has the heads of a {target} model, not of {model.architecture}"
    return None
