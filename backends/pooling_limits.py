"""What neither llama.cpp nor vLLM computes as sentence-transformers does."""

from launcher.backend import Job, Pooling, StokerError

MODES = {"mean": "mean", "cls": "cls", "lasttoken": "last"}  # as both engines name them


def unusual_pooling(pooling: Pooling) -> str | None:
    if len(pooling.modes) > 1 or not MODES.keys() >= set(pooling.modes):
        return f"pooling by {' and '.join(pooling.modes)}"
    if not pooling.includes_prompt and any(pooling.prompts.values()):
        return "pooling that leaves out the prompt"
    return None


def refuse(job: Job, difference: str | None) -> None:
    if difference:
        message = f"{job.engine} does not support {difference}."
        raise StokerError("architecture-unsupported", message, "Use --backend transformers.")
