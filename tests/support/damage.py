"""Ways to damage a copy of SmolLM2, each of which an engine loads without complaint."""

import json
import random
import shutil

from support.models import overwrite


def _edit(folder, name, **values):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | values))


def _foreign_tokenizer(folder, donor):
    for name in ("tokenizer.json", "vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copyfile(donor / name, folder / name)
    (folder / "special_tokens_map.json").unlink()


def _zero(folder, start, length):
    """As shares of the file."""
    size = (folder / "model.safetensors").stat().st_size
    overwrite(folder / "model.safetensors", int(start * size), bytes(int(length * size)))


def _flip_bits(folder, count):
    dice, data = random.Random(0), bytearray((folder / "model.safetensors").read_bytes())
    for _ in range(count):
        data[dice.randrange(2**20, len(data))] ^= 1 << dice.randrange(8)
    (folder / "model.safetensors").write_bytes(data)


DAMAGE = {
    "10 of 30 layers": lambda folder, _: _edit(folder, "config.json", num_hidden_layers=10),
    "rope_theta 10": lambda folder, _: _edit(folder, "config.json", rope_theta=10),
    "GPT-2's tokenizer": _foreign_tokenizer,
    "second half zeroed": lambda folder, _: _zero(folder, 0.5, 0.5),
    "200 bits flipped": lambda folder, _: _flip_bits(folder, 200),
    "40 MiB zeroed": lambda folder, _: _zero(folder, 0.4, 0.156),
    "a template that raises": lambda folder, _: _edit(
        folder, "tokenizer_config.json", chat_template="{{ raise_exception('No') }}"
    ),
}


def damaged_copy(name, model, gpt2, folder):
    shutil.copytree(model, folder, copy_function=shutil.copyfile)
    DAMAGE[name](folder, gpt2)
    return folder
