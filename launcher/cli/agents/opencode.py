"""opencode takes settings in a variable, and merges them over those of its files."""

import json
import os
from pathlib import Path
from typing import Any

from launcher.cli.agents.agent import Agent, AgentSetup, Endpoint
from launcher.errors import usage_error

PROVIDER = "stoker-launch"  # opencode would merge it with a provider of the same name in the user's settings.
VARIABLE = "OPENCODE_CONFIG_CONTENT"
BUILT_IN_AGENTS = ("build", "plan", "general", "explore", "title", "summary", "compaction")


def _set_up(endpoint: Endpoint, folder: Path) -> AgentSetup:
    model = f"{PROVIDER}/{endpoint.model}"
    limit = {"context": endpoint.context, "output": endpoint.reply_tokens}
    modalities = {"input": ["text", "image"] if endpoint.takes_images else ["text"], "output": ["text"]}
    provider = {
        "name": "Stoker",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{endpoint.url}/v1", "apiKey": endpoint.key, "timeout": False},
        "models": {endpoint.model: {"limit": limit, "tool_call": True, "modalities": modalities}},
    }
    settings = {
        "provider": {PROVIDER: provider},
        "enabled_providers": [PROVIDER],
        "model": model,
        "small_model": model,
        "agent": {name: {"model": model} for name in BUILT_IN_AGENTS},
    }
    return AgentSetup(variables={VARIABLE: json.dumps(_merged(_users_settings(), settings))})


def _users_settings() -> Any:
    try:
        return json.loads(os.environ.get(VARIABLE) or "{}")
    except ValueError as error:
        raise usage_error(f"{VARIABLE} is not plain JSON: {error}.", "Correct it, or unset it.") from error


def _merged(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {name: _merged(below.get(name), value) for name, value in above.items()}


OPENCODE = Agent("opencode", "npm install -g opencode-ai", 16384, 65536, _set_up)
