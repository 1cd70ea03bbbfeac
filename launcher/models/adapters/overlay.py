"""A base model's files, under those that its adapter brings."""

import re
from collections.abc import Mapping
from typing import BinaryIO

from launcher.errors import StokerError
from launcher.models import selection
from launcher.models.model_files import ModelFiles
from launcher.models.origin import Origin

TOKENIZER = re.compile(
    r"(tokenizer|tekken|vocab|merges|special_tokens_map|added_tokens)[^/]*|[^/]+\.(model|tiktoken|spm)"
)
TEMPLATE = re.compile(r"chat_template\.(jinja|json)")
# Not config.json: a trainer's describes the base as it was loaded, perhaps in 4 bits.
OTHERS = re.compile(
    r"(generation|\w*processor|sentence_[\w-]+)_config\.json|(modules|config_sentence_transformers)\.json"
    r"|tokenization_\w+\.py|\d+_\w+/.+"
)


class Overlay(ModelFiles):
    def __init__(self, adapter: ModelFiles, base: ModelFiles) -> None:
        brought = [
            n for n in adapter.sizes if any(k.fullmatch(n.lower()) for k in (TOKENIZER, TEMPLATE, OTHERS))
        ]
        # Files of two tokenizers must not mix, and nor must two templates.
        replaced = [TOKENIZER] if selection.has_tokenizer(adapter) else []
        if any(map(TEMPLATE.fullmatch, map(str.lower, brought))) or template_in_config(adapter):
            replaced.append(TEMPLATE)
        kept = [
            name
            for name in base.sizes
            if not (name.lower().startswith("adapter_") or any(k.fullmatch(name.lower()) for k in replaced))
            and name.lower() not in map(str.lower, brought)
        ]
        self.owners = dict.fromkeys(kept, base) | dict.fromkeys(brought, adapter)
        self.is_local, self._base = base.is_local, base
        sizes = {name: owner.sizes[name] for name, owner in self.owners.items()}
        super().__init__(adapter.reference, adapter.name, base.folder, sizes)

    def is_on_disk(self, name: str) -> bool:
        return self.owners[name].is_on_disk(name)

    def open(self, name: str) -> BinaryIO:
        return self.owners[name].open(name)

    def damaged(self, what: str, cause: str = "weights-corrupt") -> StokerError:
        return self.owners.get(what.partition(" ")[0], self._base).damaged(what, cause)

    def origin(self, files: Mapping[str, str]) -> Origin:
        """It only lists the files, which lie in two places."""
        return Origin(self.reference, self.name, self.folder, files, identity="")


def template_in_config(source: ModelFiles) -> object:
    return source.read_json("tokenizer_config.json", cause="tokenizer-broken").get("chat_template")
