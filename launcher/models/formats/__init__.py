"""Reads weight files from their headers: safetensors, PyTorch pickles and GGUF."""
