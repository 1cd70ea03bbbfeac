"""`harmony_vocabulary TOKENIZER OUT` writes the tokens of gpt-oss's tokenizer.json in tiktoken's format."""

import base64
import hashlib
import json
import os
import sys
from pathlib import Path

SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"  # of o200k_base.tiktoken
TOKENS = 199998  # The special ones follow these.


def byte_of_character() -> dict[str, int]:
    """A byte-level tokenizer spells printable bytes as themselves, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    shifted = {chr(256 + index): byte for index, byte in enumerate(others)}
    return {chr(byte): byte for byte in printable} | shifted


def main(arguments: list[str]) -> None:
    tokenizer, out = map(Path, arguments)
    vocabulary: dict[str, int] = json.loads(tokenizer.read_bytes())["model"]["vocab"]
    byte_of = byte_of_character()
    lines = [
        b"%b %d\n" % (base64.b64encode(bytes(byte_of[character] for character in token)), rank)
        for token, rank in sorted(vocabulary.items(), key=lambda item: item[1])[:TOKENS]
    ]
    content = b"".join(lines)
    if hashlib.sha256(content).hexdigest() != SHA256:
        sys.exit("This tokenizer does not have the vocabulary o200k_base.")
    out.parent.mkdir(parents=True, exist_ok=True)
    draft = out.with_name(f".{out.name}.{os.getpid()}")
    draft.write_bytes(content)
    draft.replace(out)
