"""Names without an owner, such as qwen3:8b: the model on this machine that one stands for, or suggestions."""

import os
import shlex
from concurrent.futures import TimeoutError as NoAnswer
from contextlib import suppress
from dataclasses import replace
from functools import partial
from urllib.parse import quote_plus

from launcher.config import Settings
from launcher.errors import StokerError, some_of, usage_error
from launcher.model_names import best_matches, same_family, search_words
from launcher.models.formats.gguf_tags import tags_in_names
from launcher.process.probe import in_background
from launcher.stores.model_store import Reference
from launcher.stores.remote_store import RemoteStore
from launcher.stores.table import DEFAULT_STORE, HUBS, list_local_models

SEARCH_SECONDS = 3
MOST_SUGGESTED = 3


def is_short(text: str) -> bool:
    """Whether a MODEL argument is neither a path, nor an address, nor has an owner."""
    if "/" in text or not DEFAULT_STORE.resolve(text, None):
        return False
    return not os.path.exists(text) and not os.path.isdir(text.rpartition(":")[0])


def find_on_this_machine(text: str, settings: Settings) -> Reference | None:
    """The model that a short name stands for. Only a model whose weights are here counts."""
    models = _models_with_weights(settings)
    found = best_matches(text, models)
    if len(found) > 1:
        message = f"Several models on this machine are called {text}: {some_of(found)}."
        raise usage_error(message, "Give one of those names.")
    return models[found[0]] if found else None


def not_found(text: str, settings: Settings, from_hub: StokerError | None = None) -> StokerError:
    """The error for a short name, with the models that it may mean. `from_hub` is the hub's own answer."""
    here = _models_with_weights(settings)
    is_unreachable = from_hub is not None and from_hub.cause == "hub-unreachable"
    alike = best_matches(text, here)
    message = (
        f"{text} is not a model's whole name." if alike else f"No model on this machine is called {text}."
    )
    alike = alike or [name for name in same_family(text, here) if name == here[name].text]
    ids = [] if is_unreachable else _search(text, settings)
    fixes = [f"On this machine: {some_of(alike)}."] if alike else []
    if ids:
        fixes.append(f"On the Hub: {', '.join(ids)}. Give the one that you mean.")
    else:
        page = f"https://huggingface.co/models?search={quote_plus(search_words(text))}"
        fixes.append(f"To download a model, give its id as OWNER/NAME. {page} lists them.")
    if ":" in text:
        fixes.append(f"For Ollama's own copy, run `ollama pull {shlex.quote(text)}` first.")
    if from_hub and is_unreachable:
        return StokerError(from_hub.cause, f"{message} {from_hub.message}", " ".join([*fixes, from_hub.fix]))
    return StokerError("model-not-found", message, " ".join(fixes), details={"suggestions": [*alike, *ids]})


def _models_with_weights(settings: Settings) -> dict[str, Reference]:
    """By their names. A repository of GGUF files also has a name for each type that is here."""
    models = {}
    for reference in list_local_models(settings.home, settings.hub):
        if not isinstance(reference.store, RemoteStore):
            models[reference.text] = reference
            continue
        weights = reference.store.weights_here(reference, settings.home)
        if not weights:
            continue
        models[reference.text] = reference
        tags = tags_in_names(weights)
        for tag in tags:
            models[f"{reference.text}:{tag}"] = replace(reference, text=f"{reference.text}:{tag}")
        if len(tags) == 1 and not settings.quantize:  # Left to choose, a plan might download another file.
            models[reference.text] = models[f"{reference.text}:{tags.pop()}"]
    return models


def _search(text: str, settings: Settings) -> list[str]:
    """The Hub's models of this name, the closest first. Empty if the Hub is slow or out of reach."""
    if settings.offline or DEFAULT_STORE.is_offline() or HUBS[settings.hub] is not DEFAULT_STORE:
        return []
    found: list[str] = []
    with suppress(StokerError, NoAnswer):
        search = partial(DEFAULT_STORE.connect().find_models, search_words(text))
        found = in_background(search).result(SEARCH_SECONDS)
    same_model = [name for name in found if best_matches(text, [name])]
    return list(dict.fromkeys([*best_matches(text, found), *(same_model or found)]))[:MOST_SUGGESTED]
