"""Lays an adapter's files over those of its base model."""

import re
from collections.abc import Mapping
from typing import BinaryIO

from launcher.errors import StokerError
from launcher.models import file_selection
from launcher.models.model_files import ModelFiles
from launcher.models.origin import Origin
from launcher.models.vocabulary import read_tokenizer_config

TOKENIZER = re.compile(
    r"(tokenizer|tekken|vocab|merges|special_tokens_map|added_tokens)[^/]*|[^/]+\.(model|tiktoken|spm)"
)
TEMPLATE = re.compile(r"chat_template\.(jinja|json)")
ADAPTERS_OWN = re.compile(r"adapter_.*", re.S)
# Not config.json: a trainer's describes the base as it was loaded, perhaps in 4 bits.
OTHERS = re.compile(
    r"(generation|\w*processor|sentence_[\w-]+)_config\.json|(modules|config_sentence_transformers)\.json"
    r"|tokenization_\w+\.py|\d+_\w+/.+"
)


class Overlay(ModelFiles):
    def __init__(self, adapter: ModelFiles, base: ModelFiles) -> None:
        brought = [name for name in adapter.sizes if _matches(name, TOKENIZER, TEMPLATE, OTHERS)]
        # Files of two tokenizers must not mix, and nor must two templates.
        replaced = [ADAPTERS_OWN]
        if file_selection.has_tokenizer(adapter):
            replaced.append(TOKENIZER)
        if any(_matches(name, TEMPLATE) for name in brought) or template_in_config(adapter):
            replaced.append(TEMPLATE)
        hidden = {name.lower() for name in brought}
        kept = [name for name in base.sizes if not _matches(name, *replaced) and name.lower() not in hidden]
        self.owners = dict.fromkeys(kept, base) | dict.fromkeys(brought, adapter)
        self.is_local = base.is_local
        self._base = base
        sizes = {name: owner.sizes[name] for name, owner in self.owners.items()}
        super().__init__(adapter.reference, adapter.name, base.folder, sizes)

    def is_on_disk(self, name: str) -> bool:
        return self.owners[name].is_on_disk(name)

    def open(self, name: str) -> BinaryIO:
        return self.owners[name].open(name)

    def damaged(self, what: str, cause: str = "weights-corrupt") -> StokerError:
        return self.owners.get(what.partition(" ")[0], self._base).damaged(what, cause)

    def origin(self, files: Mapping[str, str]) -> Origin:
        """An origin that only lists the files, since they lie in two places."""
        return Origin(self.reference, self.name, self.folder, files, identity="")


def _matches(name: str, *patterns: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(name.lower()) for pattern in patterns)


def template_in_config(source: ModelFiles) -> object:
    return read_tokenizer_config(source).get("chat_template")
