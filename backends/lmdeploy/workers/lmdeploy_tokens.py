"""Makes lmdeploy use the model's own tokens: in a prompt, at the end of a reply, and in its counts."""

import importlib
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.workers.openai_api.tokenizer_file import follow_file

from .lmdeploy_chat import VARIABLE, ChatText


def mend_tokenizer() -> None:
    """Patch its tokenizer to follow tokenizer.json, and to add no special token to a chat."""
    tokenizer = importlib.import_module("lmdeploy.tokenizer").Tokenizer
    load_as_published = tokenizer.__init__

    def load(self: Any, model_path: str, *arguments: Any, **options: Any) -> None:
        load_as_published(self, model_path, *arguments, **options)
        follow_file(self.model.model, Path(model_path))

    def encode(
        self: Any, text: str, add_bos: bool = True, add_special_tokens: bool = True, **options: Any
    ) -> Any:
        return self.model.encode(
            text, add_bos, add_special_tokens and not isinstance(text, ChatText), **options
        )

    tokenizer.__init__ = load
    tokenizer.encode = encode


def mend_prompts(engine: Any) -> None:
    """Patch the engine to read the fields that its requests lack, which the backend sends with the prompt."""
    preprocess_as_published = engine.preprocess

    async def preprocess(self: Any, prompt: Any, *arguments: Any, **options: Any) -> Any:
        ours = (options.get("chat_template_kwargs") or {}).get(VARIABLE, {})
        if isinstance(prompt, dict):
            ours = prompt
            tokens = ours["prompt"]
            if isinstance(tokens, str):
                tokens = self.tokenizer.encode(tokens, add_special_tokens=ours["add_special_tokens"])
            first = self.tokenizer.bos_token_id
            options["input_ids"] = tokens or [self.tokenizer.eos_token_id if first is None else first]
            prompt = None
        request = await preprocess_as_published(self, prompt, *arguments, **options)
        request.gen_config.stop_token_ids += ours.get("stop_token_ids", [])
        return request

    engine.preprocess = preprocess


def mend_end_tokens(engine: Any, end_tokens: list[int]) -> None:
    """Patch the engine to stop at the model's end tokens, and to count the one that ends a reply."""
    configure = engine._determine_gen_config
    generate_as_published = engine.generate

    def determine_gen_config(self: Any, input_ids: list[int], gen_config: Any) -> Any:
        if end_tokens:
            gen_config = replace(gen_config, stop_token_ids=list(end_tokens))
        config = configure(self, input_ids, gen_config)
        if config.ignore_eos:  # It would forbid those tokens, where other engines write on after them.
            return replace(config, ignore_eos=False, stop_token_ids=[])
        return config

    async def generate(self: Any, request: Any, **options: Any) -> AsyncIterator[Any]:
        async with aclosing(generate_as_published(self, request, **options)) as outputs:
            async for output in outputs:
                has_end_token = output.finish_reason == "stop"
                yield replace(output, generate_token_len=output.generate_token_len + has_end_token)

    engine._determine_gen_config = determine_gen_config
    engine.generate = generate
