"""Reads what sentence-transformers saves beside a model: the modules that follow it, and its prompts."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from launcher.config import Task
from launcher.errors import StokerError
from launcher.models.model_files import ModelFiles
from launcher.models.pooling import Dense, Pooling, TokenScoring
from launcher.models.templates.rendering import sample_prompt

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
# Before version 1, the file was named after the architecture.
INPUT_SETTINGS = [
    f"sentence_{name}_config.json"
    for name in "bert roberta distilbert camembert albert xlm-roberta xlnet".split()
]
TASKS: dict[str, Task] = {"SentenceTransformer": "embed", "CrossEncoder": "rerank"}
# The older layout has a switch for each mode. Vectors of several modes are joined in this order.
MODE_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
DENSE_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU", "Mish")
SCORE_ACTIVATIONS = ("Sigmoid", "Identity")
DENSE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# Each changes what the model is given, or how it is loaded.
UNSUPPORTED_INPUT_SETTINGS = """
    processing_kwargs query_length document_length query_expansion tokenizer_name_or_path config_args
    config_kwargs
""".split()
VECTOR = "sentence_embedding"


class SentenceModules:
    """A model's sentence-transformers modules. `files` collects those read, for the download."""

    def __init__(self, source: ModelFiles) -> None:
        self._source = source
        self.files: dict[str, str] = {}

    @property
    def task(self) -> Task | None:
        """The task that sentence-transformers saved the model for, or None if it did not save it."""
        if not self._source.find(MODULES):
            return None
        return TASKS.get(self._kind, "embed")

    @property
    def longest_input(self) -> int | None:
        stated = self._input_settings().get("max_seq_length")
        if stated is not None and (type(stated) is not int or stated < 1):
            what = f"its max_seq_length is {stated!r}, where a number of tokens belongs"
            raise self._source.damaged(what, "config-invalid")
        return stated

    def require_transformer_first(self) -> None:
        """Refuse a model whose first module is not a Transformer in the top folder, beside config.json."""
        if not self._source.find(MODULES):
            return
        if self._kind not in TASKS:
            raise self._unsupported(f"is a {self._kind}")
        kind, folder = self._listed()[0]
        if kind != "Transformer":
            raise self._unsupported(f"begins with a {kind} module")
        if folder:
            fix = "Load it with a current sentence-transformers, save it again, and serve that copy."
            raise self._unsupported(f"keeps its transformer in the subfolder {folder}", fix)

    def embedder(self, hidden: int, default_mode: str) -> Pooling:
        """The model's own pooling, or `default_mode` if its files name none."""
        if self.task != "embed":
            return Pooling((default_mode,), dimensions=hidden, is_assumed=True)
        later = self._after_transformer()
        if not later or later[0][0] != "Pooling":
            raise self._unsupported("has no Pooling module after its transformer")
        pooling = self._pooling(later[0][1], hidden)
        for kind, folder in later[1:]:
            if pooling.normalize or kind not in ("Dense", "Normalize"):
                where = " after Normalize" if pooling.normalize else ""
                raise self._unsupported(f"has a {kind} module{where}")
            if kind == "Dense":
                dense = self._dense(folder, pooling.dimensions)
                pooling = replace(pooling, dense=(*pooling.dense, dense), dimensions=dense.outputs)
            else:
                self._config(folder, is_required=False)
                pooling = replace(pooling, normalize=True)
        settings = self._source.read_json(MODEL_SETTINGS)
        kept = int(settings.get("truncate_dim") or 0)
        if 0 < kept < pooling.dimensions:
            pooling = replace(pooling, dimensions=kept, is_truncated=True)
        prompts, default = self._prompts()
        return replace(pooling, prompts=prompts, default_prompt=default, lower_case=self._lower_case())

    def reranker(self, config: Mapping[str, Any]) -> Pooling:
        stated = (config.get("sentence_transformers") or {}).get("activation_fn")
        stated = stated or config.get("sbert_ce_default_activation_function")
        if self.task == "rerank" and not self.has_prompt:
            if later := self._after_transformer():
                raise self._unsupported(f"has a {later[0][0]} module")
            prompts, default = self._prompts()
            if default and prompts[default]:
                raise self._unsupported("is a reranker with a default prompt")
        if self.task == "rerank":
            stated = self._source.read_json(MODEL_SETTINGS).get("activation_fn") or stated
        activation = self._activation(stated or "torch.nn.Sigmoid", SCORE_ACTIVATIONS)
        return Pooling((), dimensions=1, lower_case=self._lower_case(), activation=activation)

    @property
    def has_prompt(self) -> bool:
        """Whether a chat template lays out the input."""
        return "message" in (self._input_settings().get("modality_config") or {})

    def token_scoring(self, template: str, special_tokens: Mapping[str, str]) -> TokenScoring:
        """How a reranker scores, if its template makes a prompt of each pair."""
        given = dict(self._input_settings().get("processing_kwargs") or {})
        variables = {**special_tokens, **given.pop("chat_template", {})}
        later = self._listed()[1:]
        if given or [kind for kind, _ in later] not in ([], ["LogitScore"]):
            raise self._unsupported("is a reranker with modules or settings other than LogitScore's")
        pair = [{"role": role, "content": f"Stoker's {role}"} for role in ("query", "document")]
        prompt = sample_prompt(template, {**variables, "messages": pair, "add_generation_prompt": False})
        if not all(message["content"] in prompt for message in pair):
            raise self._unsupported("is a reranker whose chat template leaves out the query or the document")
        tokens = self._config(later[0][1], input_name="causal_logits") if later else {"true_token_id": 0}
        prompts, default = self._prompts()
        return TokenScoring(
            "its chat template",
            (template,),
            yes=int(tokens.get("true_token_id", "")),
            no=tokens.get("false_token_id"),
            has_own_head=not later,
            instruction=prompts.get(default or "", ""),
            variables=variables,
        )

    @property
    def _kind(self) -> str:
        return str(self._source.read_json(MODEL_SETTINGS).get("model_type") or "SentenceTransformer")

    def _listed(self) -> list[tuple[str, str]]:
        """Each module's class and folder. A class from another package keeps its full name."""
        name = self._source.find(MODULES)
        assert name is not None
        try:
            entries = json.loads(self._source.read_text(name))
            listed = [(str(entry["type"]), str(entry["path"])) for entry in entries]
        except (ValueError, TypeError, KeyError, RecursionError):
            listed = []
        if not listed:
            what = f"{name} is not a JSON list of modules, each with a type and a path"
            raise self._source.damaged(what, "config-invalid")
        return [
            (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, path.strip("./"))
            for kind, path in listed
        ]

    def _after_transformer(self) -> list[tuple[str, str]]:
        settings = self._input_settings()
        if key := next(filter(settings.get, UNSUPPORTED_INPUT_SETTINGS), None):
            raise self._unsupported(f"sets {key} for its transformer")
        inputs = settings.get("modality_config") or {}
        if "message" in inputs:
            raise self._unsupported("lays out its input with a chat template")
        if (method := inputs.get("text", {}).get("method", "forward")) != "forward":
            raise self._unsupported(f"reads text with {method}")
        output = inputs.get("text", {}).get("method_output_name")
        if output not in (None, "last_hidden_state", "logits"):
            raise self._unsupported(f"uses its transformer's {output}")
        # Dropout acts only in training.
        return [module for module in self._listed()[1:] if module[0] != "Dropout"]

    def _pooling(self, folder: str, hidden: int) -> Pooling:
        config = self._config(folder)
        switched_on = [mode for switch, mode in MODE_SWITCHES.items() if config.get(switch)]
        stated = config.get("pooling_mode") or switched_on or "mean"
        modes = (stated,) if isinstance(stated, str) else tuple(stated)
        if unknown := [mode for mode in modes if mode not in MODE_SWITCHES.values()]:
            raise self._unsupported(f"pools by {unknown[0]!r}")
        includes_prompt = bool(config.get("include_prompt", True))
        return Pooling(modes, dimensions=len(modes) * hidden, includes_prompt=includes_prompt)

    def _dense(self, folder: str, inputs: int) -> Dense:
        config = self._config(folder)
        if config.get("use_residual"):
            raise self._unsupported("has a Dense module with a residual connection")
        outputs = config.get("out_features")
        if config.get("in_features") != inputs or type(outputs) is not int or outputs < 1:
            sizes = f"{config.get('in_features')} values to {outputs}"
            what = f"{folder}/config.json takes {sizes}, and the module before it gives {inputs}"
            raise self._source.damaged(what, "config-invalid")
        weights = next((name for name in DENSE_WEIGHTS if self._include(f"{folder}/{name}")), None)
        if weights is None:
            raise self._source.damaged(f"{folder}/{DENSE_WEIGHTS[0]} is missing", "weights-missing")
        activation = self._activation(config.get("activation_function") or "torch.nn.Tanh", DENSE_ACTIVATIONS)
        return Dense(folder, inputs, outputs, activation, weights)

    def _activation(self, path: str, supported: tuple[str, ...]) -> str:
        name = path.rpartition(".")[2]
        if not path.startswith("torch.") or name not in supported:
            raise self._unsupported(f"has the activation {path}")
        return name

    def _prompts(self) -> tuple[dict[str, str], str | None]:
        settings = self._source.read_json(MODEL_SETTINGS)
        prompts = {name: str(text or "") for name, text in (settings.get("prompts") or {}).items()}
        default = settings.get("default_prompt_name")
        if default is not None and default not in prompts:
            what = f"{MODEL_SETTINGS} has {default!r} as its default prompt, and no prompt of that name"
            raise self._source.damaged(what, "config-invalid")
        return prompts, default

    def _lower_case(self) -> bool:
        return bool(self._input_settings().get("do_lower_case"))

    def _input_settings(self) -> dict[str, Any]:
        return next(filter(None, map(self._source.read_json, INPUT_SETTINGS)), {}) if self.task else {}

    def _config(self, folder: str, is_required: bool = True, input_name: str = VECTOR) -> dict[str, Any]:
        name = f"{folder}/config.json"
        if not self._include(name) and is_required:
            raise self._source.damaged(f"{name}, which {MODULES} lists, is missing", "weights-missing")
        config = self._source.read_json(name)
        if {config.get("module_input_name"), config.get("module_output_name")} - {None, input_name}:
            raise self._unsupported(f"applies {folder} to something other than the text's one vector")
        return config

    def _include(self, name: str) -> bool:
        if actual := self._source.find(name):
            self.files[name] = actual
        return bool(actual)

    def _unsupported(self, what: str, fix: str | None = None) -> StokerError:
        message = f"{self._source.name} {what}, which Stoker does not support."
        usual = "Choose a model made of Transformer, Pooling, Dense and Normalize, or a plain CrossEncoder."
        return StokerError("architecture-unsupported", message, fix or usual)
