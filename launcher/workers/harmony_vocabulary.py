"""`harmony_vocabulary TOKENIZER OUT` writes the tokens of gpt-oss's tokenizer.json in tiktoken's format."""

import base64
import hashlib
import json
import os
import sys
from pathlib import Path

from launcher.chat_formats.byte_level import BYTE_OF_LETTER

SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"  # of o200k_base.tiktoken
TOKENS = 199998  # The special ones follow these.


def main(arguments: list[str]) -> None:
    tokenizer, out = map(Path, arguments)
    vocabulary: dict[str, int] = json.loads(tokenizer.read_bytes())["model"]["vocab"]
    lines = [
        b"%b %d\n" % (base64.b64encode(bytes(BYTE_OF_LETTER[letter] for letter in token)), rank)
        for token, rank in sorted(vocabulary.items(), key=lambda item: item[1])[:TOKENS]
    ]
    content = b"".join(lines)
    if hashlib.sha256(content).hexdigest() != SHA256:
        sys.exit("This tokenizer does not have the vocabulary o200k_base.")
    out.parent.mkdir(parents=True, exist_ok=True)
    draft = out.with_name(f".{out.name}.{os.getpid()}")
    draft.write_bytes(content)
    draft.replace(out)
