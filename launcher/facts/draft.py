"""Reads the draft model for speculative decoding, and refuses one with another tokenizer."""

import re
from functools import partial

from launcher.config import Settings
from launcher.errors import StokerError
from launcher.facts.read_model import for_another_model, inspect_model
from launcher.models.drafters import why_not_for
from launcher.models.formats.gguf import best_draft
from launcher.models.formats.gguf_header import read_header
from launcher.models.model import Model
from launcher.models.model_files import HEADER_LIMIT, ModelFiles
from launcher.models.vocabulary import UNKNOWN_LAYOUT, declared_tokens, ids_by_token
from launcher.stores.table import parse_reference

FIRST_COMPARED = 5  # The ids before it mark starts and ends, which fine-tunes rename.
FILLER = re.compile(r"\[PAD\d+\]")  # a GGUF file's name for a row without a token


def inspect_draft(text: str, model: Model, settings: Settings) -> Model:
    try:
        choices = inspect_model(text, for_another_model(settings, settings.draft_revision), as_draft=True)
    except StokerError as error:
        error.message = f"--draft: {error.message}"
        error.fix = error.fix.replace("--revision", "--draft-revision")
        raise
    draft = best_draft(choices)
    if settings.force:
        return draft
    if draft.drafts_by and (why := why_not_for(draft, model)):
        name = draft.weights.files[0] if draft.weights.format == "gguf" else draft.origin.name
        message = f"The drafter {name} was not made for {model.origin.name}: {why}."
        raise StokerError(
            "draft-mismatch", message, "Give --draft this model's own drafter, or leave it out."
        )
    if draft.weights.format == "gguf" or not draft.drafts_by:  # A drafter's checkpoint has no tokenizer.
        _require_same_tokens(model, draft, settings)
    return draft


def _require_same_tokens(model: Model, draft: Model, settings: Settings) -> None:
    ours = _tokens(model, settings)
    theirs = _tokens(draft, settings)
    if not ours or not theirs:
        return
    for id in range(FIRST_COMPARED, min(model.shape.vocabulary, draft.shape.vocabulary)):
        if ours.get(id) != theirs.get(id):
            found, expected = (repr(tokens[id]) if id in tokens else "absent" for tokens in (theirs, ours))
            message = (
                f"The draft {draft.origin.name} has another tokenizer than {model.origin.name}: "
                f"token {id} is {found:.60}, not {expected:.60}."
            )
            raise StokerError("draft-mismatch", message)


def _tokens(model: Model, settings: Settings) -> dict[int, str]:
    """The model's tokens by their ids. Empty if they are in a format that we do not read."""
    origin = model.origin_by_file.get("tokenizer.json", model.origin)
    if origin.snapshot:
        reference = parse_reference(origin.snapshot.address, origin.snapshot.branch)
    else:
        reference = parse_reference(origin.reference)
    try:
        tokens = reference.store.read(
            reference, partial(_read_tokens, model), settings.home, settings.offline
        )
        # A GGUF file has plain spaces in its added tokens.
        return {id: text.replace("▁", " ") for id, text in tokens.items() if not FILLER.fullmatch(text)}
    except UNKNOWN_LAYOUT:
        return {}


def _read_tokens(model: Model, source: ModelFiles) -> dict[int, str]:
    if model.weights.format == "gguf":
        return read_header(source, model.weights.files[0], with_vocabulary=True).tokens
    document = source.read_json("tokenizer.json", HEADER_LIMIT, "tokenizer-broken")
    tokens = {id: token for token, id in ids_by_token(document["model"]["vocab"]).items()}
    tokens |= {entry["id"]: entry["content"] for entry in document.get("added_tokens", ())}
    return tokens | declared_tokens(source.read_json("tokenizer_config.json"))
