"""A plugin that vLLM loads in each of its processes. It cannot import the rest of Stoker."""

import hmac
import importlib
import inspect
import multiprocessing
import os
import socket
from functools import cache
from importlib.metadata import version
from typing import Any


def register() -> None:
    listen_on_loopback_only()
    is_api_server = multiprocessing.parent_process() is None
    if is_api_server and version("vllm").startswith("0.19."):
        give_logprobs_their_bytes()
        leave_answers_without_thinking_whole()


class SleepRoutes:
    """Middleware with a route to sleep, and one to wake.

    vLLM's own need its development mode, which also lets any local program call into the workers without
    the key. Sleep mode alone adds such routes too, so here every request that is not a GET needs the key.
    """

    def __init__(self, app: Any) -> None:
        self._app = app
        self._authorization = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        handler = self._app
        if scope["type"] == "http" and scope["method"] != "GET":
            respond = importlib.import_module("starlette.responses").JSONResponse
            given = dict(scope["headers"]).get(b"authorization", b"")
            if not hmac.compare_digest(given, self._authorization):
                handler = respond({"error": "Unauthorized"}, 401)
            elif scope["path"] in ("/v1/stoker/sleep", "/v1/stoker/wake"):
                engine = scope["app"].state.engine_client
                must_sleep = scope["path"].endswith("sleep")
                await (_sleep(engine) if must_sleep else engine.wake_up())
                handler = respond({}, 200 if await engine.is_sleeping() == must_sleep else 500)
        await handler(scope, receive, send)


async def _sleep(engine: Any) -> None:
    """The weights do not change, so what --kv-offloading-size holds in main memory stays valid."""
    can_keep = "reset_connector" in inspect.signature(engine.sleep).parameters
    await engine.sleep(1, **({"reset_connector": False} if can_keep else {}))


def listen_on_loopback_only() -> None:
    """torch's store has no password, and listens on every interface whatever address it is given."""
    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
    open_store = rendezvous.TCPStore

    def open_on_loopback(*, host_name: str, port: int, is_master: bool, **options: Any) -> Any:
        if is_master and host_name == "127.0.0.1":
            options["master_listen_fd"] = socket.create_server((host_name, port)).detach()
        return open_store(host_name=host_name, port=port, is_master=is_master, **options)

    rendezvous.TCPStore = open_on_loopback


def give_logprobs_their_bytes() -> None:
    """It takes a token's bytes from the token's text, which a part of a character does not have."""
    chat: Any = importlib.import_module("vllm.entrypoints.openai.chat_completion.serving").OpenAIServingChat
    create_from_text = chat._create_chat_logprobs

    def create(
        self: Any, token_ids: list[int], top_logprobs: list[Any], tokenizer: Any, **options: Any
    ) -> Any:
        logprobs = create_from_text(self, token_ids, top_logprobs, tokenizer, **options)
        if not hasattr(tokenizer, "backend_tokenizer"):  # Mistral's has no table of its pieces.
            return logprobs
        pieces = _pieces_of(tokenizer)
        for entry, token_id, alternatives in zip(logprobs.content, token_ids, top_logprobs, strict=False):
            _describe(entry, token_id, pieces)
            for alternative, alternative_id in zip(entry.top_logprobs, alternatives or (), strict=False):
                _describe(alternative, alternative_id, pieces)
        return logprobs

    chat._create_chat_logprobs = create


def _describe(entry: Any, token_id: int, pieces: list[bytes]) -> None:
    if token_id < len(pieces) and pieces[token_id]:
        entry.bytes = list(pieces[token_id])
        entry.token = pieces[token_id].decode(errors="replace")


@cache
def _pieces_of(tokenizer: Any) -> Any:
    return importlib.import_module("xgrammar").TokenizerInfo.from_huggingface(tokenizer).decoded_vocab


def leave_answers_without_thinking_whole() -> None:
    """With thinking off, it still cuts a whole reply at a thinking marker that the answer only quotes."""
    parser: Any = importlib.import_module("vllm.reasoning.qwen3_reasoning_parser").Qwen3ReasoningParser
    split = parser.extract_reasoning

    def extract_reasoning(self: Any, model_output: str, request: Any) -> Any:
        return split(self, model_output, request) if self.thinking_enabled else (None, model_output)

    parser.extract_reasoning = extract_reasoning
