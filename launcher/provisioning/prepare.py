"""Makes the prepared copy that a plan's recipe describes, and exports it for --out."""

import json
import shutil
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from launcher.backend import Change, Environment, Needs
from launcher.errors import StokerError, changed_output, during, usage_error
from launcher.files import decode, digest, write_atomically, write_json
from launcher.flags import options
from launcher.models.file_selection import SAFETENSORS_INDEX
from launcher.models.formats import mistral_layout
from launcher.models.formats.mistral_tokenizer import TEKKEN
from launcher.models.model import Model
from launcher.planning.fit.shares import HOST, Amounts
from launcher.planning.plan import Plan
from launcher.planning.recipes.config_edits import Edit, apply_edits
from launcher.planning.recipes.preparation_tools import conversion_needs
from launcher.process.kept import worker_command
from launcher.process.task import run_task
from launcher.provisioning import from_mistral, publishing
from launcher.provisioning.float16_range import check_float16_range
from launcher.provisioning.merge import ON_THE_CPU, merge_adapter
from launcher.units import MIB
from launcher.workspace import Workspace

Provide = Callable[[Needs], Environment]


@during("prepare")
def prepare(plan: Plan, workspace: Workspace, provide: Provide) -> None:
    """Make sure that `plan.model_folder` holds the model."""
    folder = plan.model_folder
    if not plan.recipe.needs_copy:
        _require_present(plan.model)
        return
    if not publishing.read_manifest(folder):
        _require_present(plan.model)
        with workspace.lock(workspace.folder("locks") / folder.name, f"preparing {plan.model.origin.name}"):
            if not publishing.read_manifest(folder):
                if (folder / publishing.MANIFEST).exists():
                    workspace.reporter.warn(f"The prepared copy {folder} is not whole. Making it again.")
                fill = partial(_fill, plan, workspace, provide)
                publishing.publish(folder, fill, workspace.raise_if_cancelled)
    publishing.remove_abandoned_drafts(folder.parent)


def memory_to_convert(plan: Plan) -> Amounts:
    """The memory for the copies that are still to be made. Empty if they need none."""
    most = max((part.recipe.memory_bytes for part in plan.parts if not part.model_folder.exists()), default=0)
    return Counter({HOST: most} if most else {})


def found_changes(plan: Plan) -> tuple[Change, ...]:
    """The changes in the prepared copy that only its conversion could tell."""
    manifest = plan.recipe.needs_copy and publishing.read_manifest(plan.model_folder)
    found = manifest["found_changes"] if manifest else ()
    return tuple(Change(each["what"], each["from"], each["to"], each["why"]) for each in found)


def served_files(plan: Plan) -> dict[str, Path]:
    """The files that the engine is given, by the names that it looks for."""
    if plan.recipe.needs_copy:
        return publishing.files_in(plan.model_folder)
    return {name: plan.model_folder / actual for name, actual in plan.model.origin.files.items()}


def _require_present(model: Model) -> None:
    """Refuse if a file has gone. A restart may come weeks after the model was read."""
    for origin in model.origins:
        gone = [name for name in origin.files.values() if not (origin.folder / name).exists()]
        if not gone:
            continue
        what = origin.folder / gone[0] if origin.folder.exists() else origin.folder
        fix = "Put it back, or mount it again."
        if origin.snapshot:
            fix = "Run the command again, to download it."
        raise StokerError("model-not-found", f"The model has gone: {what} is no longer there.", fix)


def check_destination(out: Path, source: Path) -> None:
    if out.resolve().is_relative_to(source.resolve()):
        message = f"{out} is inside the model's own folder, which is never written to."
        raise usage_error(message, "Give --out another folder.")
    publishing.require_ours(out)


