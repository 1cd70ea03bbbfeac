"""The sanity check: an engine must do what any working model can, before it gets a client."""
