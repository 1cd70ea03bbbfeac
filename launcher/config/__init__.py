"""What the user asked for: the settings of the server, of each model, and the policy."""

from launcher.config.records import (
    Dtype,
    Hub,
    ModelSettings,
    Policy,
    Preference,
    ServerSettings,
    Tag,
    Task,
    as_dtype,
)
from launcher.config.settings import FLAGS, FORMAT, Settings, is_service_link, load_settings, tagged

FORMS = (
    "Give a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct, its URL, a model's folder, a GGUF file, "
    "or an address that begins with modelscope://, s3://, gs://, az://, lmstudio:// or ollama://."
)
LAUNCHD_VARIABLE = "STOKER_UNDER_LAUNCHD"

__all__ = [
    "FLAGS", "FORMAT", "Dtype", "Hub", "ModelSettings", "Policy", "Preference", "ServerSettings", "Settings",
    "Tag", "Task", "as_dtype", "is_service_link", "load_settings", "tagged",
]  # fmt: skip
