"""Refuses a model whose files contradict each other. An engine would load them, and write nonsense."""

from collections.abc import Iterator
from typing import Any

from launcher.errors import StokerError
from launcher.models.config_values import ConfigValues
from launcher.models.model import Model
from launcher.models.model_files import HEADER_LIMIT, ModelFiles
from launcher.models.templates.rendering import LEFT_OUT, why_not_rendered
from launcher.models.vocabulary import (
    UNKNOWN_LAYOUT,
    declared_tokens,
    end_token_ids,
    ids_by_token,
    read_tokenizer_config,
    token_text,
)

ANYWAY = "--force serves it as it is."
FEWEST_TOKENS = 256  # With fewer than there are bytes, it is a placeholder.
SPARE_TOKENS = 32  # Some of Code Llama's sizes lack the rows for 16 tokens that only infilling uses.
LIBRARY_DEFAULT_ENDS = {2, 50256}  # transformers writes one when it is given none; working models keep it.


def require_consistent(model: Model, source: ModelFiles, has_started: bool = False) -> None:
    """Check the layer count, the chat template, and the tokenizer if it is on the disk already.

    Reading a vocabulary is slow, so that is left out for files with which an engine `has_started` before.
    """
    name = model.origin.name
    stored = model.weights.layers
    used = model.shape.layers
    if stored > used > 0:
        message = f"{name} has weights for {stored} layers, and its config uses only {used}."
        fix = f"Restore the config that came with the weights, or set its layers to {stored}. {ANYWAY}"
        raise StokerError("config-invalid", message, fix)
    why = model.default_template and why_not_rendered(model.default_template)
    is_placeholder = source.sizes.get("tokenizer.json", FEWEST_TOKENS) < FEWEST_TOKENS
    if why and not (why == LEFT_OUT and is_placeholder):
        message = f"The chat template of {name} cannot render one user message: {why}."
        fix = f"Give a working one with --chat-template FILE. Or {ANYWAY}"
        raise StokerError("tokenizer-broken", message, fix)
    if not has_started:
        require_matching_tokenizer(model, source)


def require_matching_tokenizer(model: Model, source: ModelFiles) -> None:
    name = source.find("tokenizer.json") or source.find("vocab.json")
    if model.weights.format == "gguf" or not name or not source.is_on_disk(name):
        return
    document = source.read_json(name, HEADER_LIMIT, "tokenizer-broken")
    try:
        why = next(_tokenizer_contradictions(model, source, document, name.lower()), None)
    except UNKNOWN_LAYOUT:
        return  # A layout that we do not know proves nothing.
    if why:
        fix = f"Restore the tokenizer's files from the model that these weights came with. {ANYWAY}"
        message = f"{model.origin.name} has another model's tokenizer: {why}."
        raise StokerError("tokenizer-broken", message, fix)


def _tokenizer_contradictions(model: Model, source: ModelFiles, document: Any, name: str) -> Iterator[str]:
    vocabulary = ids_by_token(document["model"]["vocab"] if name == "tokenizer.json" else document)
    if len(vocabulary) < FEWEST_TOKENS:
        return
    settings = read_tokenizer_config(source)
    declared = declared_tokens(settings)
    added = {entry["id"] for entry in document.get("added_tokens", ())} if name == "tokenizer.json" else set()
    ordinary = {id: token for token, id in vocabulary.items() if id not in added and not _is_markup(token)}
    rows = ConfigValues(model.text_config).number("vocabulary")

    # Added tokens beyond the embedding are common, and harmless until one is used.
    if max(ordinary) >= rows + SPARE_TOKENS and rows:
        yield f"its ids go up to {max(ordinary)}, and the model knows {rows} tokens"
    for id, token in declared.items():
        if ordinary.get(id, token) != token:
            yield f"tokenizer_config.json has {token!r} as token {id}, which is {ordinary[id]!r} in {name}"
    ends = set(end_token_ids(model.config, model.text_config, source.read_json("generation_config.json")))
    special = (added | declared.keys() | set(vocabulary.values())) - ordinary.keys()
    special |= {vocabulary.get(token_text(settings.get("eos_token")))}
    has_same_size = len(vocabulary) > 0.9 * rows
    is_excused = has_same_size and (ends <= LIBRARY_DEFAULT_ENDS or model.is_for_tests)
    if name == "tokenizer.json" and model.task == "generate" and ends and not (ends & special or is_excused):
        found = repr(ordinary[min(ends)]) if min(ends) in ordinary else "absent"
        yield f"the model ends its text with token {min(ends)}, which in {name} is {found}"


def _is_markup(token: str) -> bool:
    """Whether a token looks like </s> or [SEP], which older tokenizers do not list as special."""
    return len(token) > 2 and token[0] + token[-1] in ("<>", "[]")
