"""The former place of `gather_with_own_settings`."""

from launcher.facts.gather import gather_with_own_settings

__all__ = ["gather_with_own_settings"]
