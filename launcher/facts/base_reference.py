"""Finds an adapter's base model: the one that --base names, or else the one in its config."""

import os
import re
from pathlib import Path

from launcher.errors import StokerError
from launcher.models.adapters.adapter_files import AdapterFiles
from launcher.stores.model_store import Reference
from launcher.stores.table import DEFAULT_STORE, parse_reference, remote_stores


def find_base(adapter: AdapterFiles, base: str | None, revision: str | None, home: Path) -> Reference:
    """The reference to the base. `base` and `revision` are the values of --base and --base-revision."""
    if base:
        named = parse_reference(base, revision)
        if named.variant:
            message = f"--base {base} is a GGUF file, which peft cannot merge into."
            raise StokerError("base-mismatch", message, "Give the model with safetensors or PyTorch weights.")
        return named
    name = adapter.source.name
    stated = str(adapter.config.get("base_model_name_or_path") or "").strip()
    if not stated:
        message = f"{name} is an adapter, and does not say which model it was trained on."
        raise StokerError("model-not-found", message, "Name that with --base MODEL.")
    if os.path.isdir(os.path.expanduser(stated)):
        return parse_reference(stated, revision)
    if ":" not in stated and DEFAULT_STORE.resolve(stated, None):  # With a colon, it is a path on Windows.
        return parse_reference(stated, revision or str(adapter.config.get("revision") or "") or None)
    suggestion = "MODEL"
    for store in remote_stores():
        if cached := store.cache(home).model_in(stated):
            suggestion = store.scheme + cached
    message = f"{name} was trained on {stated}, which is not on this machine."
    raise StokerError(
        "model-not-found", message, f"Give --base {suggestion}, the Hub id or folder of that model."
    )


def about_the_base(error: StokerError, adapter: AdapterFiles, base: str | None) -> StokerError:
    """Reword an error that was met while the base was read, so that it says so."""
    name = adapter.source.name
    error.details["base"] = base or adapter.config.get("base_model_name_or_path")
    if error.cause == "base-mismatch" or error.message.startswith((f"{name} ", f"{name}:")):
        return error
    message = error.message.replace("--revision", "--base-revision")
    error.message = f"The base of the adapter {name}: {message}"
    fix = error.fix.replace("--revision", "--base-revision")
    error.fix = re.sub(r"`serve prepare \S+`", lambda _: f"`serve prepare {adapter.source.reference}`", fix)
    if error.cause in ("model-not-found", "model-gated", "hub-unreachable"):
        error.fix += " Or give --base a copy of that model."
    return error
