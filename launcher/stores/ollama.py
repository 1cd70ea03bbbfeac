"""The models in Ollama's store on this machine. It is only ever read."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from launcher.errors import StokerError, suggest
from launcher.files import absolute_path
from launcher.models.model_files import ModelFiles
from launcher.models.modelfile import PLACE, TEXT_LAYERS, Modelfile, read_modelfile
from launcher.models.origin import Origin
from launcher.models.presets import Presets
from launcher.stores.model_store import ModelStore, Reference, T
from launcher.units import MIB

# The user's own, then those of the service that its installer, Arch's package and the snap set up.
FOLDERS = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)
DEFAULT_PLACE = re.compile(r"^(registry\.ollama\.ai/|ollama\.com/)?(library/)?", re.I)
LAYER_TYPE = "application/vnd.ollama.image."
MANIFEST_FOLDERS = ("manifests-v2", "manifests")  # The older may hold a stale copy of a name in the newer.
OWN_RUNNER = "ggml"  # Its files may be in a layout that only Ollama reads.
TEXT_LIMIT = 4 * MIB


class OllamaStore(ModelStore):
    name = "ollama"
    owner = "Ollama"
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

    def location(self, reference: Reference, home: Path) -> Path:
        return _find_model(reference.text, reference.name).manifest

    def removal_command(self, reference: Reference) -> str:
        return shlex.join(["ollama", "rm", reference.name])


class OllamaFiles(ModelFiles):
    """The GGUF files that one manifest lists. `name` is as `ollama list` shows it."""

    def __init__(self, reference: str, name: str, manifest: Path) -> None:
        super().__init__(reference, name, manifest.parents[4] / "blobs", {})
        self.manifest = manifest
        self.fix_for_damage = f"Run `ollama rm {name}`, then pull or create it again."
        with self._reading(f"{manifest} is not a valid manifest"):
            listed = _read_layers(manifest, self.folder)
        self.layers = {kind: blobs[0] for kind, blobs in listed.items()}
        if "model" not in self.layers:
            message = f"{name} has no GGUF file in Ollama's store: it runs in Ollama's cloud, or on MLX."
            raise StokerError("weights-missing", message, "Serve this model from the Hub.")
        if "adapter" in self.layers:
            message = f"{name} is a model with an ADAPTER, which Stoker does not apply."
            fix = "Merge the adapter into its base, and serve the result."
            raise StokerError("weights-missing", message, fix)
        if len(listed["model"]) > 1:
            message = f"{name} is split over several GGUF files, which lose their names in Ollama's store."
            raise StokerError("format-unsupported", message, "Serve this model from the Hub.")
        blobs = [self.layers[kind] for kind in ("model", "projector", "draft") if kind in self.layers]
        with self._reading("its files cannot be read"):
            self.sizes = {blob: (self.folder / blob).stat().st_size for blob in blobs}

    def name_of(self, stem: str) -> str:
        return self.name

    def presets(self) -> Presets:
        return self._modelfile.presets

    def origin(self, files: Mapping[str, str]) -> Origin:
        unused = ", ".join(self._modelfile.unused)
        return replace(super().origin(files), unused_settings={PLACE: unused} if unused else {})

    @cached_property
    def _modelfile(self) -> Modelfile:
        with self._reading("its Modelfile's settings are not valid"):
            kinds = [kind for kind in TEXT_LAYERS if kind in self.layers]
            return read_modelfile({kind: _read_small(self.folder / self.layers[kind]) for kind in kinds})

    @contextmanager
    def _reading(self, what_is_wrong: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise self.damaged(f"{error.filename} is gone") from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self.damaged(what_is_wrong, "config-invalid") from error


def _list_manifests() -> dict[str, Path]:
    """The path of each model's manifest, by the model's name."""
    found: dict[str, Path] = {}
    for store, folder in product(_stores(), MANIFEST_FOLDERS):
        for path in sorted(store.glob(f"{folder}/*/*/*/[!.]*")):
            *place, tag = path.parts[-4:]
            name = DEFAULT_PLACE.sub("", unquote("/".join(place)))
            found.setdefault(f"{name}:{tag}", path)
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
    stores = [absolute_path(store) for store in ([named] if named else FOLDERS)]
    return [store for store in stores if os.path.isdir(store / "blobs")] or stores[:1]


def _read_layers(manifest: Path, blobs: Path) -> dict[str, list[str]]:
    """The blobs of each type: model, projector, template and so on."""
    document = json.loads(_read_small(manifest))
    if "manifests" in document:
        document = _with_gguf_file(document["manifests"], blobs)
    layers: dict[str, list[str]] = {}
    for layer in document["layers"] or ():
        layers.setdefault(layer["mediaType"].removeprefix(LAYER_TYPE), []).append(_blob_name(layer))
    if (document.get("config") or {}).get("digest"):
        layers["config"] = [_blob_name(document["config"])]
    return layers


def _with_gguf_file(entries: list[dict[str, Any]], blobs: Path) -> Any:
    """Of a tag that has a manifest for each runner, the best one with a GGUF file that was pulled."""
    for entry in sorted(entries, key=lambda entry: entry.get("runner") == OWN_RUNNER):
        if entry.get("format", "gguf") != "gguf" or entry.get("runner") == "mlx":
            continue
        if "layers" in entry:
            return entry
        if (path := blobs / _blob_name(entry)).exists():
            return json.loads(_read_small(path))
    return {"layers": []}


def _blob_name(entry: Mapping[str, Any]) -> str:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", entry["digest"]):
        raise ValueError(entry["digest"])
    return str(entry["digest"]).replace(":", "-")


def _read_small(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(TEXT_LIMIT + 1)
    if len(data) > TEXT_LIMIT:
        raise ValueError(f"{path} is too large")
    return data.decode(errors="replace")
