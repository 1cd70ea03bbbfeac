"""Loads a model's tokenizer, and makes the service that generates with it."""

import argparse
from pathlib import Path
from typing import Any

from .constraints import ConstraintCompiler
from .generation_service import GenerationService
from .prompts import PromptBuilder
from .tokenizer_file import follow_file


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
    follow_file(tokenizer, options.model)
    if processor:
        follow_file(processor.tokenizer, options.model)
    may_fetch = bool(processor and options.allow_image_urls)
    prompt_builder = PromptBuilder(tokenizer, vocabulary, processor, may_fetch, has_encoder)
    eos = {token for token in (*options.end_tokens, tokenizer.eos_token_id) if token is not None}
    constraints = ConstraintCompiler(tokenizer, vocabulary, eos)
    return GenerationService(options.name, options.context, prompt_builder, constraints, eos)
