"""The transformers engine: our own decode loop around transformers' models."""
