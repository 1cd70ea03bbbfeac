"""The models in Ollama's store on this machine. It is only ever read."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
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


class OllamaStore(ModelStore):
    name = "ollama"
    scheme = "ollama://"
    variable_prefixes = ("OLLAMA_",)

    def resolve(self, text: str, revision: str | None) -> Reference | None:
        if not text.lower().startswith(self.scheme):
            return None
        files = _find_model(text, text[len(self.scheme) :])
        return Reference(self, text, files.name, variant=files.layers["model"])

    def read(self, reference: Reference, reader: Callable[[ModelFiles], T], home: Path, offline: bool) -> T:
        return reader(_find_model(reference.text, reference.name))

    def list_models(self, home: Path) -> list[Reference]:
        return [Reference(self, self.scheme + name, name) for name in _list_manifests()]


class OllamaFiles(ModelFiles):
    """The GGUF files that one manifest lists. `name` is as `ollama list` shows it."""

    def __init__(self, reference: str, name: str, manifest: Path) -> None:
        super().__init__(reference, name, manifest.parents[4] / "blobs", {})
        self.fix_for_damage = f"Run `ollama rm {name}`, then pull or create it again."
        try:
            self.layers = _read_layers(manifest)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self.damaged(f"{manifest} is not a valid manifest", "config-invalid") from error
        if "model" not in self.layers:
            message = f"{name} has no GGUF file in Ollama's store: it runs in Ollama's cloud, or on MLX."
            raise StokerError("weights-missing", message, "Serve this model from the Hub.")
        if "adapter" in self.layers:
            message = f"{name} is a model with an ADAPTER, which Stoker does not apply."
            fix = "Merge the adapter into its base, and serve the result."
            raise StokerError("weights-missing", message, fix)
        blobs = (self.layers["model"], *self.projector_names())
        try:
            self.sizes = {blob: (self.folder / blob).stat().st_size for blob in blobs}
        except FileNotFoundError as error:
            raise self.damaged(f"{error.filename} is gone") from error

    def name_of(self, stem: str) -> str:
        return self.name

    def projector_names(self) -> list[str]:
        return list(filter(None, [self.layers.get("projector")]))

    def origin(self, files: Mapping[str, str]) -> Origin:
        unused = ", ".join(word for layer, word in MODELFILE_WORDS.items() if layer in self.layers)
        settings = {"Ollama's Modelfile": unused} if unused else {}
        return replace(super().origin(files), unused_settings=settings)


def _list_manifests() -> dict[str, Path]:
    """The path of each model's manifest, by the model's name."""
    found: dict[str, Path] = {}
    for store in _stores():
        for path in sorted(store.glob("manifests/*/*/*/[!.]*")):
            *place, tag = path.parts[-4:]
            found.setdefault(f"{DEFAULT_PLACE.sub('', '/'.join(place))}:{tag}", path)
    return found


def _find_model(reference: str, asked: str) -> OllamaFiles:
    manifests = _list_manifests()
    short = DEFAULT_PLACE.sub("", asked.strip())
    wanted = short if ":" in short.rpartition("/")[2] else f"{short}:latest"
    for name, path in manifests.items():
        if name.lower() == wanted.lower():
            return OllamaFiles(reference, name, path)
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


def _read_layers(manifest: Path) -> dict[str, str]:
    """The first blob of each type: model, projector, template and so on."""
    with manifest.open("rb") as file:
        listed = json.loads(file.read(MANIFEST_LIMIT))["layers"] or ()
    layers: dict[str, str] = {}
    for layer in listed:
        if not re.fullmatch(r"sha256:[0-9a-f]{64}", layer["digest"]):
            raise ValueError(layer["digest"])
        layers.setdefault(layer["mediaType"].removeprefix(LAYER_TYPE), layer["digest"].replace(":", "-"))
    return layers
