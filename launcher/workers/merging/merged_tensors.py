"""Makes the merged model's tensors one after another, and writes them as shards."""

import gc
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..conversion.convert_pickles import load_pickle
from ..conversion.shards import ShardWriter
from ..messages import refuse, send
from .peft_module import merge_layer, read_config
from .steps import AdaptedModule, Step
from .tensor_reader import TensorReader

FIX = "Check that it loads with peft's PeftModel.from_pretrained, and save it again."


def merge(
    base: list[str], adapter: str, config: dict[str, Any], steps: dict[str, Any], dtype: str, out: str
) -> None:
    """Write the merged model to `out`. Changed tensors get `dtype`; the others are copied exactly."""
    warnings.simplefilter("ignore")  # peft's are about the model of one module that it is given.
    torch.set_grad_enabled(False)
    original = TensorReader(map(Path, base))
    path = Path(adapter)
    trained = TensorReader([path]) if path.suffix.lower() == ".safetensors" else load_pickle(path)
    parsed = {name: _parse(step) for name, step in steps.items()}
    writer = ShardWriter(Path(out))
    for name, tensor, has_changed in _tensors(parsed, original, trained, config):
        is_new = has_changed or original.is_packed(parsed[name].source)
        if is_new and tensor.is_floating_point():
            tensor = tensor.to(getattr(torch, dtype))  # This frees the float32 one before the next is made.
        writer.add(name, tensor)
        send(advance=1)
    writer.close()


def _parse(step: dict[str, Any]) -> Step:
    return Step(**{**step, "layer": step["layer"] and AdaptedModule(**step["layer"])})


def _tensors(
    steps: Mapping[str, Step], base: Any, adapter: Any, stated: Mapping[str, Any]
) -> Iterator[tuple[str, Any, bool]]:
    """Yield each tensor of the merged model: its name, its values, and whether they have changed."""

    def start(step: Step) -> Any:
        return _with_rows((adapter if step.is_saved else base)[step.source], step.rows)

    try:
        config, unknown = read_config(stated)
    except (TypeError, ValueError) as error:
        refuse("config-invalid", f"peft does not accept adapter_config.json: {error}", FIX)
    if unknown:
        send(warning=f"This peft merges without {', '.join(unknown)}, which it does not know.")
    biases = {name: name.removesuffix("weight") + "bias" for name, step in steps.items() if step.layer}
    with_their_weights = set(biases.values())
    for name, step in steps.items():
        if not step.layer:
            if name not in with_their_weights:
                yield name, start(step), step.changes_values
            continue
        bias = start(steps[biases[name]]).float() if biases[name] in steps else None
        try:
            weight, bias = merge_layer(config, step.layer, adapter, start(step).float(), bias)
        except (RuntimeError, ValueError, TypeError, LookupError) as error:
            if "allocate memory" in str(error):
                raise
            why = " ".join(str(error).split())[:400].rstrip(".")
            refuse("merge-failed", f"The adapter cannot be merged into {name}: {why}.", FIX)
        gc.collect()  # peft's wrappers refer to each other, and hold the float32 weight.
        yield name, weight, True
        if bias is not None:
            yield biases[name], bias, True
        del weight


def _with_rows(tensor: Any, rows: int | None) -> Any:
    """Resize to `rows`. A new row is the mean of the others, which keeps the other tokens' odds."""
    if rows is None or rows <= len(tensor):
        return tensor[:rows] if rows else tensor
    mean = tensor.mean(0, keepdim=True, dtype=torch.float32).to(tensor.dtype)
    return torch.cat([tensor, mean.expand(rows - len(tensor), *tensor.shape[1:])])
