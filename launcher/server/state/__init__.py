"""What a model keeps while it is unloaded: its saved conversations, or a sleeping engine."""
