"""Sorts a request's fields into those that ask for something, hints that are dropped, and unknown ones."""

from collections.abc import Mapping
from typing import Any

from launcher.backend.api import EXTENSIONS, Api, HttpError, Json
from launcher.gateway.checks.schema import Fields

# Bookkeeping, and wishes that only a hosted model or a proxy could grant.
HINTS = frozenset(
    """user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention
    prompt_cache_options prediction request_id priority cache_prompt cache_control id_slot keep_alive
    timings_per_token return_progress usage provider extra_headers extra_query litellm_metadata
    promptCacheKey verbosity textVerbosity reasoningSummary""".split()
)
# Samplers and switches of single engines. Some clients always send them, with these values that do nothing.
DOING_NOTHING: Mapping[str, tuple[Any, ...]] = {
    "modalities": (["text"],),
    "typical_p": (1,),
    "typical": (1,),
    "tfs": (1,),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (0, -1),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "dynatemp_range": (0,),
    "length_penalty": (1,),
    "n_probs": (0,),
    "min_keep": (0,),
    "n_keep": (0, -1),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True, False),  # Only a tokenizer in Python reads it.
    "include_reasoning": (True,),
    "reasoning_format": ("auto", "deepseek"),
}
# The settings of those samplers, which have no effect while they are off.
IDLE_SETTINGS = frozenset(
    """mirostat_tau mirostat_eta dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers
    xtc_threshold dynatemp_exponent""".split()
)
ONLY_IN_A_CHAT = frozenset(
    """top_logprobs chat_template_kwargs continue_final_message add_generation_prompt
    parallel_tool_calls""".split()
)
ONLY_IN_A_COMPLETION = frozenset({"echo", "suffix", "add_special_tokens"})
KNOWN = (
    (Fields.__annotations__.keys() - {"tokens", "n_probs", "store"})
    | EXTENSIONS
    | {"model", "guided_json", "json_schema", "grammar"}
)


def without_hints(fields: Mapping[str, Any], api: Api) -> Json:
    """The fields that ask for something. One that no engine is known to honour is refused on all."""
    is_chat = "messages" in fields
    misplaced = ONLY_IN_A_COMPLETION if is_chat else ONLY_IN_A_CHAT
    kept = {}
    for name, value in fields.items():
        if name in misplaced:
            if value:
                route = "a completion" if is_chat else "a chat"
                raise HttpError(400, f"Only {route} takes {name}.", "unsupported_parameter", name)
        elif name in KNOWN or name in (api.extensions or ()):
            kept[name] = value
        elif (
            name in HINTS
            or name in IDLE_SETTINGS
            or value in DOING_NOTHING.get(name, ())
            or value in ([], {})
        ):
            continue
        elif api.extensions is None:  # Its backend has said that it judges fields itself.
            kept[name] = value
        else:
            shown = name[:80].encode(errors="replace").decode()
            raise HttpError(400, f"{shown} is not supported. Leave it out.", "unsupported_parameter", shown)
    return kept
