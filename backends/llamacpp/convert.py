"""From safetensors to GGUF, with upstream's own converter."""

from dataclasses import dataclass
from pathlib import Path

from launcher.backend import (
    Environment,
    Job,
    Needs,
    PythonNeeds,
    Setup,
    StokerError,
    Workspace,
    options,
    run_task,
)

from .. import common
from . import binary
from .checkpoint import drop_masks, has_prediction_heads
from .source import Source

CONVERTED = "model.gguf"
PLAIN_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
QUANTIZED_TYPES = {"8bit": "Q8_0", "4bit": "Q4_K_M"}
# transformers saves these without their multi-token prediction heads, and the converter must then be told.
WITH_PREDICTION_HEADS = ("qwen3_5", "qwen3_next")


@dataclass(frozen=True)
class GgufConverter:
    needs: tuple[Needs, ...]
    expects_prediction_heads: bool = False

    @classmethod
    def for_job(cls, job: Job) -> "GgufConverter":
        extra = "transformers4" if common.has_old_code(job.model) else "transformers"
        accepts = ("torch>=2.6", "transformers>=4.57", "sentencepiece", "protobuf", "requests")
        python = PythonNeeds.for_tool(job, extra, accepts)
        return cls((python, Source()), job.model.text_type.startswith(WITH_PREDICTION_HEADS))

    def target(self, setup: Setup) -> str:
        return f"GGUF {QUANTIZED_TYPES.get(setup.quantize or '') or PLAIN_TYPES[setup.dtype].upper()}"

    def convert(
        self,
        source: Path,
        out: Path,
        setup: Setup,
        tools: tuple[Environment, ...],
        engine: Environment,
        workspace: Workspace,
    ) -> None:
        python, script = (str(tool.executable) for tool in tools)
        # The converter writes Q8_0 itself; K-quants take a second pass.
        first = source / "whole.gguf" if setup.quantize == "4bit" else out / CONVERTED
        kind = "q8_0" if setup.quantize == "8bit" else PLAIN_TYPES[setup.dtype]
        env = {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(source / "modules"), "CUDA_VISIBLE_DEVICES": ""}
        with workspace.reporter.stage("convert", f"Converting to {self.target(setup)}") as stage:
            drop_masks(source)
            lacks_heads = self.expects_prediction_heads and not has_prediction_heads(source)
            flags = options(outfile=first, outtype=kind, no_mtp=lacks_heads)
            try:
                command = [python, script, str(source), *flags]
                run_task(command, workspace, stage, cause="conversion-failed", env=env, cwd=out)
            except StokerError as error:
                # What this converter calls a missing or misshapen tensor, another engine may load.
                raise error if error.scope == "host" else error.with_cause("conversion-failed") from None
            if setup.quantize == "4bit":
                command = [
                    *binary.quantizer(engine.executable),
                    str(first),
                    str(out / CONVERTED),
                    QUANTIZED_TYPES["4bit"],
                ]
                run_task(command, workspace, stage, cause="conversion-failed", cwd=out)
