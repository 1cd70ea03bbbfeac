"""Reads all that planning needs from the disk and the network."""
