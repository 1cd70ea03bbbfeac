"""Turns PyTorch pickles into safetensors."""

SHARD_BYTES = 256 * 1024**2
