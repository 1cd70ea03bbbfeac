"""Turns a model's output into an embedding for each text or a score for each pair, in float32."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

Head = Callable[[Any, Any], Any]  # from the output and a mask of the tokens to pool: a row for each input


def score_head(pooling: Mapping[str, Any]) -> Head:
    activation = getattr(torch.nn, pooling["activation"])()
    return lambda output, _: activation(output.logits.float())


def vector_head(pooling: Mapping[str, Any], folder: Path, device: Any) -> Head:
    dense = torch.nn.Sequential(*(_load_dense(layer, folder) for layer in pooling["dense"])).to(device)

    def head(output: Any, mask: Any) -> Any:
        states = output[0].to(device)
        vectors = dense(torch.cat([_pool(mode, states, mask).float() for mode in pooling["modes"]], dim=1))
        if pooling["normalize"]:
            vectors = torch.nn.functional.normalize(vectors)
        return vectors[:, : pooling["dimensions"]]

    return head


def _pool(mode: str, states: Any, mask: Any) -> Any:
    positions = torch.arange(1, mask.shape[1] + 1, device=mask.device) * mask
    if mode in ("cls", "lasttoken"):
        chosen = mask.int().argmax(1) if mode == "cls" else positions.argmax(1)
        return states[torch.arange(len(states), device=mask.device), chosen]
    if mode == "max":
        return states.masked_fill(~mask[..., None], -torch.inf).amax(1)
    weights = (positions if mode == "weightedmean" else mask).float()
    total = weights.sum(1, keepdim=True)
    summed = torch.bmm(weights[:, None], states.float())[:, 0]
    return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _load_dense(layer: Mapping[str, Any], folder: Path) -> Any:
    file = folder / layer["folder"] / layer["weights"]
    is_pickle = file.suffix != ".safetensors"
    tensors = torch.load(file, map_location="cpu", weights_only=True) if is_pickle else load_file(file)
    linear = torch.nn.Linear(layer["inputs"], layer["outputs"], bias="linear.bias" in tensors)
    linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in tensors.items()})
    return torch.nn.Sequential(linear, getattr(torch.nn, layer["activation"])())
