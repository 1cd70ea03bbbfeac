"""Proves that a new environment's torch can compute on the device, and describes the environment."""

import importlib

from .describe import describe
from .messages import refuse, send


def main(arguments: list[str]) -> None:
    if arguments:
        import torch

        device = {"rocm": "cuda"}.get(arguments[0], arguments[0])
        try:
            if device == "npu":
                importlib.import_module("torch_npu")
            (torch.ones(2, device=device) * 2).sum().item()
        except Exception as error:
            message = f"torch {torch.__version__} cannot use the {arguments[0]} device: {error}"
            refuse("device-not-visible", message, "Run `serve doctor`.")
    send(result=describe())
