"""Merges a PEFT adapter into the weights of its base."""
