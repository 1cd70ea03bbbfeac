"""Runs lmdeploy's command line with our patches, and with an API key that the process list cannot see.

It needs a key even on loopback: its /update_weights route unpickles whatever it is sent.
"""

import importlib
import json
import os
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from launcher.chat_formats.markers import MarkerSearch

from . import lmdeploy_chat, lmdeploy_tokens


def main(arguments: list[str]) -> None:
    sys.argv = ["lmdeploy", *arguments, "--api-keys", os.environ.pop("STOKER_ENGINE_KEY")]
    engine = importlib.import_module("lmdeploy.serve.core.async_engine").AsyncEngine
    refuse_empty_prompts(engine)
    lmdeploy_tokens.mend_end_tokens(engine, json.loads(os.environ["STOKER_END_TOKENS"]))
    honour_stop_strings(engine)
    lmdeploy_tokens.mend_tokenizer()
    lmdeploy_tokens.mend_prompts(engine)
    mend_the_engines_process()
    keep_the_lock_manager()
    lmdeploy_chat.mend_template()
    lmdeploy_chat.mend_parser()
    importlib.import_module("lmdeploy.cli.entrypoint").run()


def refuse_empty_prompts(engine: Any) -> None:
    """Patch the engine to refuse an empty prompt, which would end its loop for all clients."""
    errors = importlib.import_module("lmdeploy.serve.core.exceptions")
    preprocess_any = engine.preprocess

    async def preprocess(self: Any, *arguments: Any, **options: Any) -> Any:
        request = await preprocess_any(self, *arguments, **options)
        if request.input_token_len == 0:
            self.session_mgr.remove(request.session)
            raise errors.RequestError(errors.ErrorCode.INVALID_REQUEST, "The prompt is empty.")
        return request

    engine.preprocess = preprocess


def honour_stop_strings(engine: Any) -> None:
    """Ends a reply just after its stop string, which the gateway then cuts off or keeps.

    By itself lmdeploy ignores a string of several tokens, and for others drops a whole token that holds it.
    """
    configure = engine._determine_gen_config
    generate_all = engine.generate

    def determine_gen_config(self: Any, input_ids: list[int], gen_config: Any) -> Any:
        stops = gen_config.stop_words or []
        without_stops = replace(gen_config, stop_words=None, include_stop_str_in_output=False)
        config = configure(self, input_ids, without_stops)
        # A special token never becomes text.
        added = self.tokenizer.model.model.added_tokens_decoder.items() if stops else ()
        config.stop_token_ids += [id for id, token in added if token.special and token.content in stops]
        config.stop_words = stops
        return config

    async def generate(self: Any, request: Any, **options: Any) -> AsyncIterator[Any]:
        stop = MarkerSearch(filter(None, request.gen_config.stop_words))
        async with aclosing(generate_all(self, request, **options)) as outputs:
            async for output in outputs:
                text = stop.add(output.response)
                if stop.found:
                    break  # Closing it cancels the request, as when a client leaves.
                yield replace(output, response=text + stop.held if output.finish_reason else text)
        if stop.found:
            yield replace(output, response=text + stop.found, finish_reason="stop")

    engine._determine_gen_config = determine_gen_config
    engine.generate = generate


def mend_the_engines_process() -> None:
    """A spawned process gets our `sys.path`, and imports its first function by name."""
    sys.path.append(str(Path(__file__).with_name("engine_process")))
    patches = importlib.import_module("stoker_lmdeploy_engine")
    engine = importlib.import_module("lmdeploy.pytorch.engine.mp_engine.zmq_engine").ZMQMPEngine
    engine._mp_proc = staticmethod(patches.run_engine)


def keep_the_lock_manager() -> None:
    """Keep lmdeploy's multiprocessing manager alive. Its engine dies if the manager ends too early."""
    processes: Any = importlib.import_module("torch.multiprocessing")
    start_once = cache(processes.Manager)
    processes.Manager = lambda: nullcontext(start_once())
