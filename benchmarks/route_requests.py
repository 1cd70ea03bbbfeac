"""One request for each route and size. The text is the source of Python's own library."""

import argparse
import inspect
import json
import textwrap
from collections import namedtuple

# `peers_route` and `peers_body` are the same work for llama-server, if it spells that differently.
Case = namedtuple("Case", "route size body peers_route peers_body", defaults=[None, None])

ROUND = "<round>"  # is replaced by the round's number, so that a large prompt ends differently each time
SOURCE = inspect.getsource(argparse)[:60_000] + ROUND
PIECES = textwrap.wrap(SOURCE.removesuffix(ROUND), 300)
LINE = "What does this function return?"
TOOLS = 40
TURNS = 100
LONG_REPLY = 500
TEXTS = 128


def schema(number):
    described = {"type": "string", "description": PIECES[number]}
    properties = {"path": described, "line": {"type": "integer"}, "mode": {"enum": ["read", "write"]}}
    return {"type": "object", "properties": properties, "required": ["path"]}


def functions():
    return [{"name": f"tool_{n}", "description": PIECES[-n], "parameters": schema(n)} for n in range(TOOLS)]


def calls():
    """An agent's history: each call's id, tool, arguments and result."""
    results = [*PIECES[: TURNS - 1], ROUND]
    return [(f"call_{n}", f"tool_{n % TOOLS}", {"path": f"{n}.py"}, results[n]) for n in range(TURNS)]


def openai_history():
    messages = [{"role": "user", "content": LINE}]
    for id, name, arguments, result in calls():
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": id, "content": result})
    return {"messages": messages, "tools": [{"type": "function", "function": each} for each in functions()]}


def responses_history():
    items = [{"role": "user", "content": LINE}]
    for id, name, arguments, result in calls():
        items.append(
            {"type": "function_call", "call_id": id, "name": name, "arguments": json.dumps(arguments)}
        )
        items.append({"type": "function_call_output", "call_id": id, "output": result})
    return {"input": items, "tools": [{"type": "function", "strict": False, **each} for each in functions()]}


def anthropic_history():
    messages = [{"role": "user", "content": LINE}]
    for id, name, arguments, result in calls():
        use = {"type": "tool_use", "id": id, "name": name, "input": arguments}
        messages.append({"role": "assistant", "content": [use]})
        messages.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": result}]}
        )
    tools = [{"input_schema": each.pop("parameters"), **each} for each in functions()]
    return {"messages": messages, "tools": tools}


def three_sizes(route, small, large, limit):
    greedy = {"model": "any", "temperature": 0}
    yield Case(route, "small", {**greedy, **small, limit: 1})
    yield Case(route, "large", {**greedy, **large, limit: 1})
    yield Case(route, "long reply", {**greedy, **small, limit: LONG_REPLY, "stream": True})


def tgi_case(route, size, text, tokens):
    peers = {"prompt": text, "n_predict": tokens, "temperature": 0, "stream": route.endswith("stream")}
    return Case(route, size, {"inputs": text, "parameters": {"max_new_tokens": tokens}}, "/completion", peers)


def generating():
    chat = {"messages": [{"role": "user", "content": LINE}]}
    yield from three_sizes("/v1/chat/completions", chat, openai_history(), "max_tokens")
    yield from three_sizes("/v1/completions", {"prompt": LINE}, {"prompt": SOURCE}, "max_tokens")
    yield from three_sizes("/v1/responses", {"input": LINE}, responses_history(), "max_output_tokens")
    yield from three_sizes("/v1/messages", chat, anthropic_history(), "max_tokens")
    yield tgi_case("/generate", "small", LINE, 1)
    yield tgi_case("/generate", "large", SOURCE, 1)
    yield tgi_case("/generate_stream", "long reply", LINE, LONG_REPLY)
    gap = {"input_prefix": PIECES[0], "input_suffix": PIECES[1]}
    files = [{"filename": f"{number}.py", "text": text} for number, text in enumerate(PIECES[:TURNS])]
    yield from three_sizes("/infill", gap, {**gap, "input_extra": files, "prompt": ROUND}, "n_predict")
    for route, small, large in (
        ("/v1/responses/input_tokens", {"input": LINE}, responses_history()),
        ("/v1/messages/count_tokens", chat, anthropic_history()),
        ("/tokenize", {"content": LINE}, {"content": SOURCE}),
        ("/detokenize", {"tokens": [500, 600]}, {"tokens": list(range(500, 20_500))}),
    ):
        yield Case(route, "small", {"model": "any", **small})
        yield Case(route, "large", {"model": "any", **large})


def embedding():
    yield Case("/v1/embeddings", "small", {"input": LINE})
    yield Case("/v1/embeddings", "large", {"input": PIECES[:TEXTS]})


def reranking():
    yield Case("/v1/rerank", "small", {"query": LINE, "documents": [LINE]})
    yield Case("/v1/rerank", "large", {"query": LINE, "documents": PIECES[:TEXTS]})
