"""Makes vLLM read the prompt that the model's files define.

It would rebuild tools and messages before it renders them, and transformers would rebuild the tokenizer.
So the gateway renders a chat, and vLLM gets a template that prints that text, and tokenizer.json as it is.
"""

import json
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

from launcher.backend import Job, Model, Site, StokerError, api, options, template_for
from launcher.backend.api import Events, HttpError, Request

VARIABLE = "stoker_prompt"
TEMPLATE_FILE = "chat.jinja"
TOKENIZER_FOLDER = "tokenizer"
TOKENIZER_SETTINGS = "tokenizer_config.json"
LINKED_FILES = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
# With these, transformers would load another class, or change the steps in tokenizer.json.
REBUILDING_KEYS = ("auto_map", "add_bos_token", "add_eos_token", "add_prefix_space", "backend")
# vLLM lays out these families' chats in Python, and reads no template.
WITH_OWN_RENDERER = (
    "Alpamayo2Super",
    "DeepseekV32",
    "DeepseekV4",
    "GptOss",
    "Grok1",
    "HYV4VL",
    "Inkling",
    "KimiK3",
    "MoonshotKimia",
    "QwenVL",
)
USERS_TOKENIZER = ("--tokenizer", "--tokenizer-mode", "--skip-tokenizer-init")
USERS_TEMPLATE = ("--chat-template", "--chat-template-content-format", "--default-chat-template-kwargs")


def has_mistral_files(model: Model) -> bool:
    """Whether vLLM uses Mistral's own tokenizer. Its class for images in Mistral's layout takes no other."""
    return model.weights.format == "mistral" and model.vision


def has_own_renderer(job: Job) -> bool:
    model = job.model
    if model.architecture.startswith(WITH_OWN_RENDERER) or has_mistral_files(model):
        return True
    return job.arguments.text("--tokenizer-mode") not in (None, "auto", "hf", "slow")


def lays_out_chats(job: Job) -> bool:
    """Whether vLLM has the chat format of a model whose files have none."""
    model = job.model
    has_template = model.chat_template and not model.supplied_template
    return model.architecture.startswith(WITH_OWN_RENDERER) and not has_template


def require_usable_template(job: Job) -> None:
    if job.settings.chat_template and has_mistral_files(job.model):
        message = "vllm lays out this model's chats with Mistral's own library, which takes no template."
        raise StokerError("format-unsupported", message, "Leave out --chat-template.")


def gets_rendered_chats(job: Job) -> bool:
    model = job.model
    if model.pooling or has_own_renderer(job) or job.arguments.has(*USERS_TEMPLATE):
        return False
    if model.vision:  # vLLM renders a chat with images, and may need a template of its own for that.
        return bool(model.default_template) and not model.tool_template
    return bool(model.default_template or template_for(model))


def gets_tokenizer_file(job: Job) -> bool:
    model = job.model
    if model.pooling or model.needs_code or has_own_renderer(job) or job.arguments.has(*USERS_TOKENIZER):
        return False
    return model.has_tokenizer_file


def file_options(job: Job, site: Site) -> tuple[str, ...]:
    return options(
        tokenizer=site.scratch / TOKENIZER_FOLDER if gets_tokenizer_file(job) else None,
        chat_template=site.scratch / TEMPLATE_FILE if gets_rendered_chats(job) else None,
    )


def write_files(job: Job, site: Site) -> None:
    if gets_tokenizer_file(job):
        _write_tokenizer(site, site.scratch / TOKENIZER_FOLDER)
    if gets_rendered_chats(job) and site.rules.template:
        printed = "{% if " + VARIABLE + " is defined %}{{ " + VARIABLE + " }}{% else %}\n"
        own = site.rules.template.jinja.removesuffix("\n")  # Jinja drops a template's last newline.
        (site.scratch / TEMPLATE_FILE).write_text(printed + own + "{%+ endif %}", "utf-8")


def _write_tokenizer(site: Site, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    # vLLM wants a config. For some model types, transformers would overrule the class that we name below.
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    for name in LINKED_FILES:
        if (site.model / name).is_file():
            (folder / name).unlink(missing_ok=True)
            (folder / name).symlink_to((site.model / name).resolve())
    stated = {}
    if (site.model / TOKENIZER_SETTINGS).is_file():
        stated = json.loads((site.model / TOKENIZER_SETTINGS).read_bytes())
    settings = {key: value for key, value in stated.items() if key not in REBUILDING_KEYS}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if not settings.get("eos_token"):  # The class that we replace may have had a default.
        settings["eos_token"] = next(filter(None, site.rules.end_tokens.values()), None)
    (folder / TOKENIZER_SETTINGS).write_text(json.dumps(settings))


class SendRenderedChat(api.BackendStage):
    """Send a chat's prompt as the variable that our template prints."""

    def __call__(self, request: Request) -> Events:
        return self._send(request) if request.is_chat and not request.media_parts else self.inner(request)

    async def _send(self, request: Request) -> Events:
        fields = dict(request.fields)
        variables = fields.get("chat_template_kwargs", {})  # The reasoning parser reads these too.
        fields["chat_template_kwargs"] = {**variables, VARIABLE: await self.engine.render(request)}
        fields.pop("continue_final_message", None)  # The prompt already ends inside that message.
        if self._hides_thought_markers():
            fields |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        async with aclosing(self.inner(replace(request, fields=fields))) as events:
            async for event in events:
                yield event

    def _hides_thought_markers(self) -> bool:
        """Whether they are special tokens, as Mistral's are, which vLLM would leave out of the reply."""
        rules = self.engine.rules
        markers = rules.thought_markers
        return bool(markers and markers.closer in rules.markers and markers.closer not in rules.plain_markers)


class SendMistralChat(api.BackendStage):
    """Mistral's tokenizer refuses a template's variables, and takes the effort as a field."""

    def __call__(self, request: Request) -> Events:
        fields = dict(request.fields)
        variables = dict(fields.pop("chat_template_kwargs", {}))
        if effort := variables.pop("reasoning_effort", None):
            fields["reasoning_effort"] = effort
        if variables:
            message = f"Mistral's chat format has no variable {min(variables)}."
            raise HttpError(400, message, "unsupported_parameter", "chat_template_kwargs")
        return self.inner(replace(request, fields=fields))
