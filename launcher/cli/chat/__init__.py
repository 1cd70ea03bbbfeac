"""The parts of `serve chat`."""
