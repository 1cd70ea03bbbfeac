"""One request at a time, for models such as T5, whose encoder reads the prompt and whose decoder replies."""

import warnings
from typing import Any

import torch

from launcher.workers.openai_api.sequence import Sequence

from .serial import choose_for, forced_choice

# We choose each token, so transformers must not search, penalise or cut the reply on top of that.
OUR_CHOICE = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "forced_eos_token_id": None,
    "max_length": None,
}
LOWEST_LOGIT = -1e4  # in place of minus infinity, which JSON has no word for


class EncoderDecoderRunner:
    """Runs `generate` with our sampler. The model's other settings apply, such as its banned tokens."""

    def __init__(self, model: Any) -> None:
        self._model = model
        config = model.generation_config
        for name, value in OUR_CHOICE.items():
            setattr(config, name, value)
        # A client may ask for less than the model's min_length.
        warnings.filterwarnings("ignore", "Unfeasible length")
        self._eos = config.eos_token_id
        first = config.decoder_start_token_id
        if first is None:
            first = config.bos_token_id
        self._start = [token for token in (first, config.forced_bos_token_id) if token is not None]

    def answer(self, sequence: Sequence) -> None:
        choose = choose_for(sequence)
        device = self._model.device
        self._model.generation_config.eos_token_id = self._eos if sequence.stops_at_eos else None
        prompt = torch.tensor([sequence.prompt.tokens], device=device)
        sequence.begin_at(0)
        self._model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            decoder_input_ids=torch.tensor([self._start], device=device),
            max_new_tokens=max(1, sequence.max_tokens),
            use_cache=True,
            **forced_choice(lambda logits: choose(logits.clamp(min=LOWEST_LOGIT))),
        )
        if not sequence.ended:
            sequence.finish("stop")
