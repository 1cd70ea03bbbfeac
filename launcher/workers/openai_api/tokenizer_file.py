"""Makes a transformers tokenizer give the tokens of the model's tokenizer.json."""

from pathlib import Path
from typing import Any


def follow_file(tokenizer: Any, folder: Path) -> None:
    """Load the file as it is. transformers keeps only its vocabulary, and takes the steps from a class."""
    path = folder / "tokenizer.json"
    is_models_own_code = not type(tokenizer).__module__.startswith("transformers.")
    if is_models_own_code or not getattr(tokenizer, "is_fast", False) or not path.is_file():
        return
    from tokenizers import Tokenizer

    stated = Tokenizer.from_file(str(path))
    stated.no_truncation()
    stated.no_padding()
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()  # Some are only in tokenizer_config.json.
    stated.add_tokens([added[id] for id in sorted(added) if stated.id_to_token(id) is None])
    tokenizer._tokenizer = stated
