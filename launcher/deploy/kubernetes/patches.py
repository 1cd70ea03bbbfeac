"""Applies the user's patch files. `kubectl patch --local` does the merging, and needs no cluster for it."""

import copy
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from launcher.deploy.kubernetes.target import Json
from launcher.deploy.kubernetes.yaml_files import to_yaml
from launcher.errors import StokerError, usage_error
from launcher.files import read_user_text

TIMEOUT = 60
FORMS = (
    "Write a strategic merge patch, with `kind` and the fields to change; "
    "or a JSON patch, as `target: {kind: ...}` and `patch: [operations]`."
)
IDENTITY = ("apiVersion", "kind")


def apply_patch_file(path: Path, objects: list[Json], workload_kind: str) -> list[Json]:
    """The objects after each of the file's patches. A patch that names no kind is for the workload."""
    objects = list(objects)
    for number, document in enumerate(_read(path), 1):
        where = f"Patch {number} of {path}"
        wanted, patch = _parse(document, where)
        index = _find({"kind": workload_kind} | wanted, objects, where)
        if isinstance(patch, dict) and patch.get("$patch") == "delete":
            del objects[index]
            continue
        patched = _patched(objects[index], patch, where)
        _check(patched, objects[index], where)
        objects[index] = _in_order_of(objects[index], patched)
    return objects


def _read(path: Path) -> list[Any]:
    documents = _load(read_user_text(path, "patch file"), f"The patch file {path}")
    if not documents:
        raise usage_error(f"The patch file {path} is empty.", FORMS)
    return documents


def _load(text: str, what: str) -> list[Any]:
    try:
        return [document for document in yaml.safe_load_all(text) if document is not None]
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise usage_error(f"{what} is not YAML: {' '.join(str(error).split())}", FORMS) from error


def _parse(document: Any, where: str) -> tuple[Json, Json | list[Any]]:
    """What a patch says of its object (kind, name and namespace), and the changes."""
    if isinstance(document, list):
        return {}, document
    if not isinstance(document, dict):
        raise usage_error(f"{where} is neither a table nor a list of operations.", FORMS)
    if "patch" in document:  # as in a kustomization's `patches`
        target, patch = document.get("target", {}), document["patch"]
        if isinstance(patch, str):
            patch = next(iter(_load(patch, where)), None)
        if not isinstance(target, dict) or target.keys() - {"group", "version", "kind", "name", "namespace"}:
            raise usage_error(f"{where} has a target that is not a kind and a name.", FORMS)
        wanted, changes = _parse(patch, where)
        return wanted | target, changes
    changes = {key: value for key, value in document.items() if key not in IDENTITY}
    wanted = {"kind": document["kind"]} if "kind" in document else {}
    if isinstance(document.get("metadata"), dict):
        metadata = changes["metadata"] = dict(document["metadata"])
        wanted |= {key: metadata.pop(key) for key in ("name", "namespace") if key in metadata}
    return wanted, changes


def _find(wanted: Json, objects: list[Json], where: str) -> int:
    """Without a name, it is the first of its kind: the replicas' objects come before the router's."""
    for index, each in enumerate(objects):
        actual = {"kind": each["kind"], **each["metadata"]}
        # An object without a namespace may be applied in any.
        keys = {"kind", "name", "namespace"} & wanted.keys() & actual.keys()
        if all(wanted[key] == actual[key] for key in keys):
            return index
    described = "/".join(str(wanted[key]) for key in ("namespace", "kind", "name") if key in wanted)
    printed = ", ".join(f"{each['kind']}/{each['metadata']['name']}" for each in objects)
    raise usage_error(f"{where} is for {described}, which is not printed.", f"The objects are {printed}.")


