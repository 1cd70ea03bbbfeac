"""One request at a time, for models whose cache cannot be shared: vision, hybrid and remote-code models."""

import inspect
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig, cache_utils

from launcher.workers.openai_api.sequence import Sequence, WaitingQueue

from .attention import widen_unmasked
from .chunked_prefill import Abandoned, ChunkedPrefill
from .image_features import ImageEncoder, PromptImages
from .last_conversation import LastConversation, Past, continued
from .sampler import extend
from .trial import are_alike, trial_tokens

Choose = Callable[[Any], tuple[int, bool]]  # from logits: the next token, and whether it is the last
# `generate` would encode all the images at once if it saw these.
PIXELS = ("pixel_values", "pixel_attention_mask", "pixel_values_images", "image_patches")


class Reading(NamedTuple):
    """What goes with a prompt's tokens."""

    image_inputs: dict[str, Any]  # from the processor, for the whole prompt
    images: PromptImages | None = None  # if they are encoded one at a time
    is_wanted: Callable[[], bool] = lambda: True


def answer_each(queue: WaitingQueue, answer: Callable[[Sequence], None]) -> None:
    while sequence := queue.take(wait=True):
        try:
            answer(sequence)
        except (ValueError, torch.cuda.OutOfMemoryError) as error:  # Others may leave the GPU unusable.
            traceback.print_exc()
            sequence.fail(str(error))


def choose_for(sequence: Sequence) -> Choose:
    def choose(logits: Any) -> tuple[int, bool]:
        extend(sequence, logits)
        if sequence.is_unread and not sequence.ended:  # Waiting would hold up every other request.
            sequence.fail("The client is not reading its stream.", 408)
        return sequence.tokens[sequence.known - 1], sequence.ended

    return choose


def forced_choice(choose: Choose) -> dict[str, Any]:
    """Options that make transformers' `generate` take the tokens that we choose."""
    is_last = False

    def force(_: Any, logits: Any) -> Any:
        nonlocal is_last
        token, is_last = choose(logits[0])
        chosen = torch.full_like(logits, -torch.inf)
        chosen[0, token] = 0
        return chosen

    def stops(tokens: Any, *_: Any, **__: Any) -> Any:
        return torch.tensor([is_last], device=tokens.device)

    return {"do_sample": False, "logits_processor": [force], "stopping_criteria": [stops]}


class SerialRunner:
    def __init__(self, model: Any, step_tokens: int | None = None) -> None:
        """Without `step_tokens`, each prompt is read whole."""
        self._model = model
        self._is_native = type(model).__module__.startswith("transformers.")
        self._accepted = inspect.signature(model.forward).parameters
        model.generation_config = GenerationConfig()  # Its penalties would be applied on top of ours.
        _keep_only_windows()
        widen_unmasked(model)
        self.last = LastConversation()
        self._prefill = ChunkedPrefill(model, step_tokens) if step_tokens else None
        self._continues = self._can_continue()
        if not self._continues:
            self._prefill = None
        can_encode = self._prefill and ImageEncoder.is_possible(model)
        self._encoder = ImageEncoder(model, self._moved) if can_encode else None

    def answer(self, sequence: Sequence) -> None:
        prompt = sequence.prompt
        # A prompt that is being scored is shown one token at a time.
        tokens = sequence.tokens[: sequence.known]
        images = (
            PromptImages(self._encoder, prompt, sequence.cache_salt)
            if self._encoder and prompt.images
            else None
        )

        def as_cached(tokens: list[int]) -> list[int]:
            return sequence.salted(images.marked(tokens) if images else tokens)

        is_whole = bool(prompt.image_inputs) and images is None
        keeps = self._continues and not is_whole
        past = Past()
        if keeps:
            past = continued(
                self.last.past, as_cached(tokens), self._model.config.get_text_config(), bool(self._prefill)
            )
        self.last.past = Past()  # The plan has room for one cache.
        sequence.begin_at(len(past.tokens))
        steps = max(1, sequence.max_tokens) + len(sequence.tokens) - len(tokens)
        reading = Reading(prompt.image_inputs, images, is_wanted=lambda: not sequence.ended)
        try:
            self._extend(tokens, past, choose_for(sequence), steps, reading)
        except Abandoned:
            return
        if not sequence.ended:
            sequence.finish("stop")
        if keeps and not sequence.failed:
            self.last.past = Past(as_cached(past.tokens), past.cache)

    def _can_continue(self) -> bool:
        """Test whether a cache can be reused. Some recurrent layers lose their state on several tokens."""
        tokens, past = trial_tokens(self._model), Past()
        try:
            expected = self._logits_after(tokens, Past())
            self._logits_after(tokens[:4], past)
            past.cut(3)
            if are_alike(self._model, self._logits_after(tokens, past), expected):
                self.last.example = past
                return True
            reason = "a trial gave other logits than the whole prompt"
        except Exception as error:  # A model's own code may raise anything.
            reason = repr(error)
        print(f"Conversations are read whole, from their start: {reason}", flush=True)
        return False

    def _logits_after(self, tokens: list[int], past: Past) -> Any:
        seen = []

        def note(logits: Any) -> tuple[int, bool]:
            seen.append(logits)
            return tokens[0], True

        self._extend(tokens, past, note, 1, Reading({}))
        return seen[0]

    def _extend(self, tokens: list[int], past: Past, choose: Choose, steps: int, reading: Reading) -> None:
        """Prefill the tokens that `past` lacks, then decode. `past` is updated with all of them."""
        if not self._is_native:
            self._decode(list(tokens), past, choose)
            return
        # `generate` knows each family's cache and positions.
        row = self._tensor(tokens)
        inputs = {"attention_mask": torch.ones_like(row)}
        for name, value in reading.image_inputs.items():
            if not (reading.images and name in PIXELS):
                inputs[name] = self._moved(value)
        with ExitStack() as stack:
            if self._prefill and (reading.images or not reading.image_inputs):
                stack.enter_context(self._prefill.after(past, reading.images, reading.is_wanted))
            else:
                inputs |= past.cache
            output = self._model.generate(
                input_ids=row,
                max_new_tokens=steps,
                return_dict_in_generate=True,
                **forced_choice(choose),
                **inputs,
            )
        past.take_from(output, output["sequences"][0, :-1].tolist())

    def _decode(self, tokens: list[int], past: Past, choose: Choose) -> None:
        """Decode by calling the model directly, for remote code that is too old for `generate`."""
        is_last = False
        while not is_last:
            cached, length = len(past.tokens), len(tokens)
            optional = {"attention_mask": [1] * length, "position_ids": list(range(cached, length))}
            output = self._model(
                input_ids=self._tensor(tokens[cached:]),
                use_cache=True,
                return_dict=True,
                **{name: self._tensor(row) for name, row in optional.items() if name in self._accepted},
                **past.cache,
            )
            past.take_from(output, tokens)
            token, is_last = choose(output["logits"][0, -1])
            tokens.append(token)

    def _tensor(self, row: list[int]) -> Any:
        return torch.tensor([row], device=self._model.device)

    def _moved(self, value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        return value.to(self._model.device, self._model.dtype if value.is_floating_point() else None)


@cache
def _keep_only_windows() -> None:
    """Patch sliding layers to copy their window. As a view it keeps the whole prompt's cache alive."""
    sliding = cache_utils.DynamicSlidingWindowLayer
    update = sliding.update

    def update_and_copy(layer: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
        states = update(layer, keys, *arguments, **options)
        if keys.shape[-2] > layer.sliding_window:
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        return states

    sliding.update = update_and_copy
