"""Judges whether a candidate's answers are still right, against those of another."""

from collections.abc import Callable
from difflib import SequenceMatcher

from launcher.backend.api.request import Json
from launcher.tuning import texts
from launcher.tuning.candidates import Candidate
from launcher.tuning.client import Timing
from launcher.tuning.workloads import Sizes, completion

# Rounding changes the top token only where two are nearly level. A broken kernel leaves under a third alike.
LEAST_AGREEMENT = 0.8
LEAST_AGREEMENT_BELOW_8_BITS = 0.6
MOST_COPYING_LOST = 0.4

Ask = Callable[[list[Json]], Timing]


def note_top_tokens(candidate: Candidate, sizes: Sizes, ask: Ask) -> None:
    """All candidates get the same beginnings of a text, so one difference does not lead to others."""
    if candidate.top_tokens is None:
        context = candidate.plan.setup.context
        prompts = [text[-context:] for text in texts.beginnings(sizes.top_tokens)]
        candidate.top_tokens = ask([completion(prompt, 1) for prompt in prompts]).texts


def note_copying(candidate: Candidate, sizes: Sizes, ask: Ask) -> None:
    """An edit behind a long prompt takes large batches and speculation, which single tokens do not."""
    if candidate.copied_share is None:
        prompt, right = texts.edit(texts.notes("Check.", sizes.prompt), sizes.edit)
        (written,) = ask([completion(prompt, sizes.edit)]).texts
        candidate.copied_share = SequenceMatcher(None, written, right[: len(written) or None], False).ratio()


def agreement(candidate: Candidate, other: Candidate) -> float | None:
    """How often their top tokens are the same."""
    if not candidate.top_tokens or not other.top_tokens:
        return None
    pairs = list(zip(candidate.top_tokens, other.top_tokens, strict=True))
    # Some engines leave out the space before the first word.
    return sum(ours.strip() == theirs.strip() for ours, theirs in pairs) / len(pairs)


def objection(champion: Candidate, challenger: Candidate) -> str | None:
    has_few_bits = min(champion.plan.bits, challenger.plan.bits) < 8
    is_rounded = has_few_bits and champion.fidelity != challenger.fidelity
    same = agreement(champion, challenger) or 0
    if same < (LEAST_AGREEMENT_BELOW_8_BITS if is_rounded else LEAST_AGREEMENT):
        return f"its answers differ: only {same:.0%} of its top tokens are the same"
    if (challenger.copied_share or 0) < (champion.copied_share or 0) - MOST_COPYING_LOST:
        return "its answers differ: it makes mistakes in an edit"
    return None
