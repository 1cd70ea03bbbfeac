"""Which model an adapter is merged into: the one that --base names, or else the one that it names itself."""

import os
import re

from launcher.config import Settings
from launcher.errors import StokerError
from launcher.models.adapters.adapter_files import AdapterFiles
from launcher.stores.reference import REPO_ID, Reference, parse_reference

IN_A_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)")


def find_base(adapter: AdapterFiles, settings: Settings) -> Reference:
    if settings.base:
        if (named := parse_reference(settings.base, settings.base_revision)).variant:
            message = f"--base {settings.base} is a GGUF file, which peft cannot merge into."
            raise StokerError("base-mismatch", message, "Give the model with safetensors or PyTorch weights.")
        return named
    name, stated = adapter.source.name, str(adapter.config.get("base_model_name_or_path") or "").strip()
    if not stated:
        message = f"{name} is an adapter, and does not say which model it was trained on."
        raise StokerError("model-not-found", message, "Name that with --base MODEL.")
    if os.path.isdir(os.path.expanduser(stated)):
        return parse_reference(stated, settings.base_revision)
    if REPO_ID.fullmatch(stated.rstrip("/")):
        return parse_reference(
            stated, settings.base_revision or str(adapter.config.get("revision") or "") or None
        )
    cached = IN_A_HUB_CACHE.search(stated)
    fix = (
        f"Give --base {'/'.join(cached.groups()) if cached else 'MODEL'}, the Hub id or folder of that model."
    )
    raise StokerError(
        "model-not-found", f"{name} was trained on {stated}, which is not on this machine.", fix
    )


def about_the_base(error: StokerError, adapter: AdapterFiles, settings: Settings) -> StokerError:
    """An error that was met while the base was read, in words that say so."""
    name = adapter.source.name
    error.details["base"] = settings.base or adapter.config.get("base_model_name_or_path")
    if error.cause == "base-mismatch" or error.message.startswith((f"{name} ", f"{name}:")):
        return error
    error.message = (
        f"The base of the adapter {name}: {error.message.replace('--revision', '--base-revision')}"
    )
    error.fix = error.fix.replace("--revision", "--base-revision")
    error.fix = re.sub(
        r"`serve prepare \S+`", lambda _: f"`serve prepare {adapter.source.reference}`", error.fix
    )
    if error.cause in ("model-not-found", "model-gated", "hub-unreachable"):
        error.fix += " Or give --base a copy of that model."
    return error
