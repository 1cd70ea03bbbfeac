"""Parsers for reasoning and tool calls, for the gateway and the workers. Standard library only."""
