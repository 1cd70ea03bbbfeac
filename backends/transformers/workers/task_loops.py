"""Joins a loaded model to the routes of its task, and to the loop that answers them."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from launcher.workers.openai_api.batches import BatchQueue
from launcher.workers.openai_api.generation_service import TokenService
from launcher.workers.openai_api.pooling_service import PoolingService
from launcher.workers.openai_api.prompts import PromptBuilder
from launcher.workers.openai_api.service_setup import make_service

from .batching.packed import PackedModel
from .batching.scheduler import Scheduler
from .encoder_decoder import EncoderDecoderRunner
from .heads import score_head, vector_head
from .loading import load_processor
from .pooling_runner import PoolingRunner
from .serial import SerialRunner, answer_each


@dataclass(frozen=True)
class TaskLoop:
    service: TokenService
    run: Callable[[], None]
    mode: str  # for the log


def generation_loop(options: argparse.Namespace, model: Any, tokenizer: Any) -> TaskLoop:
    processor = load_processor(options.model) if options.images else None
    has_encoder = bool(getattr(model.config, "is_encoder_decoder", False))
    service = make_service(options, tokenizer, _vocabulary(model), processor, has_encoder)
    capacity = max(options.cache_tokens, options.context)
    if batched := None if options.serial else PackedModel.if_possible(model, options.context, capacity):
        scheduler = Scheduler(batched, capacity, options.concurrency, batched.cache)
        return TaskLoop(service, partial(scheduler.run, service.queue), "batching")
    runner = EncoderDecoderRunner(model) if has_encoder else SerialRunner(model)
    return TaskLoop(service, partial(answer_each, service.queue, runner.answer), "one request at a time")


def pooling_loop(options: argparse.Namespace, model: Any, tokenizer: Any) -> TaskLoop:
    pooling = options.pooling
    head = (
        vector_head(pooling, options.model, model.device) if options.task == "embed" else score_head(pooling)
    )
    queue = BatchQueue(options.batch_tokens, options.concurrency)
    service = PoolingService(options, PromptBuilder(tokenizer, _vocabulary(model)), queue)
    return TaskLoop(service, partial(PoolingRunner(model, head, tokenizer).run, queue), "batching by length")


def _vocabulary(model: Any) -> int:
    return int(model.get_input_embeddings().weight.shape[0])
