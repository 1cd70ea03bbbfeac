"""How llama-server is told to sample and to stop as transformers does."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle

from launcher.backend import AnswerRules, Job, Setup, api
from launcher.backend.api import Events, HttpError, Json, Request

from ..install.binary import END_TOKENS_FLAG
from ..server_flags import UserFlags
from .build import RunningBuild

# top_k keeps the same tokens before the temperature as after it, and leaves less to compute.
SAMPLERS = "penalties;top_k;temperature;top_p;min_p"
TURN_ON_SAMPLERS = """
    --sampler-seq --sampling-seq --dry-multiplier --xtc-probability --typical --typical-p --top-nsigma
    --top-n-sigma --adaptive-target
""".split()
DEFAULT_FLAGS = {
    "temperature": ("--temp", "--temperature"),
    "top_p": ("--top-p",),
    "top_k": ("--top-k",),
    "min_p": ("--min-p",),
    "repetition_penalty": ("--repeat-penalty",),
}
# Upstream ends a reply at the token of each of these keys, besides the header's eos_token_id.
END_TOKEN_KEYS = [f"tokenizer.ggml.{name}_token_id" for name in "eot eom fim_pad fim_rep fim_sep".split()]
GREEDY_BELOW = 1e-5
USE_OUR_BUILD = "Or run `serve install llamacpp --from-source`, and start the server again."


def sampling_flags(job: Job, setup: Setup) -> dict[str, object]:
    """These also overrule a GGUF header, which may turn on any sampler."""
    if job.model.pooling:
        return {}
    samplers = None if job.arguments.has(*TURN_ON_SAMPLERS) else SAMPLERS
    return {"--samplers": samplers, "--mirostat": 0, "--repeat-last-n": setup.context}


def defaults_to_send(flags: UserFlags) -> frozenset[str]:
    return frozenset(name for name, spellings in DEFAULT_FLAGS.items() if not flags.has(*spellings))


def end_token_flags(rules: AnswerRules, replaces: bool, flags: UserFlags) -> Iterator[str]:
    """With `replaces`, the engine stops at these alone. Otherwise also at those that it knows by name."""
    if replaces and rules.end_tokens:
        yield from (END_TOKENS_FLAG, ",".join(map(str, rules.end_tokens)))
        return
    for key, token in zip(END_TOKEN_KEYS, cycle(rules.end_tokens)):
        if not any(key in word for word in flags.words):
            yield from ("--override-kv", f"{key}=int:{token}")


class SampleAndStop(api.BackendStage):
    """Penalties count only the reply, and `ignore_eos` and `stop_token_ids` mean what they do on vLLM."""

    def __init__(self, inner: api.Stage, engine: api.RunningEngine, build: RunningBuild) -> None:
        super().__init__(inner, engine)
        self._build = build
        self._texts = {id: text for text, id in engine.rules.markers.items()}

    def __call__(self, request: Request) -> Events:
        fields = dict(request.fields)
        if fields.get("temperature", 1) < GREEDY_BELOW:
            fields |= {"temperature": 0, "top_k": 1}
        window = fields.get("repeat_last_n")
        if isinstance(window, int | float) and not 0 <= window < (self.engine.context or 0):
            del fields["repeat_last_n"]  # It means the whole context. The engine would allocate all of it.
        ignores_end = fields.pop("ignore_eos", False) and not request.is_constrained  # A grammar must end.
        stops = list(fields.pop("stop_token_ids", ()))
        if not ignores_end:
            stops += list(self.engine.rules.end_tokens)[len(END_TOKEN_KEYS) :]
        if self._build.is_patched:
            fields |= {"penalty_prompt_n": 0, "stop_at_eog": not ignores_end, "stop_token_ids": stops}
        else:
            fields |= {"ignore_eos": ignores_end, **self._stop_strings(fields, stops)}
            fields |= _cancel_frequency_of_prompt(fields)
        return self.inner(replace(request, fields=fields))

    def _stop_strings(self, fields: Json, tokens: list[int]) -> Json:
        """Upstream can stop at a special token if it prints it."""
        if not self._texts.keys() >= set(tokens):
            message = f"This build of llamacpp stops only at special tokens. Use stop. {USE_OUR_BUILD}"
            raise HttpError(400, message, "unsupported_parameter", "stop_token_ids")
        texts = [self._texts[token] for token in tokens]
        return {name: [*fields.get(name, ()), *texts] for name in ("stop", "preserved_tokens") if texts}


def _cancel_frequency_of_prompt(fields: Json) -> Json:
    """Upstream penalises the prompt's tokens too, which a bias can undo."""
    penalty = fields.get("frequency_penalty")
    if not penalty:
        return {}
    prompt = fields.get("prompt_tokens", fields.get("prompt"))
    if not isinstance(prompt, list) or fields.get("repetition_penalty", 1) != 1:  # That would scale the bias.
        message = (
            "This build of llamacpp has frequency_penalty only for text, with the model's chat template and a"
            f" repetition_penalty of 1. Leave one out. {USE_OUR_BUILD}"
        )
        raise HttpError(400, message, "unsupported_parameter", "frequency_penalty")
    biases = {str(token): count * penalty for token, count in Counter(prompt).items()}
    for token, bias in fields.get("logit_bias", {}).items():
        biases[token] = biases.get(token, 0) + bias
    return {"logit_bias": biases}
