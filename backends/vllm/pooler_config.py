"""Embedding and reranking, with vLLM's pooling runner."""

import json

from launcher.backend import Job, Model, options, require
from launcher.backend.api import PoolingApi

from .. import common

CONCURRENCY = 256  # It counts each input as a request, and most are short.
# If it cannot make a dense layer, it logs that and serves without any.
DENSE_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
FATAL_OUTPUT = {"ST projector loading failed": "architecture-unsupported"}
ALIASES = {"--pooler-config": ("--pooler-config.seq-pooling-type", "--pooler-config.pooling-type")}


class VllmPoolingApi(PoolingApi):
    def classify_route(self) -> str:
        return "/classify"


def require_exact(job: Job, table: str, finds_dense: bool) -> None:
    """Refuse a model that would give other vectors or scores. `table`: the release's architectures."""
    model = job.model
    pooling = model.pooling
    assert pooling is not None
    is_listed = model.architecture in common.architectures(f"{table}-pooling")
    require.architecture(job, model.architecture, is_listed or _embeds_as_decoder(model, table))
    loses_dense = any(not finds_dense or layer.activation not in DENSE_ACTIVATIONS for layer in pooling.dense)
    common.require_exact_pooling(job, "this model's dense layers" if loses_dense else None)


def _embeds_as_decoder(model: Model, table: str) -> bool:
    """Whether it is a plain decoder that embeds. A model's own code may have changed its attention."""
    generator = model.architecture.removesuffix("Model").removesuffix("ForCausalLM") + "ForCausalLM"
    embeds = model.pooling is not None and bool(model.pooling.modes)
    return embeds and not model.needs_code and generator in common.architectures(table)


def task_options(job: Job) -> tuple[str, ...]:
    """The flags to embed or rerank. vLLM does not find the pooling in every layout of the files."""
    config = None
    if job.model.pooling and job.model.pooling.modes:
        config = json.dumps({"seq_pooling_type": common.POOLING_MODES[job.model.pooling.modes[0]].upper()})
    flags = options(runner="pooling")
    if job.model.pooling and (scoring := job.model.pooling.scoring):
        # The gateway scores the last hidden state. But vLLM would refuse a checkpoint's unused head.
        flags += options(convert="classify" if scoring.has_own_head else "embed")
    return (*flags, *job.arguments.other_options(ALIASES, pooler_config=config))
