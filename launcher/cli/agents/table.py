"""The agents, by the name of their program."""

from launcher.cli.agents.aider import AIDER
from launcher.cli.agents.claude import CLAUDE
from launcher.cli.agents.codex import CODEX
from launcher.cli.agents.opencode import OPENCODE

AGENTS = {"codex": CODEX, "claude": CLAUDE, "opencode": OPENCODE, "aider": AIDER}
