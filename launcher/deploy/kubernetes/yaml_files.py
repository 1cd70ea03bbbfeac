"""Manifests as YAML: one stream, or a folder for kustomize."""

import re
from pathlib import Path
from typing import Any

import yaml

from launcher.deploy.kubernetes.target import Json
from launcher.errors import StokerError, changed_output
from launcher.files import digest, read_user_text, write_atomically

MARK = "Written by `serve k8s`, which replaces this file. Change it with a patch from an overlay."
CHECKSUM = re.compile(r"^# checksum: (\w+)\n", re.M)
KUSTOMIZATION = "kustomization.yaml"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> Any:
        # Kubernetes reads words such as y, 1e3 and 0o7 as other types, and PyYAML would not quote them.
        is_plain = len(data) > 1 and data.lstrip("-/")[:1].isalpha()
        style = None if is_plain else '"'
        if "\n" in data:
            style = "|"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def to_yaml(objects: list[Any], notes: list[str]) -> str:
    comments = "".join(f"# {line}\n" for note in notes for line in note.splitlines())
    return comments + yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=200)


def write_folder(folder: Path, objects: list[Json], notes: list[str]) -> list[Path]:
    """Write a folder for kustomize. It replaces only files that an earlier run wrote and nobody edited."""
    files: dict[Path, str] = {}
    for each in objects:
        path = folder / f"{each['kind'].lower()}.yaml"
        if path in files:
            path = path.with_stem(f"{path.stem}-{each['metadata']['name']}")
        files[path] = to_yaml([each], [MARK])
    index = {"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization"}
    files[folder / KUSTOMIZATION] = to_yaml([{**index, "resources": [p.name for p in files]}], [MARK, *notes])
    earlier = set(filter(_is_ours, folder.glob("*.yaml")))
    if theirs := [path for path in files if path.exists() and path not in earlier]:
        message = f"{theirs[0]} exists, and Stoker did not write it."
        raise StokerError("output-exists", message, "Give --out another folder, or move that file.")
    if edited := sorted(path.name for path in earlier if _is_edited(path)):
        raise changed_output(folder, edited)
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        write_atomically(path, _with_checksum(text))
    for stale in earlier - files.keys():
        stale.unlink()
    return list(files)


def _is_ours(path: Path) -> bool:
    return path.is_file() and MARK.encode() in path.read_bytes()[: 2 * len(MARK)]


def _with_checksum(text: str) -> str:
    mark, _, rest = text.partition("\n")
    return f"{mark}\n# checksum: {digest(text)}\n{rest}"


def _is_edited(path: Path) -> bool:
    """Whether a file differs from its checksum. False without one; other line endings are no edit."""
    text = read_user_text(path, "manifest")
    found = CHECKSUM.search(text)
    return found is not None and found[1] != digest(text.replace(found[0], "", 1))
