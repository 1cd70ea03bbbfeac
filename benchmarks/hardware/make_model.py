"""`make_model.py FOLDER CONFIG` writes weights and a tokenizer. Runs in an engine's environment."""

import json
import sys
from itertools import count
from pathlib import Path

import copying
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
ENDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
MOST_STEPS, BATCH = 1000, 8
GOOD_LOSS = 0.1  # for the worst token of a batch that it has not seen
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


def untrained(config):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))


def writing_only_words(config, not_words):
    """Random weights. Their replies are valid text, and never end early."""
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = untrained(config | ENDS)
    model.get_output_embeddings().weight.data[not_words] *= 0.01
    return model


def taught_to_copy(config, digit_ids):
    """It learns on the ten digits alone. All other tokens get zeros, and count as one wrong answer."""
    no_ends = dict.fromkeys(ENDS)
    learner = untrained(config | no_ends | {"vocab_size": 10, "dtype": "float32"}).eval()
    optimizer = torch.optim.AdamW(learner.parameters(), lr=1e-3)
    for _ in range(MOST_STEPS):
        digits = torch.randint(10, (BATCH, copying.LONGEST))
        logits = learner(digits).logits[:, copying.DISTANCE - 1 :]
        logits = torch.nn.functional.pad(logits, (0, 1))
        wanted = digits[:, : logits.size(1)]
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), wanted, reduction="none")
        if losses.max() < GOOD_LOSS:
            break
        optimizer.zero_grad()
        losses.mean().backward()
        torch.nn.utils.clip_grad_norm_(learner.parameters(), 1)
        optimizer.step()
    else:
        sys.exit(f"It did not learn to copy in {MOST_STEPS} steps.")

    model, weights = untrained(config | ENDS), learner.state_dict()
    for name, whole in model.state_dict().items():
        if len(whole) == config["vocab_size"]:
            weights[name] = torch.zeros(whole.shape).index_copy(0, torch.tensor(digit_ids), weights[name])
    model.load_state_dict(weights)
    return model


def main(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    not_words = write_tokenizer(folder, config["vocab_size"])
    torch.manual_seed(0)
    if config in copying.CONFIGS.values():
        digit_ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("0123456789").ids
        model = taught_to_copy(config, digit_ids)
    else:
        model = writing_only_words(config, not_words)
    model.save_pretrained(folder, max_shard_size="4GB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
