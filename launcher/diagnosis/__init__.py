"""Name the root cause of a failure from any inference engine's log."""

from .matcher import Finding, diagnose, diagnose_text

__all__ = ["Finding", "diagnose", "diagnose_text"]
