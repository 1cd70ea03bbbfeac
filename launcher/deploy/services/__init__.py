"""Service files for systemd and launchd."""
