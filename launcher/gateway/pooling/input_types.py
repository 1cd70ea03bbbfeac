"""Which of a model's prompts goes in front of a text."""

from launcher.backend.api import HttpError
from launcher.models.pooling import Pooling

FOR_QUERIES, FOR_DOCUMENTS = ("query", "search_query"), ("document", "passage", "corpus", "search_document")
# What a text is for, in the words of Cohere, Voyage and NVIDIA, and the names of the prompts that suit it.
INPUT_TYPES = {
    **dict.fromkeys(FOR_QUERIES, FOR_QUERIES),
    **dict.fromkeys(FOR_DOCUMENTS, FOR_DOCUMENTS),
    "classification": ("Classification",),
    "clustering": ("Clustering",),
}


def choose_prompt(pooling: Pooling, name: str | None = None, input_type: str | None = None) -> str:
    """A model without a prompt for an input type reads all texts alike, so that is no error."""
    prompts = pooling.prompts
    if name is not None and input_type is not None:
        raise HttpError(400, "Send prompt_name or input_type, not both.", param="input_type")
    if name is not None and name not in prompts:
        message = f"The model has no prompt called {name[:80]!r}; it has {', '.join(prompts) or 'none'}."
        raise HttpError(400, message, param="prompt_name")
    if input_type is not None and input_type not in (known := {**INPUT_TYPES, **prompts}):
        raise HttpError(400, f"input_type is one of {', '.join(known)}.", param="input_type")
    names = (input_type, *INPUT_TYPES.get(input_type, ())) if input_type else ()
    suitable = [each for each in names if each in prompts]
    # sentence-transformers saves empty prompts for query and document beside the model's own.
    filled = [each for each in suitable if prompts[each]]
    return prompts.get(next(iter(filled + suitable), name or pooling.default_prompt or ""), "")
