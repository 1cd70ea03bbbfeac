"""The MII engine: its ragged model behind our own scheduler and HTTP layer.

MII's pipeline and server are not used, so none of their ZeroMQ and gRPC sockets is ever opened.
"""

import argparse
import importlib
import os
import signal
from collections.abc import Iterator
from typing import Any

from ...transformers.workers.sizes import STEP_TOKENS
from ...transformers.workers.transformers_server import common_parser

SMALLEST_QUERY_BLOCK = 64
EMBEDDINGS = ("model.embed_tokens.weight", "transformer.word_embeddings.weight")
OUTPUT_LAYER = "lm_head.weight"


def main(arguments: list[str]) -> None:
    options = parse(arguments)
    from launcher.workers.openai_api import service_setup
    from launcher.workers.openai_api.http_server import serve_in_background

    from ...transformers.workers.batching.scheduler import Scheduler

    tokenizer = service_setup.load_tokenizer(options.model, options.trust_remote_code)
    model = MiiModel(_load(options))
    # Only now: while loading, Python must unwind to release a build lock.
    signal.signal(signal.SIGINT, lambda *_: os._exit(0))
    service = service_setup.make_service(options, tokenizer, len(tokenizer))
    serve_in_background(service.routes(), options.port)
    print(f"Listening on port {options.port}", flush=True)
    Scheduler(model, options.cache_tokens, options.concurrency).run(service.queue)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = common_parser("mii engine")
    parser.add_argument("--blocks", type=int, required=True)
    parser.add_argument("--quantization-mode", choices=("wf6af16",))
    return parser.parse_args(arguments)


def model_config(options: argparse.Namespace) -> Any:
    # The count of sequences also sizes an unchecked buffer, with one entry for each block of new tokens.
    blocks = options.concurrency + STEP_TOKENS // SMALLEST_QUERY_BLOCK
    limits = {
        "max_context": options.context,
        "max_ragged_batch_size": max(STEP_TOKENS, blocks),
        "max_ragged_sequence_count": blocks,
        # Left to itself it takes all the free memory of the card.
        "memory_config": {"mode": "allocate", "size": options.blocks},
    }
    return importlib.import_module("mii.config").ModelConfig(
        model_name_or_path=str(options.model),
        tensor_parallel=1,
        max_length=options.context,
        quantization_mode=options.quantization_mode,
        inference_engine_config={"state_manager": limits},
    )


def supply_tied_output_layers() -> None:
    """Patch DeepSpeed to use the embeddings as a tied output layer, which it does for only a few models."""
    reader = importlib.import_module("deepspeed.inference.v2.checkpoint").HuggingFaceCheckpointEngine
    read_stored = reader.parameters

    def parameters(self: Any) -> Iterator[tuple[str, Any]]:
        embeddings = None
        is_stored = False
        for name, tensor in read_stored(self):
            if name in EMBEDDINGS:
                embeddings = tensor
            is_stored |= name == OUTPUT_LAYER
            yield name, tensor
        if embeddings is not None and not is_stored and self.model_config.tie_word_embeddings:
            yield OUTPUT_LAYER, embeddings

    reader.parameters = parameters


def _load(options: argparse.Namespace) -> Any:
    import torch.distributed

    # A group of one, formed through a file: torch's usual rendezvous listens on every interface.
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    store = torch.distributed.FileStore("rendezvous", 1)
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    supply_tied_output_layers()
    # DeepSpeed would first build these while it tries a norm, and report a failed build as a wrong dtype.
    importlib.import_module("deepspeed.ops.op_builder").InferenceCoreBuilder().load()
    return importlib.import_module("mii.modeling.models").load_model(model_config(options))


class MiiModel:
    most_scored_tokens = 1  # It gives only the logits after a chunk's last token.

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._known: set[int] = set()

    def forward(self, chunks: list[Any]) -> Any:
        import torch

        sequence_ids = [chunk.sequence_id for chunk in chunks]
        self._known.update(sequence_ids)
        tokens = [torch.tensor(chunk.tokens) for chunk in chunks]
        with torch.no_grad():
            # As MII calls it: DeepSpeed's own check compares a number with a list, and always raises.
            return self._engine.put(sequence_ids, tokens, do_checks=False)

    def release(self, sequence_id: int) -> None:
        if sequence_id in self._known:
            self._known.remove(sequence_id)
            self._engine.flush(sequence_id)
