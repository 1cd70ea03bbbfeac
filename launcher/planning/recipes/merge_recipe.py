"""What merging an adapter changes, and what it costs."""

from collections.abc import Iterator

from launcher.backend import Change, ConversionCost, Setup
from launcher.models.model import Adapter, Model
from launcher.units import MIB, size
from launcher.workers.conversion import SHARD_BYTES

PROCESS = 600 * MIB  # Python, torch, transformers and peft
FLOAT32_COPIES = 5  # of the tensor that is being merged; DoRA takes the most


def merge_dtype(model: Model, setup: Setup) -> str:
    """The dtype of merged tensors: float32 if the engine runs in it, since 16 bits lose small updates."""
    return "float32" if setup.dtype == "float32" and not setup.quantize else model.weights.dtype


def merge_changes(model: Model, adapter: Adapter) -> Iterator[Change]:
    base = adapter.base
    merge = adapter.merge
    where = f"{base.name} at {base.revision[:12]}" if base.revision else str(base.folder)
    yield Change("adapter", adapter.method, f"merged into {where}", "so that every engine can serve it")
    if stored := adapter.base_weights.quantization:
        why = (
            f"the adapter is merged into its dequantised values, {size(model.weights.stored_bytes)}; "
            "--base takes the 16-bit original instead"
        )
        yield Change("base's quantization", stored.label, model.weights.dtype, why)
    if own := sorted(model.origin_by_file.keys() - set(adapter.base_files)):
        yield Change("files", "the base's", "the adapter's", ", ".join(own))
    if merge and merge.vocabulary:
        why = "the adapter's embedding has this size"
        yield Change("vocab_size", adapter.base_vocabulary, merge.vocabulary, why)
    if merge and merge.unties:
        why = "the adapter makes the output layer differ from the embedding"
        yield Change("tie_word_embeddings", True, False, why)


def merge_cost(model: Model, adapter: Adapter, dtype: str) -> ConversionCost:
    weights = model.weights
    changed = []
    if adapter.merge:
        changed = [adapter.merge.sizes[name] for name, s in adapter.merge.steps.items() if s.changes_values]
    widened = 0
    if dtype != weights.dtype:
        is_all_new = not adapter.merge or adapter.base_weights.quantization
        widened = weights.plain_values if is_all_new else sum(changed)
    in_hand = max(4 * FLOAT32_COPIES * max(changed, default=0), 4 * weights.largest_values)
    return ConversionCost(PROCESS + SHARD_BYTES + in_hand, weights.stored_bytes + 2 * widened)
