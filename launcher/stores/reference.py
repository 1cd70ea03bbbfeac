"""What the MODEL argument names: a folder, a GGUF file, a Hub id, a Hub URL or a model of Ollama's."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from launcher.config import FORMS
from launcher.errors import StokerError, suggest, usage_error
from launcher.models.source import starts_as_gguf
from launcher.stores import ollama

HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.A)


@dataclass(frozen=True)
class Reference:
    text: str
    folder: Path | None = None
    repo: str | None = None
    revision: str | None = None
    variant: str | None = None  # a GGUF file's name, or a type such as Q4_K_M
    stored: ollama.StoredModel | None = None


def parse_reference(text: str, revision: str | None = None) -> Reference:
    if not text.strip():
        raise usage_error("MODEL is empty.", FORMS)
    path = Path(os.path.expanduser(text))
    is_ollamas = text.lower().startswith(ollama.SCHEME)
    if revision and (is_ollamas or os.path.exists(path)):
        raise usage_error(f"--revision is for Hub models, and {text} is on this disk.", "Leave it out.")
    if is_ollamas:
        stored = ollama.find_model(text[len(ollama.SCHEME) :])
        return Reference(text, variant=stored.layers["model"], stored=stored)
    if os.path.exists(path):
        if path.is_dir():
            return Reference(text, path)
        if path.suffix.lower() == ".gguf" or starts_as_gguf(path):
            return Reference(text, path.parent, variant=path.name)
        raise StokerError("model-not-found", f"{text} is a file.", f"Give the model's folder: {path.parent}")
    if "://" in text or text.lower().startswith(tuple(f"{host}/" for host in HUB_HOSTS)):
        return _from_url(text, revision)
    name, _, variant = text.strip().rstrip("/").partition(":")
    if REPO_ID.fullmatch(name) and not name.lower().endswith(".gguf"):
        return Reference(text, repo=name, revision=revision, variant=variant or None)
    siblings = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
    hint = suggest(path.name, siblings)
    fix = hint if hint.startswith("Did") else FORMS
    raise StokerError("model-not-found", f"There is no folder or file {text}.", fix)


def _from_url(text: str, revision: str | None) -> Reference:
    try:
        url = urlsplit(text if "://" in text else f"https://{text}")
    except ValueError as error:
        raise StokerError("model-not-found", f"{text} is not a valid URL.", FORMS) from error
    if url.netloc.lower() not in (*HUB_HOSTS, urlsplit(os.environ.get("HF_ENDPOINT", "")).netloc or None):
        fix = (
            f"If that is a mirror of the Hub, set HF_ENDPOINT={url.scheme}://{url.netloc}. Otherwise: {FORMS}"
        )
        raise StokerError("model-not-found", f"{text} is not on the Hub.", fix)
    pattern = (
        r"/(?P<repo>.+?)(?::(?P<type>\w+))?(?:/(?:tree|blob|resolve)/(?P<revision>[^/]+)(?P<file>/.*)?)?/?"
    )
    parts = re.fullmatch(pattern, url.path)
    if not parts or not REPO_ID.fullmatch(parts["repo"]):
        raise StokerError("model-not-found", f"{text} is not a model's page.", FORMS)
    in_url = parts["revision"] and unquote(parts["revision"])
    if revision and in_url and revision != in_url:
        raise usage_error(f"The URL names revision {in_url}, and --revision names {revision}.", "Give one.")
    file = unquote(parts["file"] or "").lstrip("/")
    variant = file if file.lower().endswith(".gguf") else parts["type"]
    return Reference(text, repo=parts["repo"], revision=revision or in_url, variant=variant)
