"""The coding agents that `serve launch` runs."""
