"""Chat templates for models that have none in their files."""

from dataclasses import replace

from launcher.models.model import ChatTemplate, Model
from launcher.models.templates.family_formats import FOR_EACH_MESSAGE

PLAIN = ChatTemplate(
    "plain",
    "{{ bos_token or '' }}"
    + FOR_EACH_MESSAGE
    + "{{ message.role | capitalize }}: {{ text + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}",
    ("\nUser:", "\nAssistant:"),
    "a base model has none, so chat is laid out as User: and Assistant: lines",
)
BARE = ChatTemplate(
    "the texts alone",
    FOR_EACH_MESSAGE + "{{ text + ('' if loop.last else '\n') }}{% endfor %}",
    (),
    "an encoder-decoder reads an instruction as plain text",
)
_IN_CODE = "this family keeps its chat format in Python code"
BY_MODEL_TYPE = {
    "codeshell": ChatTemplate(
        "codeshell",
        FOR_EACH_MESSAGE
        + "{% if message.role == 'user' %}## human:{% elif message.role == 'assistant' %}## assistant: "
        "{% endif %}{{ text }}|<end>|{% endfor %}{% if add_generation_prompt %}## assistant:{% endif %}",
        ("|<end>|", "|end|", "## human:"),
        _IN_CODE,
    ),
    "baichuan": ChatTemplate(
        "baichuan2",
        FOR_EACH_MESSAGE
        + "{% if message.role == 'user' %}<reserved_106>{% elif message.role == 'assistant' %}<reserved_107>"
        "{% endif %}{{ text }}{% endfor %}{% if add_generation_prompt %}<reserved_107>{% endif %}",
        (),
        _IN_CODE,
    ),
}
# The first Baichuan shares the model type, with a smaller vocabulary and other role tokens.
BAICHUAN_1_VOCABULARY = 64000


def template_for(model: Model) -> ChatTemplate | None:
    """The chat template that Stoker supplies, or None if the model's own is used."""
    if known := model.given_template or model.supplied_template:
        return known
    if model.chat_template or model.task != "generate":
        return None
    if model.is_encoder_decoder:
        return BARE
    if model.needs_template:
        return replace(PLAIN, why="--force serves this chat model without its own format")
    template = BY_MODEL_TYPE.get(model.model_type, PLAIN)
    if template.name == "baichuan2" and model.shape.vocabulary == BAICHUAN_1_VOCABULARY:
        jinja = template.jinja.replace("reserved_106", "reserved_102").replace("reserved_107", "reserved_103")
        return ChatTemplate("baichuan", jinja, (), _IN_CODE)
    return template
