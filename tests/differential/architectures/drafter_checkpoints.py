"""Saves a miniature as a checkpoint, and a drafter for it in each layout in which those are published.

The miniature repeats its last token, which a drafter can tell only from the hidden states that it is shown.
Run it with the transformers engine's Python: drafter_checkpoints.py SMOLLM OUT LAYOUTS_AS_JSON
"""

import json
import sys
from pathlib import Path

import references
import torch
import transformers
from safetensors.torch import save_file

SPACING = 4  # A smaller vocabulary has every fourth token.


def drafter_weights(shapes, embedding):
    """Each block passes the model's hidden state on: EAGLE-3 by its residual, DFlash by attending to it."""
    hidden = embedding.shape[1]
    weights = {
        name: torch.ones(shape) if len(shape) == 1 else torch.zeros(shape) for name, shape in shapes.items()
    }
    weights["fc.weight"] = torch.eye(hidden, 3 * hidden)
    if "hidden_norm.weight" in weights:
        weights["layers.0.self_attn.v_proj.weight"] = torch.eye(hidden)
        weights["layers.0.self_attn.o_proj.weight"] = 10 * torch.eye(hidden)
    if "embed_tokens.weight" in weights:
        weights["embed_tokens.weight"] = embedding.clone()
    rows = shapes.get("lm_head.weight", embedding.shape)[0]
    if rows < len(embedding):
        kept = SPACING * torch.arange(rows)
        weights["d2t"] = kept - torch.arange(rows)
        weights["t2d"] = torch.isin(torch.arange(len(embedding)), kept)
        weights["lm_head.weight"] = embedding[kept]
    elif "lm_head.weight" in weights:
        weights["lm_head.weight"] = embedding.clone()
    return weights


def main(smollm, out, described):
    torch.manual_seed(0)
    described = json.loads(described)
    target = Path(out, "model")
    target.mkdir(parents=True)
    vocabulary = references.save_byte_pairs(Path(smollm), target)
    config = transformers.AutoConfig.for_model(**described["model"], eos_token_id=2, initializer_range=0.002)
    model = transformers.AutoModelForCausalLM.from_config(config)
    embedding = torch.nn.init.normal_(model.get_input_embeddings().weight.data, std=0.05)
    assert vocabulary <= len(embedding), vocabulary
    model.save_pretrained(target)
    for layout, (own, shapes) in described["drafters"].items():
        folder = Path(out, layout)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(own))
        weights = drafter_weights(shapes, embedding)
        if layout == "eagle3-llama":
            torch.save(weights, folder / "pytorch_model.bin")
        else:
            save_file(weights, folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main(*sys.argv[1:])
