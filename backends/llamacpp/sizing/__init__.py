"""The memory that llama.cpp takes, and which device holds each layer."""
