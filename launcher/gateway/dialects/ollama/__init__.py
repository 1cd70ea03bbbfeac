"""Ollama's API."""

from launcher.gateway.dialects.ollama import embed, generate, manage, models

DIALECTS = (generate.DIALECT, embed.DIALECT, models.DIALECT, manage.DIALECT)
