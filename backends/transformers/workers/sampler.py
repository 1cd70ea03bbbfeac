"""Picks each sequence's next token from its logits."""

from random import Random
from typing import Any

import torch

from launcher.workers.openai_api.parameters import Sampling
from launcher.workers.openai_api.sequence import SampledToken, Sequence

NOT_FINITE = "The logits contain NaN or infinity: the weights are damaged, or overflow in this dtype."
GREEDY_BELOW = 1e-5
CANDIDATES = 256  # top_p rarely needs more, and sorting a whole vocabulary costs milliseconds


def extend(sequence: Sequence, logits: Any) -> None:
    """Sample the sequence's next token; or, while its prompt is being scored, score the prompt's next."""
    logits = logits.float()
    sampling = sequence.sampling
    if not logits.max().isfinite():
        print(f"Error: {NOT_FINITE}", flush=True)
        return sequence.fail(NOT_FINITE)
    if sequence.is_scoring:
        return sequence.score(_with_logprobs(sequence.tokens[sequence.scored], logits, sampling))
    scores = _penalised(logits, sequence)
    if sequence.matcher:
        allowed = torch.frombuffer(bytearray(sequence.matcher.compute_logit_bias()), dtype=torch.uint8)
        scores = scores[: len(allowed)].masked_fill(allowed[: len(scores)].to(scores.device) == 0, -torch.inf)
    token = int(scores.argmax()) if sampling.temperature < GREEDY_BELOW else _draw(scores, sequence)
    return sequence.accept(_with_logprobs(token, logits, sampling))


def _with_logprobs(token: int, logits: Any, sampling: Sampling) -> SampledToken:
    if sampling.logprobs is None:
        return SampledToken(token)
    logprobs = logits.log_softmax(-1)
    best = logprobs.topk(min(sampling.logprobs, len(logprobs)))
    alternatives = tuple(zip(best.indices.tolist(), best.values.tolist(), strict=True))
    return SampledToken(token, float(logprobs[token]), alternatives)


def _penalised(logits: Any, sequence: Sequence) -> Any:
    sampling, device = sequence.sampling, logits.device
    if biases := {token: bias for token, bias in sampling.logit_bias.items() if token < len(logits)}:
        tokens = torch.tensor(list(biases), device=device)
        amounts = torch.tensor(list(biases.values()), device=device)
        logits = logits.index_add(0, tokens, amounts)
    if sampling.repetition_penalty != 1 and (tokens_so_far := sequence.decoder_tokens):
        seen = torch.tensor(tokens_so_far, device=device).clamp(max=len(logits) - 1)
        old, penalty = logits[seen], sampling.repetition_penalty
        logits = logits.scatter(0, seen, torch.where(old < 0, old * penalty, old / penalty))
    if (sampling.frequency_penalty or sampling.presence_penalty) and sequence.generated:
        written = torch.tensor(sequence.tokens[-sequence.generated :])
        counts = written.bincount(minlength=len(logits)).to(device)
        logits = logits - counts * sampling.frequency_penalty
        logits -= counts.clamp(max=1) * sampling.presence_penalty
    return logits


def _draw(scores: Any, sequence: Sequence) -> int:
    sampling = sequence.sampling
    probs, tokens = _candidates((scores / sampling.temperature).softmax(-1), sampling)
    if sampling.seed is None:
        position = _draw_quickly(probs, sequence.random)
    else:
        position = _draw_repeatably(probs, sequence.random)
    return position if tokens is None else int(tokens[position])


def _draw_quickly(probs: Any, random: Random) -> int:
    ends = probs.cumsum(-1)
    point = ends[-1] * (1 - random.random())
    return int(torch.searchsorted(ends, point).clamp(max=len(ends) - 1))


def _draw_repeatably(probs: Any, random: Random) -> int:
    """Draw with a random number for each token, so that a seed gives one reply in any batch.

    Other batches round differently. Summed over a vocabulary, that would often pick another token.
    """
    generator = torch.Generator().manual_seed(random.getrandbits(63))
    return int(torch.multinomial(probs.cpu(), 1, generator=generator))


def _candidates(probs: Any, sampling: Sampling) -> tuple[Any, Any | None]:
    if sampling.min_p:
        probs = probs.masked_fill(probs < sampling.min_p * probs.max(), 0)
    if not sampling.top_k and sampling.top_p == 1:
        return probs, None
    kept, tokens = probs.topk(min(sampling.top_k or CANDIDATES, len(probs)))
    wanted = sampling.top_p * (kept if sampling.top_k else probs).sum()
    if not sampling.top_k and kept.sum() < wanted:
        kept, tokens = probs.sort(descending=True)
    count = int((kept.cumsum(-1) < wanted).sum()) + 1
    return kept[:count], tokens[:count]
