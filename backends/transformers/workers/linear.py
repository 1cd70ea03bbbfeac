"""Faster 16-bit linear layers on a CPU.

torch's own kernel is the quickest for a row or two, and several times too slow for many. For those, oneDNN is
used where the CPU has the instructions. Elsewhere the weights are widened to float32 a block at a time, and
the model stays at 16 bits.
"""

from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear

ROWS_WORTH_ONEDNN = 3
ROWS_WORTH_WIDENING = 6
BLOCK_VALUES = 1024**2


def speed_up_on_cpu(model: Any, dtype: Any) -> None:
    if dtype == torch.float32:
        return
    if multiplies_natively(dtype):
        # Without oneDNN, a recurrent layer's convolution is computed one channel at a time.
        if not any(isinstance(module, torch.nn.Conv1d) and module.groups > 1 for module in model.modules()):
            model.register_forward_pre_hook(_choose_kernel, with_kwargs=True)
            model.register_forward_hook(_restore_kernel, always_call=True)
        return
    layers = [module for module in model.modules() if type(module) is torch.nn.Linear]
    scratch = torch.empty(max([BLOCK_VALUES, *(layer.in_features for layer in layers)]))
    for layer in layers:
        layer.forward = partial(_multiply, layer.weight, layer.bias, scratch)


def multiplies_natively(dtype: Any) -> bool:
    check = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return bool(torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, check)())


def _choose_kernel(model: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    tokens = keywords.get("input_ids")
    torch.backends.mkldnn.enabled = tokens is None or tokens.numel() >= ROWS_WORTH_ONEDNN


def _restore_kernel(*_: Any) -> None:
    """Turn oneDNN on again. A vision encoder runs outside the model's forward pass, and needs it."""
    torch.backends.mkldnn.enabled = True


def _multiply(weight: Any, bias: Any, scratch: Any, inputs: Any) -> Any:
    *rows, width = inputs.shape
    if bias is None and inputs.numel() == width:  # `linear` reaches the same kernel through five operators.
        return torch.mv(weight, inputs.reshape(width)).view(*rows, -1)
    if inputs.numel() < ROWS_WORTH_WIDENING * width:
        return linear(inputs, weight, bias)
    columns = inputs.reshape(-1, width).float().T
    blocks = weight.split(len(scratch) // width)
    widened = (scratch[: block.numel()].view_as(block).copy_(block) for block in blocks)  # one at a time
    outputs = torch.cat([block @ columns for block in widened]).T
    if bias is not None:
        outputs += bias
    return outputs.to(inputs.dtype, memory_format=torch.contiguous_format).view(*rows, -1)
