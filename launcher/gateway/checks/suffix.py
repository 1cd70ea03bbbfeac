"""Turns a completion with a `suffix` into a plain one, with the model's fill-in-the-middle tokens."""

from collections.abc import Mapping
from dataclasses import replace

from launcher.backend.api import HttpError, Request
from launcher.gateway.upstream import Upstream


def filling_the_gap(
    request: Request, upstream: Upstream, other_files: Mapping[str, str] | None = None
) -> Request:
    """The request whose reply is the text between its prompt and its suffix."""
    infill = upstream.rules.infill
    if infill is None:
        message = (
            "This model has no tokens for fill-in-the-middle, or its files are not here. Use a code model."
        )
        raise HttpError(400, message, "unsupported_parameter", "suffix")
    if request.fields.get("echo") or not all(isinstance(prompt, str) for prompt in request.prompts):
        raise HttpError(400, "With suffix, the prompt must be text, and echo must be off.", param="suffix")
    fields = dict(request.fields)
    suffix = fields.pop("suffix", "")
    prompts = [infill.prompt(prompt, suffix, other_files) for prompt in request.prompts]
    fields["prompt"] = prompts[0] if len(prompts) == 1 else prompts
    if upstream.api.is_known_to_have("stop_token_ids"):
        ends = [upstream.rules.markers[text] for text in infill.ends]
        fields["stop_token_ids"] = [*fields.get("stop_token_ids", ()), *ends]
    return replace(request, fields=fields)
