"""Asks lmdeploy the questions of lmdeploy_kernel_checks.py, on each pretended card. Runs in its environment."""

import importlib
import sys

import pretended_card
from tiles import answer_on_each_card

sys.modules["kernels"] = None  # It shows through from the environment that lends its torch.
importlib.import_module("transformers.modeling_utils")  # It must first see what is really installed.
importlib.import_module("transformers.processing_utils")
pretended_card.hollow_out_triton("3.6.0")
pretended_card.hollow_out("torchvision", "ray", "tilelang", "fla")
answer_on_each_card(
    lambda capability: pretended_card.pretend(capability, "12.8"),
    lambda: importlib.import_module("lmdeploy_kernel_checks"),
)
