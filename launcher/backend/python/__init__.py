"""Python environments for engines: finding the ones that exist, and making new ones with uv."""
