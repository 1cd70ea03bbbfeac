"""Describes the model that merging an adapter into its base will give, before either is downloaded."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from launcher.config import Task
from launcher.errors import StokerError
from launcher.files import digest
from launcher.models import file_selection
from launcher.models.adapters.adapter_files import CONFIG, MERGE_IT, AdapterFiles, is_adapter
from launcher.models.adapters.overlay import Overlay, template_in_config
from launcher.models.adapters.tensor_pairs import Mismatch, TensorMatcher
from launcher.models.formats.transformers_files import base_model_in_card, read_pretrained
from launcher.models.formats.weight_counts import read_index
from launcher.models.model import Adapter, ChatTemplate, Model, Weights
from launcher.models.model_files import ModelFiles
from launcher.models.shape import TEXT_CONFIGS, text_config
from launcher.workers.merging.steps import Merge

HEADS = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification", "QUESTION_ANS": "Answering"}
SENTENCEPIECE = "tokenizer.model"


def read_merged(adapter: AdapterFiles, base: ModelFiles, task: Task | None) -> tuple[Model, ModelFiles]:
    """The merged model, and the overlay of files that it is read from."""
    _require_whole_model(base)
    overlay = Overlay(adapter.source, base)
    model = read_pretrained(overlay, task)
    _require_plain_weights(adapter, base, model)
    task_type = str(adapter.config.get("task_type"))
    if task_type in HEADS and not model.architecture.endswith(HEADS[task_type]):
        message = f"{adapter.source.name} adds a head for {task_type}, which {base.name} lacks."
        raise StokerError("adapter-unsupported", message, MERGE_IT)
    merge = _match(adapter, base, model)
    files = model.origin.files
    own = {name: actual for name, actual in files.items() if overlay.owners[actual] is adapter.source}
    kept = {name: actual for name, actual in files.items() if name not in own}
    if not (merge and merge.vocabulary) and SENTENCEPIECE not in own and (found := base.find(SENTENCEPIECE)):
        kept[SENTENCEPIECE] = found  # transformers 5 does not save it, and a conversion to GGUF may need it.
    # With its own tokenizer too, so that a store's cache holds a whole model.
    base_origin = base.origin(file_selection.supporting_files(base, kept) | kept)
    described = {CONFIG: str(adapter.source.find(CONFIG)), adapter.weights.lower(): adapter.weights}
    origin = adapter.source.origin(own | described)
    config = _merged_config(model.config, merge)
    merged = replace(
        model,
        origin=replace(origin, identity=digest(origin.identity, base_origin.identity)),
        config=config,
        text_config=text_config(config),
        shape=replace(model.shape, vocabulary=(merge and merge.vocabulary) or model.shape.vocabulary),
        weights=_merged_weights(model.weights, merge),
        adapter=Adapter(
            adapter.method,
            adapter.config,
            adapter.weights,
            base_origin,
            model.weights,
            model.shape.vocabulary,
            tuple(kept),
            merge,
        ),
    )
    return merged.with_template(_settled_template(merged, base, overlay)), overlay


def _require_whole_model(base: ModelFiles) -> None:
    fix = "Give --base the model that the adapter was trained on, with safetensors or PyTorch weights."
    if is_adapter(base):
        fix = f"Merge that first, with `serve prepare {base.reference} --out DIR`, and give --base DIR."
        raise StokerError("base-mismatch", f"{base.name} is an adapter itself.", fix)
    if not base.find("config.json"):
        raise StokerError("base-mismatch", f"{base.name} has no config.json: peft cannot merge into it.", fix)


def _require_plain_weights(adapter: AdapterFiles, base: ModelFiles, model: Model) -> None:
    """Refuse a quantised base, unless it is bitsandbytes', which the merge dequantises."""
    stored = model.weights.quantization
    if not stored or (stored.method == "bitsandbytes" and not stored.legacy):
        return
    original = base_model_in_card(base) or "MODEL"
    message = f"{base.name} is quantised ({stored.label}), in a way that nothing can be merged into."
    fix = f"Give the 16-bit model that it was made from: serve {adapter.source.reference} --base {original}"
    raise StokerError("base-mismatch", message, fix)


def _match(adapter: AdapterFiles, base: ModelFiles, model: Model) -> Merge | None:
    """Pair the adapter's tensors with the base's. None if the store sends no parts of files."""
    if adapter.tensors is None:
        return None
    names = [model.origin.files[name] for name in model.weights.files]
    with ThreadPoolExecutor(8) as pool:
        indexes = list(takewhile(bool, pool.map(partial(read_index, base, model.weights.format), names)))
    if len(indexes) < len(names):
        return None
    tensors = [tensor for index in filter(None, indexes) for tensor in index.tensors]
    try:
        return TensorMatcher(adapter.config, tensors, model).match(adapter.tensors)
    except Mismatch as why:
        stated = adapter.config.get("base_model_name_or_path")
        trained_on = f", which it calls {stated}" if stated and stated != base.reference else ""
        fix = f"Give --base the model that it was trained on{trained_on}."
        message = f"{adapter.source.name} does not fit {base.name}: {why}."
        raise StokerError("base-mismatch", message, fix) from None


def _merged_config(config: Mapping[str, Any], merge: Merge | None) -> dict[str, Any]:
    merged = deepcopy(dict(config))
    for table in (merged, *(merged[key] for key in TEXT_CONFIGS if isinstance(merged.get(key), dict))):
        table.pop("quantization_config", None)
        if merge and merge.has_own_output:
            table["tie_word_embeddings"] = False
        if merge and merge.vocabulary:
            is_text = table is not merged or text_config(config) is config
            sizes = [key for key in ("vocab_size", "padded_vocab_size") if key in table]
            table.update(dict.fromkeys(sizes or (["vocab_size"] if is_text else []), merge.vocabulary))
    return merged


def _merged_weights(stored: Weights, merge: Merge | None) -> Weights:
    added = merge.added_values if merge else 0
    unpacked = stored.parameters - stored.plain_values if stored.quantization else 0
    packed = stored.packed_bytes if stored.quantization else 0
    width = 4 if stored.dtype == "float32" else 2
    return replace(
        stored,
        stored_bytes=stored.stored_bytes - packed + width * (unpacked + added),
        parameters=stored.parameters + added,
        plain_values=stored.plain_values + unpacked + added,
        packed_bytes=stored.packed_bytes - packed,
        linear_values=stored.linear_values + unpacked,
        largest_values=max(merge.sizes.values()) if merge else stored.largest_values,
        quantization=None,
        estimated=stored.estimated or not merge,
        has_output_layer=stored.has_output_layer or bool(merge and merge.unties),
    )


def _settled_template(model: Model, base: ModelFiles, overlay: Overlay) -> ChatTemplate | None:
    """Choose a chat template, where the adapter's and the base's files give none, or two."""
    if model.task != "generate":
        return None
    if not model.chat_template and isinstance(hidden := template_in_config(base), str):
        return ChatTemplate("the base's", hidden, (), "the adapter's tokenizer has none")
    file = overlay.find("chat_template.jinja")
    if file and overlay.owners[file] is not base and template_in_config(overlay):
        why = "tokenizer_config.json has another"
        return ChatTemplate("the adapter's", model.chat_template or "", (), why)
    return None
