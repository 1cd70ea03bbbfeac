"""Joins a loaded model to the routes of its task, and answers requests until the process is stopped."""

import argparse
import gc
from typing import Any

from launcher.workers.openai_api.batches import BatchQueue
from launcher.workers.openai_api.generation_service import Route
from launcher.workers.openai_api.http_server import serve_in_background
from launcher.workers.openai_api.pooling_service import PoolingService
from launcher.workers.openai_api.prompts import PromptBuilder
from launcher.workers.openai_api.service_setup import make_service

from .batching.packed import PackedModel
from .batching.saved_prefixes import SavedPrefixes
from .batching.scheduler import Scheduler
from .encoder_decoder import EncoderDecoderRunner
from .heads import score_head, vector_head
from .loading import load_processor
from .pooling_runner import PoolingRunner
from .saved_state import state_routes
from .serial import SerialRunner, answer_each


def serve_generation(options: argparse.Namespace, model: Any, tokenizer: Any) -> None:
    processor = None
    if options.images:
        processor = load_processor(options.model, model.config.model_type)
    has_encoder = bool(getattr(model.config, "is_encoder_decoder", False))
    service = make_service(options, tokenizer, _vocabulary(model), processor, has_encoder)
    capacity = max(options.cache_tokens, options.context)
    batched = None if options.serial else PackedModel.if_possible(model, options.context, capacity)
    queue = service.queue
    routes = service.routes()
    if batched:
        scheduler = Scheduler(batched, capacity, options.concurrency, batched.cache, options.step_tokens)
        routes |= state_routes(SavedPrefixes(scheduler.idle, batched.cache, capacity), queue)
        _listen(routes, options.port, "batching")
        scheduler.run(queue)
    elif has_encoder:
        answer = EncoderDecoderRunner(model).answer
        _listen(routes, options.port, "one request at a time")
        answer_each(queue, answer)
    else:
        runner = SerialRunner(model, options.step_tokens if options.in_chunks else None)
        _listen(routes | state_routes(runner.last, queue), options.port, "one request at a time")
        answer_each(queue, runner.answer)


def serve_pooling(options: argparse.Namespace, model: Any, tokenizer: Any) -> None:
    if options.task == "embed":
        head = vector_head(options.pooling, options.model, model.device)
    else:
        head = score_head(options.pooling)
    queue = BatchQueue(options.batch_tokens, options.concurrency)
    service = PoolingService(options, PromptBuilder(tokenizer, _vocabulary(model)), queue)
    runner = PoolingRunner(model, head, tokenizer)
    _listen(service.routes(), options.port, "batching by length")
    runner.run(queue)


def _listen(routes: dict[str, Route], port: int, mode: str) -> None:
    gc.freeze()  # Garbage collection was off during the start.
    gc.enable()
    serve_in_background(routes, port)
    print(f"Listening on port {port}, {mode}", flush=True)


def _vocabulary(model: Any) -> int:
    return int(model.get_input_embeddings().weight.shape[0])
