"""One request at a time, for models whose cache cannot be shared: vision, hybrid and remote-code models."""

import inspect
import traceback
from typing import Any

import torch
from transformers import GenerationConfig, cache_utils

from ..openai_api.sequence import Sequence, WaitingQueue
from .sampler import extend


class SerialRunner:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._is_native = type(model).__module__.startswith("transformers.")
        self._accepted = inspect.signature(model.forward).parameters
        model.generation_config = GenerationConfig()  # Its penalties would be applied on top of ours.
        _keep_only_windows()

    def run(self, queue: WaitingQueue) -> None:
        while sequence := queue.take(wait=True):
            try:
                (self._generate if self._is_native else self._decode)(sequence)
            except (ValueError, torch.cuda.OutOfMemoryError) as error:  # Others may leave the GPU unusable.
                traceback.print_exc()
                sequence.fail(str(error))

    def _generate(self, sequence: Sequence) -> None:
        """transformers knows each family's cache and positions; we only choose the tokens."""

        def choose(_: Any, logits: Any) -> Any:
            _advance(sequence, logits[0])
            chosen = torch.full_like(logits, -torch.inf)
            chosen[0, sequence.tokens[_known(sequence) - 1]] = 0
            return chosen

        tokens = self._tensor(sequence.tokens[: _known(sequence)])
        inputs = {"attention_mask": torch.ones_like(tokens)}
        inputs |= {name: self._moved(value) for name, value in sequence.prompt.image_inputs.items()}
        self._model.generate(
            input_ids=tokens,
            max_new_tokens=max(1, sequence.max_tokens) + len(sequence.tokens) - _known(sequence),
            do_sample=False,
            logits_processor=[choose],
            stopping_criteria=[lambda *_, **__: torch.tensor([sequence.ended], device=tokens.device)],
            **inputs,
        )
        if not sequence.ended:
            sequence.finish("stop")

    def _decode(self, sequence: Sequence) -> None:
        """Old model code fails inside today's `generate`, but takes back whatever cache it returned."""
        cache: dict[str, Any] = {}
        cached = 0
        while not sequence.ended:
            length = _known(sequence)
            optional = {"attention_mask": [1] * length, "position_ids": list(range(cached, length))}
            output = self._model(
                input_ids=self._tensor(sequence.tokens[cached:length]),
                use_cache=True,
                return_dict=True,
                **{name: self._tensor(row) for name, row in optional.items() if name in self._accepted},
                **cache,
            )
            cache = {name: output[name] for name in ("past_key_values", "cache") if name in output}
            cached = length if cache else 0
            _advance(sequence, output["logits"][0, -1])

    def _tensor(self, row: list[int]) -> Any:
        return torch.tensor([row], device=self._model.device)

    def _moved(self, value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        return value.to(self._model.device, self._model.dtype if value.is_floating_point() else None)


def _known(sequence: Sequence) -> int:
    """The tokens that the model is shown. A prompt that is being scored is shown one token at a time."""
    return sequence.scored if sequence.is_scoring else len(sequence.tokens)


def _advance(sequence: Sequence, logits: Any) -> None:
    extend(sequence, logits)
    if sequence.is_unread and not sequence.ended:  # Waiting would hold up every other request.
        sequence.fail("The client is not reading its stream.", 408)


def _keep_only_windows() -> None:
    """A sliding layer keeps its window as a view, which holds on to the whole prompt's keys and values."""
    sliding = cache_utils.DynamicSlidingWindowLayer
    update = sliding.update

    def update_and_copy(layer: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
        states = update(layer, keys, *arguments, **options)
        if keys.shape[-2] > layer.sliding_window:
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        return states

    sliding.update = update_and_copy
