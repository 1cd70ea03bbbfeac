"""Joins a loaded model to the routes of its task, and to the loop that answers them."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..openai_api.batches import BatchQueue
from ..openai_api.pooling_service import PoolingService
from ..openai_api.pretrained import make_service
from ..openai_api.prompts import PromptBuilder
from ..openai_api.service import TokenService
from .encoder_decoder import EncoderDecoderRunner
from .heads import score_head, vector_head
from .loading import load_processor
from .packed import PackedModel
from .pooler import Pooler
from .scheduler import Scheduler
from .serial import SerialRunner, answer_each


@dataclass(frozen=True)
class Engine:
    service: TokenService
    run: Callable[[], None]
    mode: str  # for the log


def generating_engine(options: argparse.Namespace, model: Any, tokenizer: Any) -> Engine:
    processor = load_processor(options.model) if options.images else None
    has_encoder = bool(getattr(model.config, "is_encoder_decoder", False))
    service = make_service(options, tokenizer, _vocabulary(model), processor, has_encoder)
    capacity = max(options.cache_tokens, options.context)
    if batched := None if options.serial else PackedModel.if_possible(model, options.context, capacity):
        scheduler = Scheduler(batched, capacity, options.concurrency, batched.cache)
        return Engine(service, partial(scheduler.run, service.queue), "batching")
    runner = EncoderDecoderRunner(model) if has_encoder else SerialRunner(model)
    return Engine(service, partial(answer_each, service.queue, runner.answer), "one request at a time")


def pooling_engine(options: argparse.Namespace, model: Any, tokenizer: Any) -> Engine:
    pooling = options.pooling
    head = (
        vector_head(pooling, options.model, model.device) if options.task == "embed" else score_head(pooling)
    )
    queue = BatchQueue(options.batch_tokens, options.concurrency)
    service = PoolingService(options, PromptBuilder(tokenizer, _vocabulary(model)), queue)
    return Engine(service, partial(Pooler(model, head, tokenizer).run, queue), "batching by length")


def _vocabulary(model: Any) -> int:
    return int(model.get_input_embeddings().weight.shape[0])
