"""Our patches to upstream's source, which README.md describes."""

from pathlib import Path

from launcher.backend import digest

PATCHES = sorted(Path(__file__).with_name("patches").glob("*.patch"))
# It is part of a build's folder name, so a changed patch gives a new build.
REVISION = digest([patch.read_text(encoding="utf-8") for patch in PATCHES])
