"""Converting safetensors to GGUF, the only format that llama.cpp reads."""
