"""Our server for transformers models. It runs in the environment of the engine."""
