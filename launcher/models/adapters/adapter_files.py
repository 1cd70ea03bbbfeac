"""Reads the files that peft saves, and refuses an adapter that cannot be merged."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from launcher.errors import StokerError
from launcher.models import file_selection
from launcher.models.formats.tensors import Tensor
from launcher.models.formats.weight_counts import read_index
from launcher.models.model_files import ModelFiles

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Each of these changes one module at a time.
METHODS = {
    "LORA": "LoRA",
    "IA3": "IA3",
    "LOHA": "LoHa",
    "LOKR": "LoKr",
    "OFT": "OFT",
    "TRAINABLE_TOKENS": "trainable tokens",
}
NOT_WEIGHT_CHANGES = re.compile(r"PROMPT|P_TUNING|PREFIX|CPT|CARTRIDGE|XLORA|POLY")
UNMERGEABLE_OPTIONS = {
    "alora_invocation_tokens": "acts only after certain tokens",
    "arrow_config": "chooses among several adapters for each token",
    "layer_replication": "repeats layers of its base",
}
OPTIONS_FOR_PEFT = ("target_parameters", "use_qalora", "use_bdlora", "megatron_config")
# They changed the base before training, from data or on a GPU, so that cannot be repeated here.
STARTS_FOR_PEFT = ("corda", "loftq", "lora_ga")
FROM_PEFT = "Stoker reads adapters that peft saved. Merge any other with the tool that trained it."
RETRAIN = "Run it with peft itself, or train a plain LoRA adapter."
MERGE_IT = "Merge it with peft's merge_and_unload, and serve the folder that save_pretrained writes."


@dataclass(frozen=True)
class AdapterFiles:
    source: ModelFiles
    config: Mapping[str, Any]
    weights: str  # the file's name
    tensors: list[Tensor] | None  # None until it is downloaded, if the store sends no parts of files

    @property
    def method(self) -> str:
        return "DoRA" if self.config.get("use_dora") else METHODS[self.config["peft_type"]]


def is_adapter(source: ModelFiles) -> bool:
    """Whether the files are an adapter's. A merged model often keeps an adapter's config, too."""
    return bool(source.find(CONFIG)) and not file_selection.has_other_weights(source)


def read_adapter_files(source: ModelFiles) -> AdapterFiles:
    config = source.read_json(CONFIG)
    config["peft_type"] = str(config.get("peft_type") or "").upper()
    if not (weights := next(filter(None, map(source.find, WEIGHTS)), None)):
        message = f"{source.name} has the config of a LoRA adapter or the like, and no {WEIGHTS[0]}."
        raise StokerError("weights-missing", message, f"Get the whole adapter again. {FROM_PEFT}")
    _require_mergeable(source, config)
    file_selection.has_tokenizer(source)  # Only to catch damage while the cache can still be distrusted.
    index = read_index(source, "safetensors" if weights.lower() == WEIGHTS[0] else "pickle", weights)
    if index and not (index.tensors and all(tensor.values for tensor in index.tensors)):
        fix = "Save it again. With DeepSpeed ZeRO-3 or FSDP, gather the weights first."
        raise StokerError("weights-corrupt", f"{source.name}: {weights} was saved without its values.", fix)
    return AdapterFiles(source, config, weights, index.tensors if index else None)


def _require_mergeable(source: ModelFiles, config: Mapping[str, Any]) -> None:
    def unsupported(what: str, fix: str) -> StokerError:
        return StokerError("adapter-unsupported", f"{source.name} {what}.", fix)

    if not (kind := config["peft_type"]):
        raise unsupported(f"has no peft_type in its {CONFIG}", FROM_PEFT)
    if NOT_WEIGHT_CHANGES.search(kind):
        raise unsupported(f"is a {kind} adapter, which changes no weights, so it cannot be merged", RETRAIN)
    if kind not in METHODS:
        raise unsupported(f"is a {kind} adapter, and Stoker merges {', '.join(METHODS.values())}", MERGE_IT)
    for option, what in UNMERGEABLE_OPTIONS.items():
        if config.get(option):
            raise unsupported(f"{what} ({option}), so it cannot be merged", RETRAIN)
    if used := next(filter(config.get, OPTIONS_FOR_PEFT), None):
        raise unsupported(f"uses {used}, which Stoker does not merge", MERGE_IT)
    if (start := config.get("init_lora_weights")) in STARTS_FOR_PEFT:
        fix = 'Give the changed base with --base, and set "init_lora_weights": true in a copy of the adapter.'
        raise unsupported(f"was trained on a base that {start} had changed", fix)
