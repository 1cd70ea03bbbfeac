"""The steps that turn a model into its prepared copy. provisioning/prepare.py carries them out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.backend import Change, ConversionCost, Job, Setup, Support
from launcher.files import digest, slug
from launcher.models.chat_templates import template_for
from launcher.models.model import ChatTemplate, Model
from launcher.planning.recipes.config_edits import Edit, dtype_edits, flash_attention_edits
from launcher.planning.recipes.merge_recipe import merge_changes, merge_cost, merge_dtype

LOADER_SUFFIX = re.compile(r"(?i)_?(4bit|int4)(?=ForCausalLM$)")


@dataclass(frozen=True)
class Recipe:
    edits: tuple[Edit, ...] = ()
    unpickle: bool = False
    dequantize: bool = False
    template: ChatTemplate | None = None
    drop_code: bool = False
    check_float16: bool = False
    convert_to: str | None = None
    normalize_files: bool = False  # standard names, no byte order marks, no stray files
    changes: tuple[Change, ...] = ()
    disk_bytes: int = 0
    memory_bytes: int = 0  # that a converter needs
    merge_dtype: str | None = None  # of the tensors that an adapter changes; None without one

    @property
    def needs_copy(self) -> bool:
        return any(self._steps)

    def folder(self, model: Model, home: Path) -> Path:
        """Where the engine finds the model."""
        if not self.needs_copy:
            return model.origin.folder
        name = slug(model.origin.name.rpartition("/")[2])
        return home / "prepared" / f"{name}-{digest(model.origin.identity, self._steps)}"

    @property
    def _steps(self) -> tuple[object, ...]:
        """These name the copies that users have, so their order and form must stay."""
        edits = [(edit.path, edit.after) for edit in self.edits]
        template = self.template and (self.template.jinja, self.template.stops)
        return (
            edits,
            self.unpickle,
            self.dequantize,
            template,
            self.drop_code,
            self.check_float16,
            self.convert_to,
            self.normalize_files,
            *([self.merge_dtype] if self.merge_dtype else []),
        )


def write_recipe(job: Job, support: Support, setup: Setup, cost: ConversionCost) -> Recipe:
    model, origin, weights, adapter = job.model, job.model.origin, job.model.weights, job.model.adapter
    template = template_for(model)
    before = "the model's" if job.settings.chat_template else None
    changes = [Change("chat template", before, template.name, template.why)] if template else []
    for place, unused in origin.unused_settings.items():
        what = "sampling defaults" if template else "chat template and sampling defaults"
        why = f"the {what} are the GGUF file's own"
        changes.append(Change(place, unused, "not used", why))
    if weights.format == "gguf":
        return Recipe(changes=tuple(changes))  # The engine is handed a template; the file stays as it is.

    edits = tuple(_edits(job, support, setup))
    convert_to = support.converter.target(setup) if support.converter else None
    files = model.origin_by_file
    has_code = any(name.endswith(".py") for name in files) or "auto_map" in model.config
    drop_code = support.runs_code_unasked and has_code and not job.settings.trust_remote_code
    replaced = weights.files if weights.format == "pickle" else ()
    renamed = {name: o.files[name] for name, o in files.items() if name not in (o.files[name], *replaced)}
    marked = [name for name, found_in in files.items() if name in found_in.with_byte_order_mark]
    changes += merge_changes(model, adapter) if adapter else ()
    changes += _weight_changes(model, support, convert_to)
    changes += [edit.change for edit in edits]
    changes += [
        Change("file name", actual, name, "engines look for this name") for name, actual in renamed.items()
    ]
    changes += [Change(name, "byte order mark", "UTF-8", "engines read plain UTF-8") for name in marked]
    if drop_code:
        changes.append(
            Change(
                "model code", "present", "left out", "this engine would run it without --trust-remote-code"
            )
        )

    unpickled = (
        2 * weights.parameters if support.dequantize else weights.stored_bytes + 4 * weights.largest_values
    )
    dtype = merge_dtype(model, setup) if adapter else None
    merging = merge_cost(model, adapter, dtype) if adapter and dtype else ConversionCost()
    return Recipe(
        edits,
        unpickle=weights.format == "pickle",
        dequantize=support.dequantize,
        template=template,
        drop_code=drop_code,
        check_float16=setup.dtype == "float16" and weights.dtype != "float16" and not job.settings.force,
        convert_to=convert_to,
        normalize_files=bool(renamed or marked or support.isolate),
        changes=tuple(changes),
        disk_bytes=(unpickled if replaced else 0) + merging.disk + cost.disk,
        memory_bytes=max(merging.memory, cost.memory),
        merge_dtype=dtype,
    )


def _weight_changes(model: Model, support: Support, convert_to: str | None) -> Iterator[Change]:
    weights = model.weights
    if weights.format == "pickle":
        yield Change("weights", "pickle", "safetensors", "a pickle can run code, so no engine is given one")
    if support.dequantize:
        why = (
            "this engine needs them dequantised, which takes four times the memory and restores no precision"
        )
        yield Change("quantization", "4bit", weights.dtype, why)
    elif weights.quantization and weights.quantization.legacy:
        why = "nothing reads the old lists; no value changes"
        yield Change("4-bit layout", "bitsandbytes 0.41 lists", "today's", why)
    if convert_to:
        yield Change("weights", "safetensors", convert_to, "the format that this engine reads")


def _edits(job: Job, support: Support, setup: Setup) -> Iterator[Edit]:
    model, config, quantization = job.model, job.model.config, job.model.weights.quantization
    may_edit_dtype = quantization is None or quantization.method == "bitsandbytes"
    if may_edit_dtype and not support.converter:
        yield from dtype_edits(config, setup.dtype, model.weights.dtype)
    if support.reads_config_dtype and not isinstance(config.get("torch_dtype"), str):
        yield Edit(("torch_dtype",), None, setup.dtype, "this engine reads the dtype from this key alone")
    if not support.flash_attention and not support.converter:
        yield from flash_attention_edits(config, "sdpa" if model.native else "eager")
    if quantization and quantization.legacy:
        yield from _loader_edits(model)
        current = {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            **quantization.options,
            "bnb_4bit_compute_dtype": setup.dtype,
            "bnb_4bit_quant_storage": "uint8",
            "llm_int8_skip_modules": ["lm_head"],
        }
        before, after = config.get("quantization_config"), None if support.dequantize else current
        if before != after:
            yield Edit(
                ("quantization_config",), before, after, "it must describe the weights as they now are"
            )


def _loader_edits(model: Model) -> Iterator[Edit]:
    """A class such as CodeShell4bitForCausalLM only adds a loader for the pickle to the plain class."""
    why = "the 4-bit class would look for the pickle"
    for key, name in (model.config.get("auto_map") or {}).items():
        if isinstance(name, str) and LOADER_SUFFIX.search(name):
            yield Edit(("auto_map", key), name, LOADER_SUFFIX.sub("", name), why)
    if LOADER_SUFFIX.search(model.architecture):
        yield Edit(("architectures",), [model.architecture], [LOADER_SUFFIX.sub("", model.architecture)], why)