def _patched(original: Json, patch: Json | list[Any], where: str) -> Json:
    if isinstance(patch, list):
        return _kubectl_patch(original, patch, "json", where)
    group = original["apiVersion"].rpartition("/")[0]
    if "." not in group or group == "networking.k8s.io":
        return _kubectl_patch(original, patch, "strategic", where)
    # kubectl does not know how to merge a custom object's lists, and would replace a pod's containers.
    patch = copy.deepcopy(patch)
    if changes := _pod_holder(patch).get("workerTemplate"):
        pod = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}}
        pod["template"] = _pod_holder(original)["workerTemplate"]
        del _pod_holder(patch)["workerTemplate"]
        original = copy.deepcopy(original)
        merged = _kubectl_patch(pod, {"template": changes}, "strategic", where)
        _pod_holder(original)["workerTemplate"] = merged.get("template")
    return _kubectl_patch(original, patch, "merge", where)


def _pod_holder(document: Json) -> Json:
    """The table that holds a LeaderWorkerSet's pod. Empty for anything else."""
    spec = document.get("spec")
    holder = spec.get("leaderWorkerTemplate") if isinstance(spec, dict) else None
    return holder if isinstance(holder, dict) else {}


def _kubectl_patch(original: Json, patch: Any, kind: str, where: str) -> Json:
    kubectl = shutil.which("kubectl")
    if not kubectl:
        fix = "Install kubectl. Or leave out --patch, and give the patch to an overlay of --out's folder."
        raise usage_error("--patch needs kubectl, which is not on PATH.", fix)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as file:
        file.write(to_yaml([patch], []))
        file.flush()
        command = [kubectl, "patch", "--local", "-f", "-", "-o", "json", "--type", kind]
        try:
            result = subprocess.run(
                [*command, "--patch-file", file.name],
                input=json.dumps(original),
                capture_output=True,
                encoding="utf-8",
                timeout=TIMEOUT,
                env={**os.environ, "KUBECONFIG": os.devnull, "KUBERC": "off"},
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise usage_error(f"{kubectl} could not be run: {error}.", "Install it again.") from error
    if result.returncode:
        raise _refusal(where, original, result.stderr.strip().partition("\n")[0].removeprefix("error: "))
    patched: Json = json.loads(result.stdout)
    return patched


def _refusal(where: str, original: Json, why: str) -> StokerError:
    fix = "Compare it with what is printed without --patch."
    return usage_error(f"{where} does not apply to the {original['kind']}: {why}.", fix)


def _check(patched: Json, original: Json, where: str) -> None:
    metadata = patched.get("metadata")
    has_name = isinstance(metadata, dict) and metadata.get("name") == original["metadata"]["name"]
    if not has_name or any(patched.get(key) != original[key] for key in IDENTITY):
        raise _refusal(where, original, "it changes the object's kind or name")
    for container in _containers(patched):
        if "image" not in container:  # A merge adds a container that it does not find.
            names = ", ".join(each["name"] for each in _containers(original))
            why = f"no container there is called {container.get('name')}. The pod has {names}"
            raise _refusal(where, original, why)


def _containers(node: Any) -> Iterator[Json]:
    if not isinstance(node, dict):
        return
    for key, value in node.items():
        if key in ("initContainers", "containers") and isinstance(value, list):
            yield from (each for each in value if isinstance(each, dict))
        else:
            yield from _containers(value)


def _in_order_of(original: Any, patched: Any) -> Any:
    """kubectl sorts the keys. With the original's order, a diff shows only the patch."""
    if isinstance(original, dict) and isinstance(patched, dict):
        keys = [key for key in original | patched if key in patched]
        return {key: _in_order_of(original.get(key), patched[key]) for key in keys}
    if isinstance(original, list) and isinstance(patched, list):
        return [_in_order_of(_counterpart(item, original), item) for item in patched]
    return patched


def _counterpart(item: Any, items: list[Any]) -> Any:
    name = item.get("name") if isinstance(item, dict) else None
    return next((each for each in items if isinstance(each, dict) and each.get("name") == name), None)
