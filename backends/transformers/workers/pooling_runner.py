"""Embeds or scores batches of inputs, each in one forward pass."""

import traceback
from array import array
from typing import Any

import torch

from launcher.workers.openai_api.batches import Batch, BatchQueue, Input

from .heads import Head

NOT_FINITE = "The outputs contain NaN or infinity: the weights are damaged, or overflow in this dtype."


class PoolingRunner:
    def __init__(self, model: Any, head: Head, tokenizer: Any) -> None:
        self._model = model
        self._head = head
        config = model.config.get_text_config()
        config.use_cache = False
        if getattr(config, "pad_token_id", None) is None:  # By this, a decoder finds the token to score.
            unused = model.get_input_embeddings().weight.shape[0] - 1
            config.pad_token_id = unused if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self._padding = max(0, config.pad_token_id)
        self.compute([Input(array("i", tokenizer.encode("a")))])  # A broken model fails the start.

    def run(self, queue: BatchQueue) -> None:
        while batch := queue.take():
            try:
                self._answer(batch)
            except (ValueError, torch.cuda.OutOfMemoryError) as error:  # Others may leave the GPU unusable.
                traceback.print_exc()
                for submission, _ in batch:
                    submission.fail(str(error))

    def compute(self, inputs: list[Input]) -> Any:
        """A row for each input, on the CPU. Padding goes on the right, where it moves no position."""
        device = self._model.device
        bounds = torch.tensor([(input.unpooled, input.length) for input in inputs])
        positions = torch.arange(max(input.length for input in inputs))
        is_token = positions < bounds[:, 1:]
        columns = {
            "input_ids": _padded([input.tokens for input in inputs], is_token, self._padding),
            "attention_mask": is_token.long(),
        }
        if any(input.segments for input in inputs):
            segments = [input.segments or array("i", [0]) * input.length for input in inputs]
            columns["token_type_ids"] = _padded(segments, is_token, 0)
        output = self._model(**{name: column.to(device) for name, column in columns.items()})
        return self._head(output, (is_token & (positions >= bounds[:, :1])).to(device)).cpu()

    def _answer(self, batch: Batch) -> None:
        rows = self.compute([input for _, input in batch])
        are_finite = rows.isfinite().all(1).tolist()
        if not all(are_finite):
            print(f"Error: {NOT_FINITE}", flush=True)
        for (submission, input), row, is_finite in zip(batch, rows.numpy(), are_finite, strict=True):
            if is_finite:
                submission.finish(input, row.tobytes())
            else:
                submission.fail(NOT_FINITE)


def _padded(rows: "list[array[int]]", is_token: Any, padding: int) -> Any:
    values = torch.frombuffer(bytearray().join(rows), dtype=torch.int32).long()
    return torch.full(is_token.shape, padding).masked_scatter_(is_token, values)
