"""Machines as TOML files; docs/profiles.md describes the format."""