@during("prepare")
def export(plan: Plan, out: Path, workspace: Workspace) -> Path:
    """Write a copy without links to `out`."""
    if plan.model.given_template and plan.model.weights.format == "gguf":
        fix = "Leave it out here, and give it when you serve the copy."
        raise usage_error("--out copies a GGUF file as it is, so it cannot hold --chat-template.", fix)
    files = served_files(plan)
    if plan.model.weights.format == "gguf":  # Its subfolders only sort a collection's types.
        files = {Path(name).name: path for name, path in files.items()}
    for origin in plan.model.origins:
        check_destination(out, origin.folder)
    described = _describe(plan, found_changes(plan))

    def copy(draft: Path) -> dict[str, Any]:
        total = sum(path.stat().st_size for path in files.values())
        with workspace.reporter.stage("export", f"Copying to {out}", total) as stage:
            for name, path in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                with open(path, "rb") as original, open(draft / name, "wb") as written:
                    while chunk := original.read(MIB):
                        workspace.raise_if_cancelled()
                        stage.done += written.write(chunk)
        now = publishing.stamps(out)
        if changed := [name for name in now if now[name] != checked.get(name)]:  # during the copy
            raise changed_output(out, changed)
        return described

    out = out.resolve()
    with workspace.lock(workspace.folder("locks") / f"out-{digest(out)}", f"writing {out}"):
        checked = publishing.stamps(out)
        if checked:
            with workspace.reporter.stage("verify", f"Checking what {out} holds"):
                publishing.require_unchanged(out, workspace.raise_if_cancelled)
        if (publishing.read_manifest(out) or {}).get("key") != described["key"]:
            publishing.publish(out, copy, workspace.raise_if_cancelled)
    return out


def _describe(plan: Plan, found: tuple[Change, ...]) -> dict[str, Any]:
    origin = plan.model.origin
    return {
        "key": digest(origin.identity, plan.model_folder.name),
        "model": origin.name,
        "revision": origin.revision,
        **({"adapter": plan.model.adapter.to_json()} if plan.model.adapter else {}),
        "changes": [change.to_json() for change in (*plan.recipe.changes, *found)],
        "found_changes": [change.to_json() for change in found],
    }


def _fill(plan: Plan, workspace: Workspace, provide: Provide, draft: Path) -> dict[str, Any]:
    recipe, converter = plan.recipe, plan.recipe.converter
    repaired = draft.with_name("repaired") if converter else draft
    repaired.mkdir(exist_ok=True)
    _link_unchanged(plan, repaired)
    _write_from_mistral(plan, repaired, workspace)
    unpickled = draft.with_name("base") if plan.model.adapter else repaired
    edits, found = _unpickle(plan, unpickled, workspace, provide) if recipe.unpickle else ((), ())
    if plan.model.adapter:
        base = sorted(unpickled.glob("*.safetensors")) if recipe.unpickle else _weight_files(plan.model)
        merge_adapter(plan, base, repaired, workspace, provide)
        shutil.rmtree(unpickled, ignore_errors=True)
    if recipe.check_float16:
        title = "Checking that the weights fit float16"
        with workspace.reporter.stage("check", title, plan.model.weights.stored_bytes) as stage:
            check_float16_range(repaired, stage, workspace.raise_if_cancelled)
    _write_configs(plan, repaired, (*recipe.edits, *edits))
    if converter:
        assert plan.support.needs is not None
        tools = tuple(map(provide, converter.needs))
        converter.convert(repaired, draft, tools, provide(plan.support.needs), workspace)
        if plan.model.mistral_tokenizer:  # The gateway tokenizes with it.
            shutil.copyfile(repaired / "tokenizer.json", draft / "tokenizer.json")
    return {**_describe(plan, found), "source": plan.model.origin.location}


def _write_from_mistral(plan: Plan, draft: Path, workspace: Workspace) -> None:
    model = plan.model
    if "tokenizer" in plan.recipe.from_mistral:
        from_mistral.write_tokenizer(model, draft)
    if "weights" in plan.recipe.from_mistral:
        title = "Copying into transformers' layout"
        with workspace.reporter.stage("convert", title, model.weights.stored_bytes) as stage:
            for written in from_mistral.write_weights(model, draft):
                workspace.raise_if_cancelled()
                stage.done += written
    if model.weights.format != "mistral" or "weights" in plan.recipe.from_mistral:
        # transformers would prefer that file to tokenizer.json wherever mistral-common is installed.
        (draft / TEKKEN).unlink(missing_ok=True)


