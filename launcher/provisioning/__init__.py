"""Puts what a plan needs on the disk: installs, downloads and prepared copies."""
