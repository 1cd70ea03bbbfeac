"""Chat templates for models that have none in their files."""

from launcher.models.model import ChatTemplate, Model

# `text` is a message's content, whether that is a string or a list of parts.
_FOR_EACH = (
    "{% for message in messages %}"
    "{% set text = message.content if message.content is string "
    "else message.content | map(attribute='text') | join('\n') %}"
)


PLAIN = ChatTemplate(
    "plain",
    "{{ bos_token or '' }}" + _FOR_EACH + "{{ message.role | capitalize }}: {{ text + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}",
    ("\nUser:", "\nAssistant:"),
    "a base model has none, so chat is laid out as User: and Assistant: lines",
)
BARE = ChatTemplate(
    "the texts alone",
    _FOR_EACH + "{{ text + ('' if loop.last else '\n') }}{% endfor %}",
    (),
    "an encoder-decoder reads an instruction as plain text",
)
_IN_CODE = "this family keeps its chat format in Python code"
BY_MODEL_TYPE = {
    "codeshell": ChatTemplate(
        "codeshell",
        _FOR_EACH
        + "{% if message.role == 'user' %}## human:{% elif message.role == 'assistant' %}## assistant: "
        "{% endif %}{{ text }}|<end>|{% endfor %}{% if add_generation_prompt %}## assistant:{% endif %}",
        ("|<end>|", "|end|", "## human:"),
        _IN_CODE,
    ),
    "baichuan": ChatTemplate(
        "baichuan2",
        _FOR_EACH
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
    if model.given_template:
        return model.given_template
    if model.chat_template or model.task != "generate":
        return None
    if model.is_encoder_decoder:
        return BARE
    template = BY_MODEL_TYPE.get(model.model_type, PLAIN)
    if template.name == "baichuan2" and model.shape.vocabulary == BAICHUAN_1_VOCABULARY:
        jinja = template.jinja.replace("reserved_106", "reserved_102").replace("reserved_107", "reserved_103")
        return ChatTemplate("baichuan", jinja, (), _IN_CODE)
    return template
