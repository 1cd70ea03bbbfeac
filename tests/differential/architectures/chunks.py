"""Finds the architectures that the transformers worker reads in chunks as it does whole.

chunks.py table > backends/architectures/transformers-chunks.txt     tries every one, in about two minutes
chunks.py TYPE...                                                    prints a JSON verdict for each
It runs in the engine's Python.
"""

import inspect
import json
import sys
import textwrap
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy
import torch
import transformers
from miniatures import FAMILIES, build, text_config, whole_config
from PIL import Image
from recipes import TOWER_SIZES, VOCABULARY
from transformers.models.auto import image_processing_auto

sys.path.append(str(Path(__file__).parents[2] / "support"))

from worker_tools import SerialRunner, request

from launcher.workers.openai_api.images import ProcessedImage, separate

IMAGE_TOKEN = VOCABULARY - 1
ROUNDING = 2e-4  # of a log-probability
SIGLIP = {"image_size": 56, "patch_size": 14}
SQUARE = {"size": {"height": 56, "width": 56}}
TILED = {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}}
CROPPED = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
GRIDS = {"image_grid_pinpoints": [[56, 112], [112, 56]]}
# For each model that takes images: changes to its config, to its vision encoder's, and to its image processor.
VISION = {
    "aya_vision": ({"alignment_intermediate_size": 64}, SIGLIP, SQUARE),
    "gemma3": ({"mm_tokens_per_image": 16}, SIGLIP, SQUARE),
    "gemma4": ({}, {"head_dim": 16}, {"max_soft_tokens": 70}),
    "idefics3": ({}, SIGLIP, TILED),
    "smolvlm": ({}, SIGLIP, TILED),
    "llava": ({"vision_feature_layer": -1}, SIGLIP, CROPPED),
    "llava_next": (GRIDS, SIGLIP, CROPPED | GRIDS),
    "mistral3": ({}, {"head_dim": 16}, {"patch_size": {"height": 28, "width": 28}}),
    "internvl": ({}, {"image_size": [56, 56]}, SQUARE),
    "qwen2_5_vl": ({}, {"fullatt_block_indexes": [0]}, {}),
    "qwen3_vl": ({}, {"deepstack_visual_indexes": [0]}, {"patch_size": 16}),
    "qwen3_vl_moe": ({}, {"deepstack_visual_indexes": [0]}, {"patch_size": 16}),
    "qwen4": ({}, {}, {"patch_size": 16}),
    "qwen4_moe": ({}, {}, {"patch_size": 16}),
    "vipllava": ({"vision_feature_layers": [-1]}, SIGLIP, CROPPED),
    "qwen3_5": ({}, {}, {"patch_size": 16}),
    "qwen3_5_moe": ({}, {}, {"patch_size": 16}),
}  # fmt: skip
PROCESSED_LIKE = {"glm4v_moe": "glm4v", "glm_ocr": "glm4v", "qwen3_vl_moe": "qwen3_vl"}
BOTH_WAYS = ("gemma4_text", "gemma4_unified_text")  # as their larger models are published


def takes_images(name):
    return (
        bool(FAMILIES[name].get("vision"))
        and "vision_config" in transformers.CONFIG_MAPPING[name].sub_configs
    )


def miniature(name):
    if takes_images(name):
        config = _with_vision(name)
    else:
        outer = next((key for key, family in FAMILIES.items() if family.get("text_type") == name), name)
        config = whole_config(name if FAMILIES[name].get("text") else outer, text_config(name))
    model = build(config)
    if takes_images(name):  # So that no reply has the image's token.
        model.get_output_embeddings().weight[IMAGE_TOKEN - 1 :] = 0
    if model._supports_sdpa:  # as the worker loads it
        model.set_attn_implementation("sdpa")
    return model


def _with_vision(name):
    published = transformers.CONFIG_MAPPING[name]()
    text = text_config(FAMILIES[name].get("text_type") or published.text_config.model_type)
    if text["model_type"] in BOTH_WAYS:
        text["use_bidirectional_attention"] = "vision"
    own, of_the_tower, _ = VISION.get(name, ({}, {}, {}))
    stated = (published.vision_config or published.sub_configs["vision_config"]()).to_dict()
    tower = {key: stated[key] for key in ("model_type", "image_size", "patch_size") if stated.get(key)}
    tower |= {key: size for key, size in TOWER_SIZES.items() if type(stated.get(key)) is int}
    key = "image_token_index" if "image_token_index" in published.to_dict() else "image_token_id"
    other_tokens = {"video_token_id": IMAGE_TOKEN - 1} if "video_token_id" in published.to_dict() else {}
    return (
        whole_config(name, text)
        | other_tokens
        | {"vision_config": tower | of_the_tower, key: IMAGE_TOKEN}
        | own
    )


