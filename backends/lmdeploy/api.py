"""How lmdeploy's routes differ from OpenAI's: as it is published, and as our worker mends it."""

import re
from dataclasses import replace
from functools import partial

from launcher.backend import Job, Model
from launcher.backend.api import ALL_SAMPLING, Api, Json, TrimStopText
from launcher.backend.api.constraints import SendGbnf

from .. import common
from . import parsers

# Its request has no room for other fields, so the worker's travel as this variable of the template.
FOR_THE_WORKER = "stoker"


def _for_the_published_server(body: Json) -> Json:
    asked = body.pop("structured_outputs", {})
    if pattern := asked.get("regex") or "|".join(map(re.escape, asked.get("choice", ()))):
        body["response_format"] = {"type": "regex_schema", "regex_schema": pattern}
    if "response_format" in body and body.get("tool_choice") != "required":
        # Its grammar holds from the first token, and its parser would take the reply for a thought.
        off = {"enable_thinking": False, "thinking": False}
        body["chat_template_kwargs"] = {**body.get("chat_template_kwargs", {}), **off}
    return body


AS_PUBLISHED = Api(
    lacks=frozenset(
        {"presence_penalty", "frequency_penalty", "echo"}  # accepted, and ignored
        | {"logprobs", "top_logprobs"}  # need an engine mode that slows every request
        | {"logit_bias"}  # cannot be pickled on its way to the engine's process
    ),
    reads_token_ids=False,
    extensions=frozenset({"guided_choice", "guided_regex", "chat_template_kwargs", "ignore_eos"}),
    reads_named_tool=False,
    forces_calls=False,  # Only some of its parsers can.
    gives_several_replies=False,  # A completion ignores `n`, and streams every prompt's reply as the first.
    rewrite=_for_the_published_server,
    owner="lmdeploy",
)


def with_our_worker(job: Job) -> Api:
    extensions = {*(AS_PUBLISHED.extensions or ()), "include_stop_str_in_output"}
    has_own_defaults = job.arguments.has("--generation-config")
    sampling = frozenset() if has_own_defaults else ALL_SAMPLING
    api = replace(AS_PUBLISHED, stages=(TrimStopText,), extensions=frozenset(extensions), sampling=sampling)
    if not job.arguments.has("--enable-prefix-caching"):
        api = replace(api, separates_caches="if told")
    if job.model.text_type == "gpt_oss":  # It has a parser of its own for everything, which stays as it is.
        return api
    extensions |= {"guided_grammar", "stop_token_ids", "add_special_tokens"}
    if parsers.uses_models_template(job):
        extensions.add("continue_final_message")
    tool_parser = job.arguments.text("--tool-call-parser") or parsers.for_tools(job.model)
    is_shown = job.model.shows_tools or not parsers.uses_models_template(job)
    return replace(
        common.with_tools_if(api, is_shown and bool(tool_parser)),
        extensions=frozenset(extensions),
        reads_token_ids=True,
        forces_calls=tool_parser not in parsers.WITHOUT_GRAMMAR,
        strict_tools="none" if tool_parser in parsers.WITHOUT_GRAMMAR else "plain",
        stages=(SendGbnf, TrimStopText),
        rewrite=partial(_for_our_worker, job.model),
    )


def _completion_for_our_worker(body: Json) -> Json:
    """Wraps the one prompt in what `workers/lmdeploy_tokens.py` reads."""
    prompt = body["prompt"]
    if isinstance(prompt, list) and not isinstance(prompt[0], int):
        (prompt,) = prompt
    wrapped = {
        "prompt": prompt,
        "add_special_tokens": body.pop("add_special_tokens", True),
        "stop_token_ids": body.pop("stop_token_ids", []),
    }
    return {**body, "prompt": [wrapped]}


def _for_our_worker(model: Model, body: Json) -> Json:
    """Adds what `workers/lmdeploy_chat.py` reads."""
    if "messages" not in body:
        return _completion_for_our_worker(body)
    variables, reasoning = body.get("chat_template_kwargs", {}), model.reasoning
    continues = bool(body.get("continue_final_message"))
    switches = [variables[name] for name in reasoning.switches if name in variables]
    is_switched_on = bool(switches[0]) if switches else not reasoning.is_off_by_default
    is_thinking = not continues and reasoning.is_opened(variables, body["messages"])
    chat = {
        "tools": None if body.get("tool_choice") == "none" else body.get("tools"),
        "parallel_tool_calls": body.get("parallel_tool_calls", True),
        "stop_token_ids": body.pop("stop_token_ids", []),
        "continue_final_message": continues,
        "add_generation_prompt": body.get("add_generation_prompt", not continues),
        "is_thinking": is_thinking,
        "may_think": is_thinking or (is_switched_on and not continues),
        "answer": _answer_format(body.pop("structured_outputs", {})),
    }
    return {**body, "chat_template_kwargs": {**variables, FOR_THE_WORKER: chat}}


def _answer_format(asked: Json) -> Json | None:
    """As one of xgrammar's structural tags, which can follow a thought."""
    return {"type": "grammar", "grammar": asked["grammar"]} if "grammar" in asked else None
