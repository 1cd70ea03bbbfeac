"""Chooses a model's task from its files: to generate text, to embed it, or to rerank documents."""

from collections.abc import Mapping
from typing import Any

from launcher.config import Task
from launcher.errors import StokerError, usage_error
from launcher.models.families import Family
from launcher.models.sentence_modules import SentenceModules

GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
WITH_ANOTHER_HEAD = ("Classification", "ForQuestionAnswering", "ForMultipleChoice", "RewardModel")
# transformers can run these as decoders too, but their checkpoints were not trained so.
ENCODERS_WITH_A_DECODER_CLASS = ("bert", "roberta", "xlm-roberta", "electra", "camembert")
EXAMPLES: dict[Task, str] = {
    "generate": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
LACKS: dict[Task, str] = {
    "generate": "does not generate text",
    "embed": "does not embed text",
    "rerank": "has no head that gives one score for a pair of texts",
}


def choose_task(
    name: str,
    config: Mapping[str, Any],
    architecture: str,
    known: Family,
    modules: SentenceModules,
    asked: Task | None,
) -> Task:
    able: dict[Task, bool] = {
        "generate": _generates(config, architecture, known),
        "rerank": count_labels(config, architecture) == 1,
        "embed": _embeds(config, known, modules),
    }
    possible = [task for task in able if able[task]]
    is_classifier = architecture.endswith(WITH_ANOTHER_HEAD) and not able["rerank"]
    own = modules.task or (possible[0] if possible and not is_classifier else None)
    task = asked or own
    if task and task in possible:
        return task
    what = f"{name} is a {architecture}, which"
    if asked and own in possible:
        fix = f"Leave out --task, and it will {own}; or choose a model such as {EXAMPLES[asked]}."
        raise usage_error(f"--task is {asked}, and {what} {LACKS[asked]}.", fix)
    why = LACKS[task] if task else "neither generates text, nor embeds it, nor gives one score to rerank by"
    fix = f"Choose a model such as {EXAMPLES[task or 'generate']}."
    if possible:
        fix += f" Or give --task {possible[0]}, to use this one for that."
    raise StokerError("architecture-unsupported", f"{what} {why}.", fix)


def is_decoder(config: Mapping[str, Any], architecture: str, known: Family) -> bool:
    """Whether the model's attention is causal, so that an engine may keep a KV cache even to embed."""
    if config.get("is_encoder_decoder"):
        return False
    if known.masked or config.get("model_type") in ENCODERS_WITH_A_DECODER_CLASS:
        return bool(config.get("is_decoder"))
    return bool(known.text or known.vision or architecture.endswith(GENERATING))


def _generates(config: Mapping[str, Any], architecture: str, known: Family) -> bool:
    brought = config.get("auto_map") or {}
    if architecture.endswith((*WITH_ANOTHER_HEAD, "ForMaskedLM", "EncoderModel")):
        return False
    if config.get("is_encoder_decoder"):
        return bool(known.seq2seq) or "AutoModelForSeq2SeqLM" in brought
    if config.get("model_type") in ENCODERS_WITH_A_DECODER_CLASS and not config.get("is_decoder"):
        return False
    is_named = architecture in (known.text, known.vision) or architecture.endswith(GENERATING)
    return is_named or "AutoModelForCausalLM" in brought


def _embeds(config: Mapping[str, Any], known: Family, modules: SentenceModules) -> bool:
    """Whether the model can embed. Any model of text can: it has hidden states to pool."""
    if config.get("is_encoder_decoder") and not known.seq2seq:
        return False  # Its encoder reads sound or images.
    brought = config.get("auto_map") or {}
    brings_text_head = "AutoModelForMaskedLM" in brought or "AutoModelForCausalLM" in brought
    return known.reads_text or ("AutoModel" in brought and brings_text_head) or modules.task == "embed"


def count_labels(config: Mapping[str, Any], architecture: str) -> int:
    if not architecture.endswith("ForSequenceClassification"):
        return 0
    return len(config.get("id2label") or ()) or int(config.get("num_labels") or 2)
