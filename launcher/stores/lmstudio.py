"""The models in LM Studio's folder on this machine. It is only ever read."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from launcher.errors import StokerError, some_of, suggest
from launcher.files import absolute_path, decode
from launcher.models.model_files import ModelFiles
from launcher.stores.blob_cache import holds_weights
from launcher.stores.model_store import ModelStore, Reference, T

ADDRESS = re.compile(r"(?P<name>.*?)(?:[:@](?P<tag>.+)|/(?P<file>[^/]+\.gguf))?/?", re.I | re.S)


class LmStudioStore(ModelStore):
    """It keeps each model in PUBLISHER/NAME, as the hub that it came from names it."""

    name = "lmstudio"
    owner = "LM Studio"
    scheme = "lmstudio://"
    variable_prefixes = ("LMSTUDIO_",)

    def resolve(self, text: str, revision: str | None) -> Reference | None:
        address = ADDRESS.fullmatch(text[len(self.scheme) :].strip())
        if not text.lower().startswith(self.scheme) or not address:
            return None
        return Reference(self, text, _find_model(address["name"]), variant=address["tag"] or address["file"])

    def read(self, reference: Reference, reader: Callable[[ModelFiles], T], home: Path, offline: bool) -> T:
        files = ModelFiles.from_folder(reference.text, self.location(reference, home))
        files.name = reference.name
        files.fix_for_damage = (
            "Let LM Studio finish its download, or delete the model there and get it again."
        )
        return reader(files)

    def list_models(self, home: Path) -> list[Reference]:
        return [Reference(self, self.scheme + name, name) for name in _model_names()]

    def weights_here(self, reference: Reference, home: Path) -> list[str]:
        with suppress(OSError):
            return list(filter(holds_weights, os.listdir(self.location(reference, home))))
        return []

    def location(self, reference: Reference, home: Path) -> Path:
        return _models_folder() / reference.name


def _find_model(asked: str) -> str:
    """A model's whole name. As in `lms ls`, it may be given in lower case, without its publisher or -GGUF."""
    names = _model_names()
    exact = [name for name in names if name.lower() == asked.lower()]
    alike = [name for name in names if _short_name(name) == _short_name(asked)]
    if "/" in asked:
        alike = [name for name in alike if name.lower().startswith(asked.lower().partition("/")[0] + "/")]
    found = exact or alike or _from_catalog(asked, names)
    if len(found) == 1:
        return found[0]
    if found:
        message = f"LM Studio has several models called {asked}."
        raise StokerError("model-not-found", message, f"Name one of them: {some_of(found)}.")
    if not names:
        fix = "Download one in LM Studio, or give the path of the model's folder."
        raise StokerError("model-not-found", f"LM Studio has no models in {_models_folder()}.", fix)
    raise StokerError("model-not-found", f"LM Studio's folder has no {asked}.", suggest(asked, names))


def _from_catalog(asked: str, names: list[str]) -> list[str]:
    """The downloads that a name in LM Studio's catalog, such as openai/gpt-oss-20b, stands for."""
    sources = set()
    for manifest in _home().glob("hub/models/*/*/manifest.json"):
        owner, model = manifest.parts[-3:-1]
        if asked.lower() not in (f"{owner}/{model}".lower(), model.lower()):
            continue
        with suppress(OSError, ValueError, LookupError, TypeError):
            for dependency in json.loads(decode(manifest.read_bytes()))["dependencies"]:
                sources |= {f"{source['user']}/{source['repo']}".lower() for source in dependency["sources"]}
    downloaded = [name for name in names if name.lower() in sources]
    # The others are for MLX.
    return [name for name in downloaded if any((_models_folder() / name).glob("*.gguf"))] or downloaded


def _short_name(name: str) -> str:
    return name.rpartition("/")[2].lower().removesuffix("-gguf")


def _model_names() -> list[str]:
    """A download that is not finished ends in .part, and does not count."""
    root = _models_folder()
    folders = {file.parent for file in root.glob("[!.]*/[!.]*/*") if holds_weights(file.name)}
    return sorted((folder.relative_to(root).as_posix() for folder in folders), key=str.lower)


def _models_folder() -> Path:
    home = _home()
    with suppress(OSError, ValueError, LookupError, TypeError):
        if chosen := json.loads(decode((home / "settings.json").read_bytes()))["downloadsFolder"]:
            return home / os.path.expanduser(str(chosen))
    return home / "models"


def _home() -> Path:
    """LM Studio's own folder, found in the order in which its `lms` command looks."""
    if given := os.environ.get("LMSTUDIO_HOME"):
        return absolute_path(given)
    user = Path(os.path.expanduser("~"))
    with suppress(OSError, ValueError):
        if pointed := decode((user / ".lmstudio-home-pointer").read_bytes()).strip():
            return user / pointed
    older = user / ".cache" / "lm-studio"
    return older if os.path.isdir(older) else user / ".lmstudio"
