"""Reads EAGLE-3 and DFlash drafters that are published as checkpoints. They have no tokenizer.

There are two layouts of config.json: a plain one, and that of the speculators library, which keeps the
layers' sizes under `transformer_layer_config`.
"""

import re
from collections.abc import Mapping
from typing import Any

from launcher.errors import StokerError
from launcher.models import file_selection
from launcher.models.config_values import as_list
from launcher.models.formats.weight_counts import read_weights
from launcher.models.model import DrafterFacts, DraftingMethod, Model
from launcher.models.model_files import ModelFiles
from launcher.models.shape import read_shape

METHODS: dict[str, DraftingMethod] = {"eagle3": "eagle3", "dflash": "dflash", "dflash2": "dflash"}
KIND_IN_A_CLASS = re.compile(r"(?i)dspark|peagle|eagle3|dflash|^eagle(?=[a-z])|medusa|mlpspeculator")
KINDS_BY_CLASS = {"MuseGlimmerAssistantModel": "dflash"}
MASK_EMBEDDING = "mask_embedding.pt"
DFLASH_BLOCK = 16  # if the config names none


def drafter_kind(config: Mapping[str, Any]) -> str | None:
    """The kind of drafter, in lower case. None if the config is that of a whole model."""
    if kind := config.get("speculators_model_type"):
        return str(kind)
    name = _architecture(config)
    if found := KIND_IN_A_CLASS.search(name):
        return found[0].lower()
    if "draft_vocab_size" in config and config.get("num_hidden_layers") == 1:
        return "eagle3"  # The first ones call themselves LlamaForCausalLM.
    return KINDS_BY_CLASS.get(name)


def read_drafter(source: ModelFiles, as_draft: bool) -> Model:
    config = source.read_json("config.json")
    kind = str(drafter_kind(config))
    if not as_draft:
        message = f"{source.name} is a drafter for speculative decoding, and cannot generate alone."
        fix = f"Serve the model that it was made for, with --draft {source.reference}"
        raise StokerError("architecture-unsupported", message, fix)
    if kind not in METHODS:
        message = f"{source.name} is a drafter of the kind {kind}, which Stoker does not plan for."
        raise StokerError(
            "draft-unsupported", message, "Give an EAGLE-3 or DFlash drafter, or a small model."
        )
    layers = config.get("transformer_layer_config") or config
    shape = read_shape(layers)
    format, names = file_selection.weight_files(source)
    files = {"config.json": str(source.find("config.json")), **names}
    for name in (file_selection.SAFETENSORS_INDEX, MASK_EMBEDDING):
        if found := source.find(name):
            files[name] = found
    facts = DrafterFacts(
        target_hidden=int(config.get("target_hidden_size") or shape.hidden),
        read_layers=_read_layers(config),
        target_layers=int(config.get("num_target_layers") or 0),
        tokens=_draft_tokens(config, METHODS[kind]),
    )
    return Model(
        source.origin(files),
        config,
        layers,
        str(layers.get("model_type") or "llama"),
        _architecture(config),
        shape,
        read_weights(source, format, names, layers),
        native=False,
        drafts_by=METHODS[kind],
        drafter_facts=facts,
    )


def _architecture(config: Mapping[str, Any]) -> str:
    return str(next(iter(as_list(config.get("architectures"))), None) or "")


def _read_layers(config: Mapping[str, Any]) -> tuple[int, ...]:
    """The model's layers whose inputs it reads. Empty if it leaves that to the engine."""
    for table in (config, config.get("eagle_config") or {}, config.get("dflash_config") or {}):
        if inputs := table.get("eagle_aux_hidden_state_layer_ids") or table.get("aux_hidden_state_layer_ids"):
            return tuple(map(int, inputs))
        if outputs := table.get("target_layer_ids"):
            return tuple(int(layer) + 1 for layer in outputs)
    return ()


def _draft_tokens(config: Mapping[str, Any], method: DraftingMethod) -> int:
    for proposal in as_list((config.get("speculators_config") or {}).get("proposal_methods")):
        if proposal and proposal.get("speculative_tokens"):
            return int(proposal["speculative_tokens"])
    if method != "dflash":
        return 0
    block = (config.get("dflash_config") or {}).get("block_size") or config.get("block_size")
    return int(block or DFLASH_BLOCK) - 1  # A block starts with the last real token.