def _link_unchanged(plan: Plan, draft: Path) -> None:
    model, recipe = plan.model, plan.recipe
    remade = (*model.weights.files, SAFETENSORS_INDEX) if recipe.unpickle or model.adapter else ()
    if "weights" in recipe.from_mistral:
        remade = (*model.weights.files, mistral_layout.INDEX, mistral_layout.PARAMS)
    for name, origin in model.origin_by_file.items():
        if name in remade or (recipe.drop_code and name.endswith(".py")):
            continue
        original = origin.folder / origin.files[name]
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        if name in origin.with_byte_order_mark:
            (draft / name).write_text(decode(original.read_bytes()), encoding="utf-8", newline="")
        elif name.endswith(".py"):  # transformers looks for a module's imports beside a link's target.
            shutil.copyfile(original, draft / name)
        else:
            (draft / name).symlink_to(original.resolve())


def _weight_files(model: Model) -> list[Path]:
    origin = model.adapter.base if model.adapter else model.origin
    return [origin.folder / origin.files[name] for name in model.weights.files]


def _unpickle(
    plan: Plan, draft: Path, workspace: Workspace, provide: Provide
) -> tuple[tuple[Edit, ...], tuple[Change, ...]]:
    model = plan.model
    draft.mkdir(exist_ok=True)
    python = provide(conversion_needs(plan.job)).executable
    command = [
        *worker_command(python, "conversion.convert_pickles"),
        *options(out=draft, dequantize=plan.recipe.dequantize),
        *map(str, _weight_files(model)),
    ]
    title = "Converting to safetensors"
    with workspace.reporter.stage("convert", title, model.weights.stored_bytes) as stage:
        result = run_task(command, workspace, stage, cause="weights-corrupt", env=ON_THE_CPU, cwd=draft)

    edits = []
    if model.weights.quantization and model.weights.quantization.legacy:
        if result["untied"] and model.config.get("tie_word_embeddings") is not False:
            why = "the output layer differs from the embedding"
            edits.append(Edit(("tie_word_embeddings",), True, False, why))
        skipped = [name for name in result["unquantized"] if not name.endswith(("wpe", "embed_positions"))]
        if skipped and not plan.recipe.dequantize:
            path = ("quantization_config", "llm_int8_skip_modules")
            why = "these layers were saved unquantised"
            edits.append(Edit(path, ["lm_head"], ["lm_head", *skipped], why))
    why = "training state, not part of the model"
    left_out = [Change(key, "present", "left out", why) for key in result["left_out"]]
    return tuple(edits), (*(edit.change for edit in edits), *left_out)


def _write_configs(plan: Plan, draft: Path, edits: tuple[Edit, ...]) -> None:
    recipe = plan.recipe
    without_code = (Edit(("auto_map",), None, None, ""),) if recipe.drop_code else ()
    if plan.model.adapter:
        write_json(draft / "config.json", plan.model.config)
    _rewrite(draft / "config.json", (*edits, *without_code))
    template = recipe.template
    chat_edits = []
    if template:
        chat_edits.append(Edit(("chat_template",), None, template.jinja, ""))
        chat_edits.append(Edit(("chat_stop",), None, list(template.stops), ""))
    _rewrite(draft / "tokenizer_config.json", (*chat_edits, *without_code))
    # These two files win over tokenizer_config.json, and a processor of images reads only them.
    if template and (plan.model.given_template or plan.model.supplied_template):
        (draft / "chat_template.json").unlink(missing_ok=True)
        write_atomically(draft / "chat_template.jinja", template.jinja)


def _rewrite(path: Path, edits: tuple[Edit, ...]) -> None:
    if edits:
        document = apply_edits(json.loads(path.read_bytes()) if path.exists() else {}, edits)
        write_json(path, document)  # It replaces a link: writing through that would change the original.
