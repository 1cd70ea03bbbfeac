"""Runs upstream's converter, and then its quantiser."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.backend import (
    GGUF_SAMPLING_KEYS,
    ConversionCost,
    Environment,
    GgufTask,
    Job,
    Model,
    Needs,
    PythonNeeds,
    Setup,
    StokerError,
    Workspace,
    options,
    read_answer_rules,
    run_task,
    worker_command,
    write_atomically,
)

from ... import common
from ..install import binary
from ..install.source_tree import SourceDownload
from . import drafters
from .convertible import has_projector
from .fidelity import carried_keys
from .packing import kept_format
from .tensor_fixes import drop_masks, has_prediction_heads

CONVERTED = "model.gguf"
PROJECTOR = "mmproj-model.gguf"
PLAIN_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
QUANTIZED_TYPES = {"8bit": "Q8_0", "6bit": "Q6_K", "5bit": "Q5_K_M", "4bit": "Q4_K_M"}
GENERATOR_WORKER = Path(__file__).parents[1] / "workers" / "gguf_generator.py"
DRAFTER_WORKER = Path(__file__).parents[1] / "workers" / "gguf_drafter.py"
POOLING_WORKER = Path(__file__).parents[1] / "workers" / "gguf_pooling.py"


@dataclass(frozen=True)
class GgufConverter:
    job: Job
    setup: Setup
    cost: ConversionCost

    @property
    def needs(self) -> tuple[Needs, ...]:
        extra = "transformers4" if common.has_old_code(self.job.model) else "transformers"
        accepts = ("torch>=2.6", "transformers>=4.57", "sentencepiece", "protobuf", "requests")
        return PythonNeeds.for_tool(self.job, extra, accepts), SourceDownload()

    @property
    def _file_type(self) -> str:
        if not self.setup.quantize:
            return PLAIN_TYPES[self.setup.dtype].upper()
        asked = None if self.job.drafts_for else self.job.settings.gguf_type
        return asked or QUANTIZED_TYPES[self.setup.quantize]

    @property
    def target(self) -> str:
        kind = self._file_type
        model = self.job.model
        if kept := kept_format(model):
            kind = f"{kept.name} and {kind}"
        if model.pooling:
            return f"GGUF {kind} to {model.task}"
        if model.drafts_by and (drafted := self.job.drafts_for):
            return f"GGUF {kind} for {drafted.shape.layers} {drafted.text_type} layers"
        # Naming the carried keys also keeps a copy that was made without them from being used again.
        parts = carried_keys(model, self.setup.context)
        if has_projector(model):
            parts.insert(0, "a projector")
        return f"GGUF {kind} with {', '.join(parts)}" if parts else f"GGUF {kind}"

    def convert(
        self,
        source: Path,
        out: Path,
        tools: tuple[Environment, ...],
        engine: Environment,
        workspace: Workspace,
    ) -> None:
        env = {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(source / "modules"), "CUDA_VISIBLE_DEVICES": ""}
        with workspace.reporter.stage("convert", f"Converting to {self.target}") as stage:
            drop_masks(source)
            for command in self._commands(source, out, tools, engine):
                try:
                    run_task(command, workspace, stage, cause="conversion-failed", env=env, cwd=out)
                except StokerError as error:
                    # What this converter calls a missing or misshapen tensor, another engine may load.
                    raise error if error.scope == "host" else error.with_cause("conversion-failed") from None

    def _commands(
        self, source: Path, out: Path, tools: tuple[Environment, ...], engine: Environment
    ) -> Iterator[tuple[str, ...]]:
        model = self.job.model
        python, script = (tool.executable for tool in tools)
        plain = PLAIN_TYPES[self.setup.dtype]
        if has_projector(model):
            projector = options(mmproj=True, outfile=out / PROJECTOR, outtype=plain)
            yield (str(python), str(script), str(source), *projector)
        if model.pooling:
            facts = GgufTask(model.task, model.pooling, model.shape.context).to_json()
            converter = worker_command(python, POOLING_WORKER)
            converter += options(tokenizer=out / GgufTask.TOKENIZER, facts=facts, facts_key=GgufTask.KEY)
        elif model.drafts_by and (drafted := self.job.drafts_for):
            target = source / "target"
            target.mkdir(exist_ok=True)
            write_atomically(target / "config.json", json.dumps(drafters.target_config(drafted)))
            write_atomically(source / "config.json", json.dumps(drafters.plain_config(model)))
            converter = (*worker_command(python, DRAFTER_WORKER), *options(target=target))
        else:
            keeps_window = "sliding_window" in carried_keys(model, self.setup.context)
            converter = worker_command(python, GENERATOR_WORKER)
            converter += options(window=keeps_window, rules=_rules_for_header(model))
        converter += options(tree=script.parent, source=source)
        first = source / "first-pass.gguf" if has_second_pass(self.setup) else out / CONVERTED
        # transformers saves a model without its multi-token prediction heads, and keeps them in its config.
        lacks_heads = not model.weights.prediction_layers and not has_prediction_heads(source)
        outtype = "q8_0" if self.setup.quantize else plain
        yield (*converter, *options(outfile=first, outtype=outtype, no_mtp=lacks_heads))
        if has_second_pass(self.setup):
            quantizer = (*binary.without_driver(engine.executable), *binary.quantizer(engine.executable))
            yield (*quantizer, "--allow-requantize", str(first), str(out / CONVERTED), self._file_type)


def _rules_for_header(model: Model) -> str:
    """What the model's own files say. The user's defaults must not stay in a copy that later starts use."""
    rules = read_answer_rules(replace(model, presets=replace(model.presets, defaults={})))
    sampling = {GGUF_SAMPLING_KEYS.get(name, name): value for name, value in rules.sampling.items()}
    return json.dumps({"end_tokens": list(rules.end_tokens), "sampling": sampling})


def has_second_pass(setup: Setup) -> bool:
    """The converter cannot write K-quants. They are made from Q8_0, which takes half the disk of 16 bits."""
    return setup.quantize not in (None, "8bit")
