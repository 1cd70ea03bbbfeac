"""`make_model.py FOLDER CONFIG` writes random weights and a tokenizer. Runs in an engine's environment."""

import json
import sys
from itertools import count
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder, size):
    """Bytes, a few merges, and made-up words. Each digit is one token. Returns the ids that are not words."""
    known = json.loads(Path(__file__).with_name("known_tokens.json").read_bytes())
    merges = [tuple(merge.split()) for merge in known["merges"]]
    vocabulary = {token: id for id, token in enumerate(SPECIAL)} | known["ids"]
    taken = set(vocabulary.values())
    free = (id for id in count() if id not in taken)
    for token in (*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)):
        if token not in vocabulary:
            vocabulary[token] = next(free)
    others = sorted(vocabulary.values())
    vocabulary |= {f"Ġword{id}": id for id in set(range(size)).difference(others)}

    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    splits = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(splits), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    ends = {"bos_token": SPECIAL[1], "eos_token": SPECIAL[2], "pad_token": SPECIAL[2]}
    described = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE, **ends}
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
    return others


def main(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    not_words = write_tokenizer(folder, config["vocab_size"])
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        ends = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, **ends))
    # So that it writes only words: a reply is then valid text, and never ends early.
    model.get_output_embeddings().weight.data[not_words] *= 0.01
    model.save_pretrained(folder, max_shard_size="4GB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
