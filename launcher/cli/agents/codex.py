"""Codex takes any key of its settings on the command line, where it wins over files and profiles."""

import json
from pathlib import Path

from launcher.cli.agents.agent import TIMEOUT_SECONDS, Agent, AgentSetup, Endpoint

PROVIDER = "stoker-launch"  # Codex would merge it with a provider of the same name in the user's settings.
KEY_VARIABLE = "STOKER_API_KEY"
EARLIEST_COMPACTION = 14336  # tokens; its own prompt takes most of them


def _set_up(endpoint: Endpoint, folder: Path) -> AgentSetup:
    provider = f"model_providers.{PROVIDER}"
    settings = {
        "model_provider": PROVIDER,
        f"{provider}.name": "Stoker",
        f"{provider}.base_url": f"{endpoint.url}/v1",
        f"{provider}.env_key": KEY_VARIABLE,
        f"{provider}.stream_idle_timeout_ms": TIMEOUT_SECONDS * 1000,
        "model": endpoint.model,
        "review_model": endpoint.model,
        "model_context_window": endpoint.context,
        "model_auto_compact_token_limit": max(
            endpoint.context - 2 * endpoint.reply_tokens, EARLIEST_COMPACTION
        ),
    }
    arguments = []
    for name, value in settings.items():
        arguments += ["-c", f"{name}={json.dumps(value, ensure_ascii=False)}"]  # This JSON is also TOML.
    return AgentSetup(arguments, {KEY_VARIABLE: endpoint.key})


CODEX = Agent("Codex", "npm install -g @openai/codex", 16384, 65536, _set_up)
