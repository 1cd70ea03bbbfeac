"""Asks vLLM the questions of vllm_kernel_checks.py, on each pretended card. Runs in its environment."""

import importlib

import vllm_on_a_card
from tiles import answer_on_each_card

vllm_on_a_card.prepare()
answer_on_each_card(vllm_on_a_card.pretend, lambda: importlib.import_module("vllm_kernel_checks"))
