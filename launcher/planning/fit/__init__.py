"""Fits a job into memory: precision, device split, cache size and speculative decoding."""
