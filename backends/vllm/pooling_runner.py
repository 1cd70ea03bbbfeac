"""Embedding and reranking, with vLLM's pooling runner."""

import json

from launcher.backend import Job, Model, options, require

from .. import common
from ..pooling_limits import MODES, refuse, unusual_pooling

CONCURRENCY = 256  # It counts each input as a request, and most are short.
# If it cannot make a dense layer, it logs that and serves without any.
DENSE_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
FATAL_OUTPUT = {"ST projector loading failed": "architecture-unsupported"}
ALIASES = {"--pooler-config": ("--pooler-config.seq-pooling-type", "--pooler-config.pooling-type")}


def require_exact(job: Job, table: str, finds_dense: bool) -> None:
    """Refuse a model that would give other vectors or scores. `table`: the release's architectures."""
    model = job.model
    pooling = model.pooling
    assert pooling is not None
    is_listed = model.architecture in common.architectures(f"{table}-pooling")
    require.architecture(job, model.architecture, is_listed or _embeds_as_decoder(model, table))
    refuse(job, unusual_pooling(pooling))
    if any(not finds_dense or layer.activation not in DENSE_ACTIVATIONS for layer in pooling.dense):
        refuse(job, "this model's dense layers")


def _embeds_as_decoder(model: Model, table: str) -> bool:
    """A model's own code may have changed its attention."""
    generator = model.architecture.removesuffix("Model").removesuffix("ForCausalLM") + "ForCausalLM"
    return model.task == "embed" and not model.needs_code and generator in common.architectures(table)


def task_options(job: Job) -> tuple[str, ...]:
    """It does not read the pooling from every layout that sentence-transformers saves."""
    pooling = job.model.pooling
    assert pooling is not None
    config = json.dumps({"seq_pooling_type": MODES[pooling.modes[0]].upper()}) if pooling.modes else None
    return (*options(runner="pooling"), *job.arguments.other_options(ALIASES, pooler_config=config))
