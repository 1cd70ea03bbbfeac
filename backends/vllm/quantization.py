"""What vLLM does with quantised weights, by the tables from each release's own code."""

import re

from launcher.backend import Job, Matrix, Model, Scheme, cache_scheme, require

from ..kernel_tables import KernelTable
from ..quantized_layers import QuantizedLayers, matrices_at_load, stored_matrices

AT_LOAD = Scheme("fp8 at load")
PLAIN = Scheme("16-bit", bits=16)
PARTS_OF_JOINED_LAYERS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
NUMBERED_LAYER = re.compile(r"\.\d+(\.|$)")


def layers(job: Job, table: KernelTable, quantize: str | None = None) -> QuantizedLayers:
    """The layers for which it chooses a kernel on an NVIDIA card. `quantize` is as in `Setup`."""
    matrices = stored_matrices(job.model)
    if quantize == "8bit" and not matrices:
        matrices = matrices_at_load(job.model, AT_LOAD)
    return table.layers(job, matrices if job.device.kind == "cuda" else ())


def require_kernels(job: Job, table: KernelTable) -> None:
    stored = job.model.weights.quantization
    if stored is None or stored.legacy:
        return
    if job.device.kind != "cuda":
        require.quantization(job, job.device.kind == "rocm" and stored.method in table.facts["on_rocm"])
    if stored.method == "bitsandbytes":  # Its loader needs a list of each class's joined layers.
        require.quantization(job, job.model.architecture in table.facts["bitsandbytes"])
        if what := _unloadable_bitsandbytes(job.model):
            message = f"vllm does not support bitsandbytes weights {what}."
            job.predict_failure("quantization-unsupported", message)
    layers(job, table).require_kernels(table.where_else)
    asked = cache_scheme(stored)
    if asked and stored.method == "compressed-tensors" and not asked.startswith("fp8"):
        message = f"vllm does not support the {asked} KV cache that the checkpoint asks for."
        job.predict_failure("quantization-unsupported", message)


def _unloadable_bitsandbytes(model: Model) -> str | None:
    """The trait of a bitsandbytes checkpoint that its loader would fail on. None if there is none."""
    stored = model.weights.quantization
    options = stored.options if stored else {}
    storage = options.get("bnb_4bit_quant_storage") or "uint8"
    if storage != "uint8":
        return f"that are stored as {storage}"
    has_packed_experts = any(matrix.split == "experts" and matrix.scheme for matrix in model.weights.matrices)
    if model.shape.experts and not has_packed_experts:  # It expects that, whatever the config says.
        return "whose experts are not quantised one by one"
    skipped = options.get("llm_int8_skip_modules")
    for name in map(str, skipped if isinstance(skipped, list) else ()):
        # It looks for these names among its own layers, which it joins and, beside an encoder, renames.
        if name.endswith(PARTS_OF_JOINED_LAYERS) or (model.vision and NUMBERED_LAYER.search(name)):
            return f"that keep {name} in 16 bits"
    return None


def experts_option(job: Job, table: KernelTable, quantize: str | None) -> str | None:
    """The value of --moe-backend, where vLLM would take FlashInfer's kernels as soon as it finds any nvcc."""
    if not job.model.shape.experts:
        return None
    experts = layers(job, table, quantize).only_experts()
    if not experts.matrices:
        experts = table.layers(job, (Matrix("experts", "experts", scheme=PLAIN),))
    if listed := [kernel.option for kernel in experts.kernels if kernel.option]:
        return listed[0]
    # The tables are for one way of routing, and FlashInfer has floating-point kernels for others.
    has_integers = any(matrix.scheme and "int" in matrix.scheme.values for matrix in experts.matrices)
    is_triton = {kernel.name for kernel in experts.kernels} == {"Triton"}
    return "triton" if is_triton and not has_integers and job.device.capability >= (9, 0) else None
