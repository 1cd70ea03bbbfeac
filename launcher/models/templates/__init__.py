"""Renders a model's chat template, and learns from it how the model reasons."""
