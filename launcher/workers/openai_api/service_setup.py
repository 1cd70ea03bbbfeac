"""What a model's folder says about text: its tokenizer, its end tokens and its sampling defaults."""

import argparse
import json
from pathlib import Path
from typing import Any

from .constraints import ConstraintCompiler
from .generation_service import GenerationService
from .parameters import Sampling
from .prompts import PromptBuilder


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        tokenizer.encode("a")  # The first call changes its settings, which threads must not do at once.
    except Exception as error:
        raise RuntimeError(f"The tokenizer could not be loaded: {error}") from error
    _require_valid_template(tokenizer)
    return tokenizer


def _require_valid_template(tokenizer: Any) -> None:
    """Compile the template now: on first use, its syntax error would be reported as the client's."""
    from jinja2 import TemplateSyntaxError

    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        message = f"The tokenizer could not be loaded: its chat template is not valid Jinja: {error}"
        raise RuntimeError(message) from error
    except Exception:
        pass  # A sound template may still refuse these messages.


def make_service(
    options: argparse.Namespace,
    tokenizer: Any,
    vocabulary: int,
    processor: Any = None,
    has_encoder: bool = False,
) -> GenerationService:
    may_fetch = bool(processor and options.allow_image_urls)
    prompt_builder = PromptBuilder(tokenizer, vocabulary, processor, may_fetch, has_encoder)
    eos = _end_tokens(options.model, tokenizer)
    defaults = _sampling_defaults(options.model)
    constraints = ConstraintCompiler(tokenizer, vocabulary, eos)
    return GenerationService(options.name, options.context, prompt_builder, constraints, eos, defaults)


def _end_tokens(folder: Path, tokenizer: Any) -> set[int]:
    stated = (_read(folder / "config.json") | _read(folder / "generation_config.json")).get("eos_token_id")
    listed = stated if isinstance(stated, list) else [stated]
    return {token for token in (*listed, tokenizer.eos_token_id) if isinstance(token, int)}


def _sampling_defaults(folder: Path) -> Sampling:
    config = _read(folder / "generation_config.json")
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    return Sampling(**{name: config[name] for name in names if config.get(name) is not None})


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