class Conversation:
    """Prompts for one model, with images that its own image processor has prepared."""

    def __init__(self, name, model):
        self._model = model
        self._dice = numpy.random.default_rng(0)
        if takes_images(name):
            classes = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[PROCESSED_LIKE.get(name, name)]
            self._processor = getattr(transformers, classes["pil"])(**VISION.get(name, ({}, {}, {}))[2])

    def text(self, length):
        return self._dice.integers(20, 250, length).tolist()

    def image(self, width, height):
        return Image.fromarray(self._dice.integers(0, 256, (height, width, 3), dtype=numpy.uint8))

    def request(self, *parts):
        images = [part for part in parts if not isinstance(part, list)]
        tokens = [token for part in parts for token in (part if isinstance(part, list) else self._own(part))]
        sequence = request(tokens)
        if images:
            inputs = self._processed(tokens, images)
            alone = [ProcessedImage.of(self._processed(self._own(each), [each])) for each in images]
            separated = tuple(separate(inputs, [each.without_values() for each in alone]))
            del inputs["input_ids"]
            sequence.prompt = replace(sequence.prompt, image_inputs=inputs, images=separated)
        return sequence

    def _own(self, image):
        """The tokens that stand for an image."""
        output = self._model.base_model.get_image_features(**self._pixels([image]), return_dict=True)
        return [IMAGE_TOKEN] * sum(part.numel() // part.shape[-1] for part in output.pooler_output)

    def _pixels(self, images):
        accepted = inspect.signature(self._model.base_model.get_image_features).parameters
        made = self._processor(images=[images], return_tensors="pt")
        return {key: value for key, value in made.items() if key in accepted}

    def _processed(self, tokens, images):
        row = torch.tensor([tokens])
        accepted = inspect.signature(self._model.forward).parameters
        names = [name for name in ("token_type_ids", "mm_token_type_ids") if name in accepted]
        return {"input_ids": row, **dict.fromkeys(names, (row == IMAGE_TOKEN).long()), **self._pixels(images)}


def logprobs_of(sequence):
    return [each.logprob for each in sequence._events.get().sampled_tokens]


def verdict(name):
    """The largest error of any turn, the longest forward pass, and the tokens that later turns reused."""
    model = miniature(name)
    conversation = Conversation(name, model)
    text = conversation.text
    turns = [[text(45)]]
    if takes_images(name):
        first, second, third = (conversation.image(*size) for size in ((170, 110), (110, 170), (170, 110)))
        start, middle = text(19), text(3)
        # The last has the tokens of the one before, and another image.
        turns += [[start, first, middle, second, text(12)], [start, third, middle, second, text(12)]]
    step = max(7, len(conversation.request(*turns[-1]).tokens) // 12)
    chunked = SerialRunner(model, step)
    whole = SerialRunner(model)
    passes = []

    def note_length(_, arguments, options):
        passes.append(options["input_ids"].shape[1])

    error = longest = reusable = 0
    reused = []
    for parts in turns:
        for is_later in (False, True):
            ours, theirs = conversation.request(*parts), conversation.request(*parts)
            whole.last.past.tokens.clear()
            whole.answer(theirs)
            with model.register_forward_pre_hook(note_length, with_kwargs=True):
                chunked.answer(ours)
            chunks = passes[1:] if chunked._prefill else passes  # The first pass is the one that is split.
            longest = longest if is_later else max(chunks) / len(ours.prompt.tokens)
            passes.clear()
            pairs = zip(logprobs_of(ours), logprobs_of(theirs), strict=True)
            error = max(error, *(abs(one - other) for one, other in pairs), ours.tokens != theirs.tokens)
            if is_later:
                reused.append(ours.cached_tokens == reusable)
            reusable = len(ours.tokens) - 1
            more = [third, text(4)] if takes_images(name) else []
            parts = [*parts, ours.tokens[-ours.generated :], text(16), *more]
    return {"is_equal": bool(error < ROUNDING), "is_split": longest < 0.6, "continues": all(reused)}


def attempt(name):
    try:
        with redirect_stdout(sys.stderr):
            return verdict(name)
    except Exception as error:  # Many families need more than the usual recipe to be built at all.
        return {"failure": repr(error)[:200]}


def write_table():
    print("# The model types that the worker reads in chunks, with the answers of reading them whole.")
    print(
        f"# Written by tests/differential/architectures/chunks.py, with transformers {transformers.__version__}."
    )
    text_types = {family.get("text_type") for family in FAMILIES.values()}
    names = [
        name
        for name, family in FAMILIES.items()
        if family.get("text") or takes_images(name) or name in text_types
    ]
    verdicts = {}
    for name in sorted(names):
        verdicts[name] = attempt(name)
        print(name, verdicts[name], file=sys.stderr)
    passed = [name for name, found in verdicts.items() if found.get("is_equal") and found["is_split"]]
    print(textwrap.fill(" ".join(passed), 110, break_on_hyphens=False))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    with torch.inference_mode():
        if sys.argv[1:] == ["table"]:
            write_table()
        for name in sys.argv[1:] if sys.argv[1:] != ["table"] else ():
            print(json.dumps({name: attempt(name)}), flush=True)
