"""Continuous batching: all running requests share each forward pass and one KV cache."""
