"""Reads Mistral's own tokenizer files: tekken.json, and SentencePiece's tokenizer.model.v3 and its kin."""

import base64
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.chat_formats.byte_level import LETTER_OF_BYTE
from launcher.errors import StokerError
from launcher.models.model_files import HEADER_LIMIT, ModelFiles
from launcher.models.templates.mistral import ChatVersion
from launcher.units import KIB

TEKKEN = "tekken.json"
FILE_NAME = re.compile(r"tekken\.json|tokenizer\.model\.v(?P<version>\d+)(m\d+)?")
VERSION = re.compile(r'"version":\s*"v(\d+)"')
EFFORT = re.compile(r'"reasoning_effort":\s*(\{[^{}]*\})')
EDGE_BYTES = 128 * KIB  # All but the vocabulary lies this near to one end of tekken.json.
NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# Up to version 7, tekken.json need not list its special tokens.
FIRST_SPECIAL_TOKENS = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]
    [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT]
    [TOOL_CONTENT]
""".split()
# What the libraries raise for a file that is not what its name says.
DAMAGED = (LookupError, TypeError, ValueError, AttributeError, RuntimeError, OSError)


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]  # by id, as tokenizer.json spells them
    special: Mapping[int, str]
    ranks: Mapping[str, float]  # of the tokens that merging can make; the lowest is merged first
    pattern: str | None = None  # splits a text into words. None for SentencePiece

    def merges(self) -> Iterator[tuple[str, str]]:
        """Each way to join two tokens into a third, in the order in which they are tried."""
        for token in sorted(self.ranks, key=self.ranks.__getitem__):
            halves = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
            yield from (pair for pair in halves if pair[0] in self.ranks and pair[1] in self.ranks)


def find_file(source: ModelFiles) -> str | None:
    """tekken.json, or else the newest SentencePiece file."""
    found = [match for match in map(FILE_NAME.fullmatch, source.sizes) if match]
    newest = max(found, key=lambda match: float(match["version"] or "inf"), default=None)
    return newest[0] if newest else None


def read_chat_version(source: ModelFiles, name: str) -> ChatVersion:
    """Of tekken.json, which has some 20 MB, only the two ends are read."""
    source.refuse_lfs_pointer(name)
    if name != TEKKEN:
        return ChatVersion(int(name.rpartition(".v")[2].partition("m")[0]))
    text = _both_ends(source, name)
    version = VERSION.search(text) or VERSION.search(source.read_text(name, HEADER_LIMIT, "tokenizer-broken"))
    if not version:
        raise source.damaged(f"{name} names no version", "tokenizer-broken")
    effort = EFFORT.search(text)
    return ChatVersion(int(version[1]), '"[THINK]"' in text, effort and json.loads(effort[1]).get("default"))


def _both_ends(source: ModelFiles, name: str) -> str:
    with source.open(name) as file:
        data = file.read(EDGE_BYTES)
        file.seek(max(0, source.sizes[name] - EDGE_BYTES))
        try:
            data += file.read(EDGE_BYTES)
        except StokerError as error:
            if error.cause != "no-ranges":
                raise
    return data.decode(errors="replace")


def read_vocabulary(path: Path) -> Vocabulary:
    try:
        return _read_tekken(path) if path.name == TEKKEN else _read_sentencepiece(path)
    except DAMAGED as error:
        message = f"{path} is not a tokenizer in Mistral's format ({error!r:.200})."
        raise StokerError("tokenizer-broken", message) from error


def _read_tekken(path: Path) -> Vocabulary:
    document = json.loads(path.read_bytes())
    config = document["config"]
    listed = sorted(document.get("special_tokens") or (), key=lambda entry: entry["rank"])
    special = [entry["token_str"] for entry in listed] or list(FIRST_SPECIAL_TOKENS)
    special += [f"<SPECIAL_{id}>" for id in range(len(special), config["default_num_special_tokens"])]
    entries = document["vocab"][: config["default_vocab_size"] - len(special)]
    tokens = (base64.b64decode(each["token_bytes"]) for each in entries)
    words = [token.decode("latin-1").translate(LETTER_OF_BYTE) for token in tokens]
    ranks = {word: rank for rank, word in enumerate(words)}
    return Vocabulary([*special, *words], dict(enumerate(special)), ranks, config["pattern"])


def _read_sentencepiece(path: Path) -> Vocabulary:
    from sentencepiece import SentencePieceProcessor

    model: Any = SentencePieceProcessor(model_file=str(path))
    tokens = [model.id_to_piece(id) for id in range(model.get_piece_size())]
    special = {id: token for id, token in enumerate(tokens) if model.is_control(id) or model.is_unknown(id)}
    ordinary = (id for id in range(len(tokens)) if id not in special and not model.is_byte(id))
    return Vocabulary(tokens, special, {tokens[id]: -model.get_score(id) for id in ordinary})
