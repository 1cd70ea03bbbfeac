"""aider lets a `.env` file replace any variable, so its address and key go into a file of model settings."""

import json
from pathlib import Path

from launcher.cli.agents.agent import TIMEOUT_SECONDS, Agent, AgentSetup, Endpoint
from launcher.flags import options


def _set_up(endpoint: Endpoint, folder: Path) -> AgentSetup:
    model = f"openai/{endpoint.model}"
    url = f"{endpoint.url}/v1"
    # This name applies to every model, and keeps the edit format that aider knows to suit ours.
    for_every_model = {
        "name": "aider/extra_params",
        "extra_params": {"api_base": url, "api_key": endpoint.key},
    }
    settings_file = folder / "model-settings.yml"
    settings_file.write_text(json.dumps([for_every_model]))  # This JSON is also YAML.
    metadata = {
        "litellm_provider": "openai",
        "mode": "chat",
        "supports_vision": endpoint.takes_images,
        "max_input_tokens": endpoint.context - endpoint.reply_tokens,
        "max_output_tokens": endpoint.reply_tokens,
        "input_cost_per_token": 0,
        "output_cost_per_token": 0,
    }
    metadata_file = folder / "model-metadata.json"
    metadata_file.write_text(json.dumps({model: metadata}))
    arguments = options(
        model=model,
        weak_model=model,
        editor_model=model,
        openai_api_base=url,
        model_settings_file=settings_file,
        model_metadata_file=metadata_file,
        timeout=TIMEOUT_SECONDS,
    )
    return AgentSetup(arguments, {"OPENAI_API_KEY": endpoint.key, "OPENAI_BASE_URL": url})


AIDER = Agent("aider", "uv tool install --python 3.12 aider-chat", 8192, 32768, _set_up, uses_tools=False)
