"""The requirements that an installed distribution declares in its extras."""

from functools import cache
from importlib.metadata import PackageNotFoundError, requires

from packaging.requirements import Requirement

from launcher.errors import StokerError
from launcher.units import Version, dotted


@cache
def pins_of(extra: str, python: Version, distribution: str = "stoker") -> tuple[str, ...]:
    """The extra's requirements for this Python, without their markers."""
    try:
        declared = [Requirement(line) for line in requires(distribution) or () if "extra" in line]
    except PackageNotFoundError:
        declared = []
    pins = []
    for requirement in declared:
        marker = requirement.marker
        requirement.marker = None
        if marker and marker.evaluate({"extra": extra, "python_version": dotted(python)}):
            pins.append(str(requirement))
    if not pins:
        message = f"No installed package called {distribution} has requirements in an extra {extra!r}."
        raise StokerError("install-failed", message, f"Install {distribution} again.")
    return tuple(pins)
