"""Which EAGLE-3 and DFlash drafters a release of vLLM runs, by the table from its own code."""

from launcher.backend import Job, Model

from .. import common


def require_known(job: Job, release: str) -> None:
    """Refuse a drafter that the release lacks, or cannot give this model's hidden states."""
    drafter = job.draft
    if drafter is None or not drafter.drafts_by or drafter.weights.format == "gguf":
        return
    table = common.architectures(f"{release}-drafters")
    words = [entry.removeprefix("type:") for entry in table if entry.startswith("type:")]
    has_known_type = not words or any(word in job.model.text_type for word in words)
    name = _class_name(drafter, is_old=bool(words))
    if f"drafter:{name}" not in table:
        what = f"drafters of the class {name}"
    elif f"model:{job.model.architecture}" not in table or not has_known_type:
        what = f"{drafter.drafts_by} drafters for {job.model.architecture}"
    else:
        return
    message = f"{release.replace('-', ' ')} does not support {what}."
    job.predict_failure("draft-unsupported", message, "Leave out --draft, or use --backend llamacpp.")


def _class_name(drafter: Model, is_old: bool) -> str:
    """The name that vLLM looks up in its registry."""
    kind = drafter.config.get("speculators_model_type")
    if kind == "eagle3":
        layers = "llama" if is_old else drafter.model_type
        return f"Eagle3{layers.capitalize()}ForCausalLM"
    if kind:
        return "DFlash2DraftModel" if kind == "dflash2" else "DFlashDraftModel"
    prefix = "Eagle3" if drafter.drafts_by == "eagle3" else "DFlash"
    name = drafter.architecture
    return name if name.startswith(prefix) or name.endswith(prefix) else prefix + name
