"""Getting a llama-server: the user's own, conda-forge's ready build, or our build from source."""
