"""Merges an adapter into one module with peft, in a dummy model, so the real one is never loaded."""

import copy
import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from .steps import AdaptedModule

# These choose modules, and name others that a model of one module does not have.
CHOICE_OF_MODULES = """
    task_type exclude_modules layers_to_transform layers_pattern modules_to_save trainable_token_indices
    ensure_weight_tying
""".split()
CONVOLUTIONS = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}


def read_config(stated: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """The config, and the options in use that this peft does not know."""
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[stated["peft_type"]]
    known = {field.name for field in fields(kind) if field.init}
    unknown = [key for key, value in stated.items() if value and key not in kind.__dataclass_fields__]
    return kind(**{key: stated[key] for key in known & stated.keys() - {*CHOICE_OF_MODULES}}), unknown


def merge_layer(config: Any, layer: AdaptedModule, adapter: Any, weight: Any, bias: Any) -> tuple[Any, Any]:
    """The merged weight and bias. The given ones may be changed in place."""
    module = _module(layer, weight, bias)
    model = module
    for name in reversed(layer.path.split(".")):
        model, inner = nn.Module(), model
        model.add_module(name, inner)
    config = copy.copy(config)
    if layer.tokens:
        config = peft.TrainableTokensConfig(token_indices=list(layer.tokens))
    config.target_modules = re.escape(layer.path)
    adapted = peft.get_peft_model(model, config)
    state = {f"base_model.model.{layer.path}.{key}": adapter[name] for key, name in layer.tensors.items()}
    outcome = peft.set_peft_model_state_dict(adapted, state)
    # peft itself would go on with the random values of a new adapter.
    trained = {name for name, parameter in adapted.named_parameters() if ".default" in name}
    unused = [*outcome.unexpected_keys, *(trained & set(outcome.missing_keys))]
    if unused:
        name = min(unused).partition(layer.path)[2][1:]
        raise ValueError(f"its config and its tensors disagree about {name}")
    adapted.merge_and_unload()
    if not torch.isfinite(module.weight.sum()):
        raise ValueError("the result has NaN or infinite values")
    return module.weight.data, None if bias is None else module.bias.data


def _module(layer: AdaptedModule, weight: Any, bias: Any) -> Any:
    rows, columns, *kernel = weight.shape
    with torch.device("meta"):
        if layer.kind == "embedding":
            module = nn.Embedding(rows, columns)
        elif layer.kind == "transposed":
            module = Conv1D(columns, rows)
        elif kernel:
            module = CONVOLUTIONS[weight.dim()](columns, rows, kernel)
        else:
            module = nn.Linear(columns, rows)
    module.weight = nn.Parameter(weight, requires_grad=False)
    if layer.kind != "embedding":
        module.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
    return module
