"""From safetensors to GGUF, with upstream's own converter."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.backend import (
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
    require,
    run_task,
    worker_command,
)

from .. import common
from . import binary
from .checkpoint import drop_masks, has_prediction_heads
from .source import Source

CONVERTED, PROJECTOR = "model.gguf", "mmproj-model.gguf"
PLAIN_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
QUANTIZED_TYPES = {"8bit": "Q8_0", "6bit": "Q6_K", "5bit": "Q5_K_M", "4bit": "Q4_K_M"}
UNPACKED_FORMATS = ("float-quantized", "int-quantized", "pack-quantized")  # of compressed-tensors
# transformers saves these without their multi-token prediction heads, and the converter must then be told.
WITH_PREDICTION_HEADS = ("qwen3_5", "qwen3_next")
ALWAYS_TIED = ("gemma", "gemma2")  # The converter drops their output layer.
WITH_OLD_CONFIG_KEYS = ("gpt_neox",)  # The converter reads rotary_pct, which transformers 5 renames.


@dataclass(frozen=True)
class GgufConverter:
    needs: tuple[Needs, ...]
    expects_prediction_heads: bool = False
    with_projector: bool = False
    purpose: GgufTask | None = None  # unless it generates

    @classmethod
    def for_job(cls, job: Job) -> "GgufConverter":
        _require_convertible(job)
        has_old_keys = job.model.model_type in WITH_OLD_CONFIG_KEYS
        extra = "transformers4" if has_old_keys or common.has_old_code(job.model) else "transformers"
        library = "transformers>=4.57,<5" if has_old_keys else "transformers>=4.57"
        accepts = ("torch>=2.6", library, "sentencepiece", "protobuf", "requests")
        python = PythonNeeds.for_tool(job, extra, accepts)
        expects_heads = job.model.text_type.startswith(WITH_PREDICTION_HEADS)
        model = job.model
        purpose = GgufTask(model.task, model.pooling, model.shape.context) if model.pooling else None
        return cls((python, Source()), expects_heads, has_projector(model), purpose)

    def target(self, setup: Setup) -> str:
        kind = QUANTIZED_TYPES.get(setup.quantize or "") or PLAIN_TYPES[setup.dtype].upper()
        if self.purpose:
            return f"GGUF {kind} to {self.purpose.task}"
        return f"GGUF {kind}{' with a projector' if self.with_projector else ''}"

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
        first = source / "first-pass.gguf" if has_second_pass(setup) else out / CONVERTED
        env = {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(source / "modules"), "CUDA_VISIBLE_DEVICES": ""}
        with workspace.reporter.stage("convert", f"Converting to {self.target(setup)}") as stage:

            def run(*command: str) -> None:
                try:
                    run_task(command, workspace, stage, cause="conversion-failed", env=env, cwd=out)
                except StokerError as error:
                    # What this converter calls a missing or misshapen tensor, another engine may load.
                    raise error if error.scope == "host" else error.with_cause("conversion-failed") from None

            drop_masks(source)
            converter: tuple[str, ...] = (python, script, str(source))
            plain = PLAIN_TYPES[setup.dtype]
            if self.with_projector:
                run(*converter, *options(mmproj=True, outfile=out / PROJECTOR, outtype=plain))
            if self.purpose:
                converter = _pooling_converter(python, Path(script).parent, source, out, self.purpose)
            lacks_heads = self.expects_prediction_heads and not has_prediction_heads(source)
            run(
                *converter,
                *options(outfile=first, outtype="q8_0" if setup.quantize else plain, no_mtp=lacks_heads),
            )
            if has_second_pass(setup):
                files, kind = (str(first), str(out / CONVERTED)), QUANTIZED_TYPES[str(setup.quantize)]
                quantizer = (*binary.without_driver(engine.executable), *binary.quantizer(engine.executable))
                run(*quantizer, "--allow-requantize", *files, kind)


def _pooling_converter(
    python: str, tree: Path, source: Path, out: Path, purpose: GgufTask
) -> tuple[str, ...]:
    places = options(tree=tree, source=source, tokenizer=out / GgufTask.TOKENIZER)
    facts = options(facts=purpose.to_json(), facts_key=GgufTask.KEY)
    worker = Path(__file__).parent / "workers" / "gguf_pooling.py"
    return (*worker_command(python, worker), *places, *facts)


def has_second_pass(setup: Setup) -> bool:
    """The converter cannot write K-quants. They are made from Q8_0, which takes half the disk of 16 bits."""
    return setup.quantize not in (None, "8bit")


def has_projector(model: Model) -> bool:
    """Whether llama.cpp will have the part of the model that reads images."""
    if model.weights.format == "gguf":
        return model.weights.projector is not None
    return model.vision and model.architecture in common.architectures("llamacpp-projectors")


def _require_convertible(job: Job) -> None:
    model, stored = job.model, job.model.weights.quantization
    if stored and not _can_unpack(stored.method, stored.bits, stored.options):
        message = f"llamacpp does not support {stored.label} checkpoints."
        raise StokerError("quantization-unsupported", message, "Use a GGUF file of this model.")
    # The converter goes by the language model's own class, if a vision model names one.
    names = {model.architecture, *(model.text_config.get("architectures") or ())}
    require.architecture(job, model.architecture, bool(names & common.architectures("llamacpp")))
    merge = model.adapter and model.adapter.merge
    if merge and merge.unties and model.model_type in ALWAYS_TIED:
        message = "llamacpp does not support a Gemma whose adapter gives it an output layer of its own."
        raise StokerError("architecture-unsupported", message, "Use --backend transformers.")
    if model.vision and not has_projector(model) and not job.settings.backend:
        message = "llamacpp does not support this model's images."
        raise StokerError("architecture-unsupported", message, "Use --backend llamacpp, for text alone.")


def _can_unpack(method: str, bits: int, described: Mapping[str, Any]) -> bool:
    if method == "compressed-tensors":
        return described.get("format") in UNPACKED_FORMATS and len(described.get("config_groups") or ()) == 1
    is_plain_gptq = described.get("checkpoint_format", "gptq") in ("gptq", "gptq_v2")
    return method == "fp8" or (method == "gptq" and bits in (2, 4, 8) and is_plain_gptq)
