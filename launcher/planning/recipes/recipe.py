"""The steps that turn a model into its prepared copy. provisioning/prepare.py carries them out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.backend import Backend, Change, ConversionCost, Converter, Job, Setup, Support
from launcher.config import Settings
from launcher.files import digest, slug
from launcher.models.chat_templates import template_for
from launcher.models.formats.mistral_layout import PARAMS
from launcher.models.model import Adapter, ChatTemplate, Model
from launcher.models.presets import Presets
from launcher.planning.recipes.config_edits import Edit, dtype_edits, flash_attention_edits
from launcher.units import MIB, size
from launcher.workers.conversion import SHARD_BYTES

MERGE_PROCESS = 600 * MIB  # Python, torch, transformers and peft
FLOAT32_COPIES = 5  # of the tensor that is being merged; DoRA takes the most
LOADER_SUFFIX = re.compile(r"(?i)_?(4bit|int4)(?=ForCausalLM$)")


@dataclass(frozen=True)
class Recipe:
    edits: tuple[Edit, ...] = ()
    unpickle: bool = False
    dequantize: bool = False
    template: ChatTemplate | None = None
    drop_code: bool = False
    check_float16: bool = False
    converter: Converter | None = None
    normalize_files: bool = False  # standard names, no byte order marks, no stray files
    changes: tuple[Change, ...] = ()
    disk_bytes: int = 0
    memory_bytes: int = 0  # that a converter needs
    merge_dtype: str | None = None  # of the tensors that an adapter changes; None without one
    from_mistral: tuple[str, ...] = ()  # "tokenizer" and "weights", if written from Mistral's formats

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
            self.converter and self.converter.target,
            self.normalize_files,
            *([self.merge_dtype] if self.merge_dtype else []),
            *self.from_mistral,
        )


def write_recipe(backend: Backend, job: Job, support: Support, setup: Setup) -> Recipe:
    model = job.model
    weights = model.weights
    template = _template(backend, job)
    before = "the model's" if job.settings.chat_template else None
    changes = [Change("chat template", before, template.name, template.why)] if template else []
    changes += _preset_changes(model, job.settings)
    if weights.format == "gguf":
        return Recipe(changes=tuple(changes))  # The engine is handed a template; the file stays as it is.

    converter = backend.converter(job, support, setup)
    keeps_mistrals_layout = weights.format == "mistral" and "mistral" in backend.formats
    edits = () if keeps_mistrals_layout else tuple(_edits(model, support, setup, converter is not None))
    has_code = any(name.endswith(".py") for name in model.origin_by_file) or "auto_map" in model.config
    drop_code = support.runs_code_unasked and has_code and not job.settings.trust_remote_code
    file_changes = list(_file_changes(model))
    costs = [converter.cost if converter else ConversionCost()]
    if weights.format == "pickle":
        unpickled = weights.stored_bytes + 4 * weights.largest_values
        costs.append(ConversionCost(disk=2 * weights.parameters if support.dequantize else unpickled))
    from_mistral = []
    if model.mistral_tokenizer:
        from_mistral.append("tokenizer")
        changes.append(Change("tokenizer", model.mistral_tokenizer, "tokenizer.json", "engines read that"))
    if weights.format == "mistral" and not keeps_mistrals_layout:
        from_mistral.append("weights")
        costs.append(ConversionCost(disk=weights.stored_bytes))
        changes.append(
            Change("layout", "Mistral's", "transformers'", "this engine reads that; no value changes")
        )
    # An engine that finds both layouts in one folder may load the other.
    has_two_layouts = PARAMS in model.origin_by_file and weights.format != "mistral" and not converter
    dtype = None
    if model.adapter:
        # Merge in float32 if the engine runs in it, since 16 bits lose small updates.
        dtype = "float32" if setup.dtype == "float32" and not setup.quantize else weights.dtype
        costs.append(_merge_cost(model, model.adapter, dtype))
        changes += _merge_changes(model, model.adapter)
    changes += _weight_changes(model, support, converter)
    changes += [edit.change for edit in edits]
    changes += file_changes
    if drop_code:
        why = "this engine would run it without --trust-remote-code"
        changes.append(Change("model code", "present", "left out", why))
    return Recipe(
        edits,
        unpickle=weights.format == "pickle",
        dequantize=support.dequantize,
        template=template,
        drop_code=drop_code,
        check_float16=setup.dtype == "float16" and weights.dtype != "float16" and not job.settings.force,
        converter=converter,
        normalize_files=bool(file_changes) or support.isolate or has_two_layouts,
        changes=tuple(changes),
        disk_bytes=sum(cost.disk for cost in costs),
        memory_bytes=max(cost.memory for cost in costs),
        merge_dtype=dtype,
        from_mistral=tuple(from_mistral),
    )


def _template(backend: Backend, job: Job) -> ChatTemplate | None:
    """The chat template that Stoker supplies. Refuse a chat model whose format nobody knows."""
    model = job.model
    if model.drafts_by:
        return None
    if model.needs_template and backend.overrides(job).has_own_template:
        return None
    if model.needs_template:
        message = f"{model.origin.name} has no chat template, although {model.needs_template}."
        fix = "Give --chat-template FILE, such as the chat_template.jinja of the model that it was made from."
        job.predict_failure("chat-template-missing", message, fix)
    return template_for(model)


def _preset_changes(model: Model, settings: Settings) -> Iterator[Change]:
    presets = model.presets
    for place, unused in model.origin.unused_settings.items():
        yield Change(place, unused, "not used", "Stoker has no such setting, or plans it itself")
    is_used = presets.template and presets.template in (model.chat_template or "")
    if presets.is_for_chat and not is_used:
        why = "Stoker cannot read it" if model.supplied_template else "the model has a chat template"
        yield Change(presets.place, "its chat format", "not used", why)
    given = Presets().with_settings(settings, model.task).describe()
    if described := presets.describe():
        places = ["the settings"] if given else []
        if described != given and presets.place:
            places.append(presets.place)
        yield Change("defaults", None, described, f"from {' and '.join(places)}")
    if model.task != "generate" and (unused := Presets().with_settings(settings, "generate").describe()):
        yield Change("defaults", unused, "not used", "this model does not generate")
    scoring = model.pooling.scoring if model.pooling else None
    if scoring:
        why = "assumed from the model's type" if scoring.is_assumed else "this model scores by its next token"
        yield Change("rerank prompt", None, scoring.name, why)


def _file_changes(model: Model) -> Iterator[Change]:
    files = model.origin_by_file
    replaced = model.weights.files if model.weights.format == "pickle" else ()
    for name, origin in files.items():
        if name != origin.files[name] and name not in replaced:
            yield Change("file name", origin.files[name], name, "engines look for this name")
    for name, origin in files.items():
        if name in origin.with_byte_order_mark:
            yield Change(name, "byte order mark", "UTF-8", "engines read plain UTF-8")


def _weight_changes(model: Model, support: Support, converter: Converter | None) -> Iterator[Change]:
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
    if converter:
        yield Change("weights", "safetensors", converter.target, "the format that this engine reads")


def _edits(model: Model, support: Support, setup: Setup, is_converted: bool) -> Iterator[Edit]:
    config = model.config
    quantization = model.weights.quantization
    may_edit_dtype = quantization is None or quantization.method == "bitsandbytes"
    if may_edit_dtype and not is_converted:
        yield from dtype_edits(config, setup.dtype, model.weights.dtype)
    if support.reads_config_dtype and not isinstance(config.get("torch_dtype"), str):
        yield Edit(("torch_dtype",), None, setup.dtype, "this engine reads the dtype from this key alone")
    if not support.flash_attention and not is_converted:
        yield from flash_attention_edits(config, "sdpa" if model.native else "eager")
    if quantization and quantization.restated:
        why = f"engines look for it here and in this form, and it is in {quantization.restated}"
        yield Edit(
            ("quantization_config",), config.get("quantization_config"), dict(quantization.options), why
        )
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
        before = config.get("quantization_config")
        after = None if support.dequantize else current
        if before != after:
            why = "it must describe the weights as they now are"
            yield Edit(("quantization_config",), before, after, why)


def _loader_edits(model: Model) -> Iterator[Edit]:
    """A class such as CodeShell4bitForCausalLM only adds a loader for the pickle to the plain class."""
    why = "the 4-bit class would look for the pickle"
    for key, name in (model.config.get("auto_map") or {}).items():
        if isinstance(name, str) and LOADER_SUFFIX.search(name):
            yield Edit(("auto_map", key), name, LOADER_SUFFIX.sub("", name), why)
    if LOADER_SUFFIX.search(model.architecture):
        yield Edit(("architectures",), [model.architecture], [LOADER_SUFFIX.sub("", model.architecture)], why)


def _merge_changes(model: Model, adapter: Adapter) -> Iterator[Change]:
    base = adapter.base
    merge = adapter.merge
    where = f"{base.name} at {base.revision[:12]}" if base.revision else str(base.folder)
    yield Change("adapter", adapter.method, f"merged into {where}", "so that every engine can serve it")
    if stored := adapter.base_weights.quantization:
        why = (
            f"the adapter is merged into its dequantised values, {size(model.weights.stored_bytes)}; "
            "--base takes the 16-bit original instead"
        )
        yield Change("base's quantization", stored.label, model.weights.dtype, why)
    if own := sorted(model.origin_by_file.keys() - set(adapter.base_files)):
        yield Change("files", "the base's", "the adapter's", ", ".join(own))
    if merge and merge.vocabulary:
        why = "the adapter's embedding has this size"
        yield Change("vocab_size", adapter.base_vocabulary, merge.vocabulary, why)
    if merge and merge.unties:
        why = "the adapter makes the output layer differ from the embedding"
        yield Change("tie_word_embeddings", True, False, why)


def _merge_cost(model: Model, adapter: Adapter, dtype: str) -> ConversionCost:
    weights = model.weights
    changed = []
    if adapter.merge:
        changed = [adapter.merge.sizes[name] for name, s in adapter.merge.steps.items() if s.changes_values]
    widened = 0
    if dtype != weights.dtype:
        is_all_new = not adapter.merge or adapter.base_weights.quantization
        widened = weights.plain_values if is_all_new else sum(changed)
    in_hand = max(4 * FLOAT32_COPIES * max(changed, default=0), 4 * weights.largest_values)
    return ConversionCost(MERGE_PROCESS + SHARD_BYTES + in_hand, weights.stored_bytes + 2 * widened)
