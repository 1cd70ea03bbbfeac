"""Whether a drafter was made for a model."""

import re

from launcher.models.model import Model

# A GGUF architecture that only holds the prediction heads of another one, such as gemma4-assistant.
HEADS_OF = re.compile(r"(?P<target>.+)[-_](assistant|mtp)")


def why_not_for(drafter: Model, model: Model) -> str | None:
    """What shows that the drafter was made for another model. None if nothing does."""
    facts = drafter.drafter_facts
    shape = model.shape
    if facts.target_hidden and facts.target_hidden != shape.hidden:
        return f"it reads hidden states of {facts.target_hidden} values, not {shape.hidden}"
    if facts.target_layers and facts.target_layers != shape.layers:
        return f"it is for a model of {facts.target_layers} layers, not {shape.layers}"
    if max(facts.read_layers, default=0) > shape.layers:
        return f"it reads layer {max(facts.read_layers)} of {shape.layers}"
    if drafter.shape.vocabulary != shape.vocabulary:
        return f"it has {drafter.shape.vocabulary} tokens, not {shape.vocabulary}"
    if drafter.drafts_by == "mtp" and model.weights.format == "gguf":
        named = HEADS_OF.fullmatch(drafter.architecture)
        target = named["target"] if named else drafter.architecture
        if target != model.architecture:
            return f"it has the heads of a {target} model, not of {model.architecture}"
    return None
