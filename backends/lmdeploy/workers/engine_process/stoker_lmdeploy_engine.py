"""Patches for the process in which lmdeploy samples. It cannot import the rest of the worker."""

import importlib
from typing import Any


def penalise_the_prompt_too() -> None:
    """Its repetition penalty leaves the prompt out, and falls on the token that pads a batch."""
    sampling: Any = importlib.import_module("lmdeploy.pytorch.strategies.ar.sampling")
    numpy = importlib.import_module("numpy")
    gather_as_published = sampling._gather_generated_ids

    def gather(pad_id: int, sequences: list[Any], inputs: Any) -> Any:
        if inputs.repetition_penalty is None:
            return gather_as_published(pad_id, sequences, inputs)
        seen = [numpy.flatnonzero(numpy.bincount(sequence.valid_ids)) for sequence in sequences]
        longest = max(map(len, seen))
        return numpy.stack([numpy.resize(tokens, longest) for tokens in seen])  # A repeat is penalised once.

    sampling._gather_generated_ids = gather


def run_engine(*arguments: Any, **options: Any) -> None:
    """Takes the place of the process's own first function."""
    penalise_the_prompt_too()
    engine = importlib.import_module("lmdeploy.pytorch.engine.mp_engine.zmq_engine").ZMQMPEngine
    engine._mp_proc(*arguments, **options)
