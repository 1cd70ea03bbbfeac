"""The repairs that a model needs, and the tools that make them."""
