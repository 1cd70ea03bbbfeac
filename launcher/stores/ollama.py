"""The models in Ollama's store on this machine. It is only ever read."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.errors import StokerError, suggest
from launcher.models.model_files import ModelFiles
from launcher.models.origin import Origin
from launcher.stores.model_store import ModelStore, Reference, T
from launcher.units import MIB

# The user's own, then those of the service that its installer, Arch's package and the snap set up.
FOLDERS = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)
DEFAULT_PLACE = re.compile(r"^(registry\.ollama\.ai/)?(library/)?", re.I)
LAYER_TYPE = "application/vnd.ollama.image."
MANIFEST_LIMIT = MIB
MODELFILE_WORDS = {"template": "TEMPLATE", "system": "SYSTEM", "params": "PARAMETER", "messages": "MESSAGE"}


@dataclass(frozen=True)
class StoredModel:
    name: str  # as `ollama list` shows it
    blobs: Path
    layers: Mapping[str, str]  # the first file of each type: model, projector, template and so on


class OllamaStore(ModelStore):
    name = "ollama"
    scheme = "ollama://"
    variable_prefixes = ("OLLAMA_",)

    def resolve(self, text: str, revision: str | None) -> Reference | None:
        if not text.lower().startswith(self.scheme):
            return None
        stored = _find_model(text[len(self.scheme) :])
        return Reference(self, text, stored.name, variant=stored.layers["model"])

    def read(self, reference: Reference, reader: Callable[[ModelFiles], T], home: Path, offline: bool) -> T:
        return reader(OllamaFiles(reference.text, _find_model(reference.name)))

    def list_models(self, home: Path) -> list[Reference]:
        return [Reference(self, self.scheme + name, name) for name in _list_manifests()]


class OllamaFiles(ModelFiles):
    def __init__(self, reference: str, stored: StoredModel) -> None:
        self._stored = stored
        names = filter(None, map(stored.layers.get, ("model", "projector")))
        super().__init__(reference, stored.name, stored.blobs, {})
        try:
            self.sizes = {name: (stored.blobs / name).stat().st_size for name in names}
        except FileNotFoundError as error:
            raise self.damaged(f"{error.filename} is gone") from error

    def name_of(self, stem: str) -> str:
        return self.name

    def projector_names(self) -> list[str]:
        return list(filter(None, [self._stored.layers.get("projector")]))

    def damaged(self, what: str, cause: str = "weights-corrupt") -> StokerError:
        return _damaged(self.name, what, cause)

    def origin(self, files: Mapping[str, str]) -> Origin:
        unused = ", ".join(word for layer, word in MODELFILE_WORDS.items() if layer in self._stored.layers)
        return replace(
            super().origin(files), unused_settings={"Ollama's Modelfile": unused} if unused else {}
        )


def _list_manifests() -> dict[str, Path]:
    """The path of each model's manifest, by the model's name."""
    found: dict[str, Path] = {}
    for store in _stores():
        for path in sorted(store.glob("manifests/*/*/*/[!.]*")):
            *place, tag = path.parts[-4:]
            found.setdefault(f"{DEFAULT_PLACE.sub('', '/'.join(place))}:{tag}", path)
    return found


def _find_model(asked: str) -> StoredModel:
    manifests = _list_manifests()
    short = DEFAULT_PLACE.sub("", asked.strip())
    wanted = short if ":" in short.rpartition("/")[2] else f"{short}:latest"
    for name, path in manifests.items():
        if name.lower() == wanted.lower():
            return _read_manifest(name, path)
    if not manifests:
        message = f"Ollama has no models in {', '.join(map(str, _stores()))}."
        fix = f"Run `ollama pull {wanted}`, or set OLLAMA_MODELS to a store that you may read."
        raise StokerError("model-not-found", message, fix)
    message = f"Ollama's store has no {wanted}. It has: {', '.join(manifests)}."
    hint = suggest(wanted, manifests)
    pull = f"run `ollama pull {wanted}`."
    fix = f"{hint} If not, {pull}" if hint.startswith("Did") else f"Name one of those, or {pull}"
    raise StokerError("model-not-found", message, fix)


def _stores() -> list[Path]:
    named = os.environ.get("OLLAMA_MODELS", "").strip(" \"'")  # as Ollama reads it
    stores = [Path(os.path.abspath(os.path.expanduser(store))) for store in ([named] if named else FOLDERS)]
    return [store for store in stores if os.path.isdir(store / "manifests")] or stores[:1]


def _read_manifest(name: str, path: Path) -> StoredModel:
    layers: dict[str, str] = {}
    try:
        with path.open("rb") as file:
            listed = json.loads(file.read(MANIFEST_LIMIT))["layers"] or ()
        for layer in listed:
            if not re.fullmatch(r"sha256:[0-9a-f]{64}", layer["digest"]):
                raise ValueError(layer["digest"])
            layers.setdefault(layer["mediaType"].removeprefix(LAYER_TYPE), layer["digest"].replace(":", "-"))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(name, f"{path} is not a valid manifest", "config-invalid") from error
    if "model" not in layers:
        message = f"{name} has no GGUF file in Ollama's store: it runs in Ollama's cloud, or on MLX."
        raise StokerError("weights-missing", message, "Serve this model from the Hub.")
    if "adapter" in layers:
        message = f"{name} is a model with an ADAPTER, which Stoker does not apply."
        fix = "Merge the adapter into its base, and serve the result."
        raise StokerError("weights-missing", message, fix)
    return StoredModel(name, path.parents[4] / "blobs", layers)


def _damaged(name: str, what: str, cause: str) -> StokerError:
    fix = f"Run `ollama rm {name}`, then pull or create it again."
    return StokerError(cause, f"{name}: {what}.", fix)
