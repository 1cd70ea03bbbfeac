"""Runs upstream's converter, and then its quantiser."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.backend import (
    ConversionCost,
    Environment,
    GgufTask,
    Job,
    Needs,
    PythonNeeds,
    Setup,
    StokerError,
    Workspace,
    options,
    run_task,
    worker_command,
)

from ... import common
from ..install import binary
from ..install.source_tree import SourceDownload
from .convertible import has_projector
from .tensor_fixes import drop_masks, has_prediction_heads

CONVERTED = "model.gguf"
PROJECTOR = "mmproj-model.gguf"
PLAIN_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
QUANTIZED_TYPES = {"8bit": "Q8_0", "6bit": "Q6_K", "5bit": "Q5_K_M", "4bit": "Q4_K_M"}
# transformers saves these without their multi-token prediction heads, and the converter must then be told.
WITH_PREDICTION_HEADS = ("qwen3_5", "qwen3_next")
WITH_OLD_CONFIG_KEYS = ("gpt_neox",)  # The converter reads rotary_pct, which transformers 5 renames.
POOLING_WORKER = Path(__file__).parents[1] / "workers" / "gguf_pooling.py"


@dataclass(frozen=True)
class GgufConverter:
    job: Job
    setup: Setup
    cost: ConversionCost

    @property
    def needs(self) -> tuple[Needs, ...]:
        has_old_keys = self.job.model.model_type in WITH_OLD_CONFIG_KEYS
        extra = "transformers4" if has_old_keys or common.has_old_code(self.job.model) else "transformers"
        library = "transformers>=4.57,<5" if has_old_keys else "transformers>=4.57"
        accepts = ("torch>=2.6", library, "sentencepiece", "protobuf", "requests")
        return PythonNeeds.for_tool(self.job, extra, accepts), SourceDownload()

    @property
    def target(self) -> str:
        kind = QUANTIZED_TYPES.get(self.setup.quantize or "") or PLAIN_TYPES[self.setup.dtype].upper()
        if self.job.model.pooling:
            return f"GGUF {kind} to {self.job.model.task}"
        return f"GGUF {kind}{' with a projector' if has_projector(self.job.model) else ''}"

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
        converter: tuple[str, ...] = (str(python), str(script), str(source))
        plain = PLAIN_TYPES[self.setup.dtype]
        if has_projector(model):
            yield (*converter, *options(mmproj=True, outfile=out / PROJECTOR, outtype=plain))
        if model.pooling:
            facts = GgufTask(model.task, model.pooling, model.shape.context).to_json()
            places = options(tree=script.parent, source=source, tokenizer=out / GgufTask.TOKENIZER)
            converter = (*worker_command(python, POOLING_WORKER), *places)
            converter += options(facts=facts, facts_key=GgufTask.KEY)
        first = source / "first-pass.gguf" if has_second_pass(self.setup) else out / CONVERTED
        lacks_heads = model.text_type.startswith(WITH_PREDICTION_HEADS) and not has_prediction_heads(source)
        outtype = "q8_0" if self.setup.quantize else plain
        yield (*converter, *options(outfile=first, outtype=outtype, no_mtp=lacks_heads))
        if has_second_pass(self.setup):
            quantizer = (*binary.without_driver(engine.executable), *binary.quantizer(engine.executable))
            kind = QUANTIZED_TYPES[str(self.setup.quantize)]
            yield (*quantizer, "--allow-requantize", str(first), str(out / CONVERTED), kind)


def has_second_pass(setup: Setup) -> bool:
    """The converter cannot write K-quants. They are made from Q8_0, which takes half the disk of 16 bits."""
    return setup.quantize not in (None, "8bit")
