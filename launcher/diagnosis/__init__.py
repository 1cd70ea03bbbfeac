"""Name the root cause of a failure from any inference engine's log."""

from .matcher import Finding, diagnose, diagnose_text
from .tracebacks import fatal_exception

__all__ = ["Finding", "diagnose", "diagnose_text", "fatal_exception"]
