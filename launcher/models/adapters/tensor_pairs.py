"""Pairs an adapter's tensors with those of its base, from their headers alone."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from launcher.models.formats.tensors import Tensor
from launcher.models.formats.weight_counts import OUTPUT_LAYER
from launcher.models.model import Model
from launcher.workers.merging.steps import AdaptedModule, Merge, Step

# What peft and torch put into a name, around that of the module.
WRAPPING = re.compile(
    r"^base_model\.model\.|_orig_mod\.|(?<=\.)(base_layer|token_adapter|modules_to_save|default)\."
)
IN_A_LAYER = re.compile(r"(?P<path>.+?)\.(?P<key>(lora|ia3|hada|lokr|oft|trainable_tokens)_.+)")
# A checkpoint and the model that is loaded from it nest the same modules in different ones of these.
CONTAINERS = {"model", "language_model", "vision_model", "transformer", "bert", "roberta"}
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|(word|tok)_embeddings|embeddings?|shared)\.weight$")
BITSANDBYTES_STATE = re.compile(r"\.((nested_)?(absmax|quant_map)|quant_state\..+|SCB|weight_format)$")
# GPT-2 stores these transposed. The adapter's fan_in_fan_out shows only its last layer's.
TRANSPOSED = re.compile(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$")
TRANSPOSING_TYPES = ("gpt2", "openai-gpt")
TOKENS = "trainable_tokens_delta"


class Mismatch(Exception):
    """The adapter does not fit the base. The argument says how."""


class TensorMatcher:
    def __init__(self, config: Mapping[str, Any], base: list[Tensor], model: Model) -> None:
        self._config = config
        self._model = model
        self._packed = {
            tensor.name.removesuffix(".absmax") for tensor in base if tensor.name.endswith(".absmax")
        }
        self._shapes = {
            tensor.name: (2 * tensor.stored_bytes,) if tensor.name in self._packed else tensor.shape
            for tensor in base
            if not BITSANDBYTES_STATE.search(tensor.name)
        }
        self._steps = {name: Step(name) for name in self._shapes}
        self._values_before = sum(map(math.prod, self._shapes.values()))
        self._embedding = min(filter(EMBEDDING.search, self._shapes), key=len, default="")
        self._output = min(filter(OUTPUT_LAYER.search, self._shapes), key=len, default="")
        has_head = model.task == "generate" or model.architecture.endswith("ForCausalLM")
        is_stated = any(table.get("tie_word_embeddings") for table in (model.text_config, model.config))
        self._is_tied = bool(
            self._embedding and has_head and not model.is_encoder_decoder and (is_stated or not self._output)
        )
        self._stores_output = bool(self._output)
        if self._is_tied and not self._output:
            nested = self._embedding.startswith("language_model.")
            self._output = "language_model.lm_head.weight" if nested else "lm_head.weight"
            self._shapes[self._output] = self._shapes[self._embedding]
            self._steps[self._output] = Step(self._embedding)
        self._by_key = {self._key(name): name for name in self._shapes}

    def match(self, adapter: list[Tensor]) -> Merge:
        layers = defaultdict[str, dict[str, Tensor]](dict)
        saved = {}
        for tensor in adapter:
            name = WRAPPING.sub("", tensor.name).removesuffix(".default")
            if found := IN_A_LAYER.fullmatch(name):
                layers[found["path"]][found["key"]] = tensor
            elif ".original_module." not in name:
                saved[self._find(name)] = tensor
        for name, tensor in saved.items():
            self._steps[name] = Step(tensor.name, is_saved=True)
        adapted = {self._find(f"{path}.weight"): (path, tensors) for path, tensors in layers.items()}
        for name, (path, tensors) in adapted.items():
            self._steps[name] = replace(self._steps[name], layer=self._layer(name, path, tensors))
        vocabulary = self._resize(saved)
        for name, tensor in saved.items():
            self._require_shape(name, tensor.shape)
        for name, (_, tensors) in adapted.items():
            self._require_low_rank_shape(name, tensors)
        self._require_every_layer(adapted)
        unties = self._is_tied and self._untie_or_follow()
        sizes = {name: math.prod(self._shapes[name]) for name in self._steps}
        is_changed = any(self._steps[name].changes_values for name in self._by_token)
        has_own_output = unties or (not self._is_tied and self._stores_output and is_changed)
        added = sum(sizes.values()) - self._values_before
        return Merge(self._steps, sizes, added, vocabulary, unties, has_own_output)

    @property
    def _by_token(self) -> list[str]:
        """The tensors with a row for each token."""
        names = (self._embedding, self._output, self._output.removesuffix("weight") + "bias")
        return [name for name in names if name in self._steps]

    def _key(self, name: str) -> str:
        dropped = {*CONTAINERS, self._model.model_type}
        return ".".join(part for part in name.split(".") if part not in dropped)

    def _find(self, name: str) -> str:
        found = name if name in self._shapes else self._by_key.get(self._key(name))
        if not found:
            raise Mismatch(f"the base has no {name}")
        return found

    def _layer(self, name: str, path: str, tensors: Mapping[str, Tensor]) -> AdaptedModule:
        model = self._model
        names = {key: tensor.name for key, tensor in tensors.items()}
        tokens = self._tokens(path) if TOKENS in tensors else ()
        if name == self._embedding or "lora_embedding_A" in tensors:
            return AdaptedModule(path, "embedding", names, tokens)
        if model.native:
            transposes = model.text_type in TRANSPOSING_TYPES
        else:
            transposes = bool(self._config.get("fan_in_fan_out"))
        if transposes and TRANSPOSED.search(name):
            return AdaptedModule(path, "transposed", names, tokens)
        return AdaptedModule(path, "linear", names, tokens)

    def _tokens(self, path: str) -> tuple[int, ...]:
        stated = self._config.get("trainable_token_indices") or self._config.get("token_indices")
        if isinstance(stated, dict):
            named = [ids for module, ids in stated.items() if path.endswith(module)]
            stated = next(iter(named or stated.values()), None)  # A tied output layer has the embedding's.
        if not stated:
            raise ValueError(f"it lists no trainable tokens for {path}")
        return tuple(map(int, stated))

    def _resize(self, saved: Mapping[str, Tensor]) -> int | None:
        """Resize the embedding to the adapter's vocabulary. Returns the new size, if it changes."""
        if not self._embedding:
            return None
        before = self._shapes[self._embedding][0]
        names = self._by_token
        tokens = [token for name in names if (layer := self._steps[name].layer) for token in layer.tokens]
        rows = next((saved[name].shape[0] for name in names if name in saved), before)
        rows = max([rows, *(token + 1 for token in tokens)])
        if rows == before:
            return None
        for name in names:
            self._shapes[name] = (rows, *self._shapes[name][1:])
            self._steps[name] = replace(self._steps[name], rows=rows)
        return rows

    def _require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        ours = self._shapes[name]
        if shape != ours and not (name in self._packed and math.prod(shape) == ours[0]):
            found, expected = (" x ".join(map(str, sides)) for sides in (ours, shape))
            raise Mismatch(f"{name} has {found} values, and the adapter is for {expected}")

    def _require_low_rank_shape(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        """Check the shapes of a LoRA pair. peft checks the other methods when it merges."""
        a, b = (tensors.get(f"lora_{s}.weight") or tensors.get(f"lora_embedding_{s}") for s in "AB")
        if a and b and (layer := self._steps[name].layer):
            shape = (*b.shape[:1], *a.shape[1:])
            self._require_shape(name, shape if layer.kind == "linear" else shape[::-1])

    def _require_every_layer(self, adapted: Iterable[str]) -> None:
        """Refuse a base with more layers than the adapter: every tensor would fit, and it would be wrong."""
        targets = self._config.get("target_modules")
        if self._config.get("layers_to_transform") is not None or self._config.get("exclude_modules"):
            return
        if not isinstance(targets, list) or re.search(r"\d\.", " ".join(targets)):
            return
        names = set(adapted)
        last = f".{self._model.shape.layers - 1}."
        for name in sorted(names):
            deepest = re.sub(r"\.\d+\.", last, name, count=1)
            if deepest in self._shapes and deepest not in names:
                raise Mismatch(f"the base has {self._model.shape.layers} layers, and the adapter fewer")

    def _untie_or_follow(self) -> bool:
        """Untie the output layer from the embedding if training did, and return whether it did."""
        steps, embedding, output = self._steps, self._embedding, self._output
        copied = [
            name for name in (embedding, output) if steps[name].is_saved and self._is_trained_copy(name)
        ]
        for name, other in ((embedding, output), (output, embedding)):
            if steps[other].is_saved and other not in copied and not steps[name].is_saved:
                steps[name] = replace(steps[name], source=steps[other].source, is_saved=True)
        first, last = steps[embedding].layer, steps[output].layer
        shares_tokens = bool(first and last and first.tokens and first.tokens == last.tokens)
        parts_embedding = embedding in copied or bool(first and not first.tokens)
        parts_output = output in copied or bool(last and not shares_tokens)
        # peft knows the two by these names alone.
        is_known = parts_output or embedding.endswith("embed_tokens.weight")
        is_kept_tied = self._config.get("ensure_weight_tying") and parts_embedding and is_known
        if (parts_embedding or parts_output) and not is_kept_tied:
            return True
        if not self._stores_output:
            del steps[output]
        elif steps[embedding].changes_values:
            steps[output] = steps[embedding]
        return False

    def _is_trained_copy(self, name: str) -> bool:
        """Whether peft trained a copy of this tensor (modules_to_save), and did not only resize it."""
        module = self._key(name.removesuffix(".weight"))
        return any(module.endswith(self._key(saved)) for saved in self._config.get("modules_to_save") or ())
