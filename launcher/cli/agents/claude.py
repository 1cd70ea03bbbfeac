"""Claude Code reads variables, but those in its settings files win over the real ones."""

import json
from pathlib import Path

from launcher.cli.agents.agent import TIMEOUT_SECONDS, Agent, AgentSetup, Endpoint

MODEL_VARIABLES = (
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_SMALL_FAST_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
)
TIMEOUT_VARIABLES = ("API_TIMEOUT_MS", "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS")
# Each of these would lead to another service, or send one of the user's credentials to ours.
CLEARED_VARIABLES = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_CUSTOM_HEADERS",
    "ANTHROPIC_UNIX_SOCKET",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_GATEWAY",
    "CLAUDE_CODE_USE_MANTLE",
    "CLAUDE_CODE_USE_VERTEX",
)
# It compacts 13,000 tokens before the end. In a shorter context, that would be after nearly every step.
LEAST_FOR_AUTO_COMPACT = 40960


def _set_up(endpoint: Endpoint, folder: Path) -> AgentSetup:
    variables = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.key,
        **dict.fromkeys(MODEL_VARIABLES, endpoint.model),
        **dict.fromkeys(TIMEOUT_VARIABLES, str(TIMEOUT_SECONDS * 1000)),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.reply_tokens),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    note = None
    if endpoint.context < LEAST_FOR_AUTO_COMPACT:
        variables["DISABLE_AUTO_COMPACT"] = "1"
        note = (
            f"Run /compact when the context fills. It is automatic from --context {LEAST_FOR_AUTO_COMPACT}."
        )
    # This file wins over the user's files, unless the user gives --settings too.
    file = folder / "settings.json"
    env = {**variables, **dict.fromkeys(CLEARED_VARIABLES, "")}
    file.write_text(json.dumps({"model": endpoint.model, "apiKeyHelper": "", "env": env}))
    # With this, no file can change the address or the key.
    managed = {"CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1"}
    return AgentSetup(
        ["--settings", str(file)], {**variables, **managed, **dict.fromkeys(CLEARED_VARIABLES)}, note
    )


CLAUDE = Agent("Claude Code", "npm install -g @anthropic-ai/claude-code", 24576, 65536, _set_up)
