"""The chat formats of well-known families, for a chat model whose files have no template.

They lay out turns of text and have no place for tools.
"""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import json
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class FamilyFormat:
    """Each turn is a text with {} for the message."""

    name: str
    user: str
    assistant: str
    system: str
    names: str = ""  # a pattern for the names of models that have this format
    types: str = ""  # a pattern for the model types whose owner's chat models have it
    aliases: tuple[str, ...] = ()  # what a model's config may call it, in lower case
    markers: tuple[str, ...] = ()  # its special tokens
    end: str | None = None  # an end token that only a model with this format has
    has_bos: bool = True
    start: str = ""  # before the first turn; {} is today's date
    opening: str | None = None  # of the reply. None: as the assistant's turn begins
    last_answer: str | None = None  # the assistant's turn at the very end, if that differs
    system_is_in_user: bool = False  # the system prompt begins the first user's message
    stops: tuple[str, ...] = ()

    def jinja(self, markers: Collection[str] = ()) -> str:
        """The template. `markers` are the model's special tokens, which show whether it thinks."""
        answer = "text.split('</think>')[-1].lstrip()" if "</think>" in markers else "text"
        assistant = _filled(self.assistant, answer)
        if self.last_answer:
            last = _filled(self.last_answer, answer)
            assistant = f"{last} if loop.last and not add_generation_prompt else {assistant}"
        system = "{{ " + _filled(self.system, "text") + " }}"
        user_text = "text"
        if self.system_is_in_user:
            system = "{% set chat.system = " + _filled(self.system, "text") + " %}"
            user_text = "chat.system ~ text"
        start = _filled(self.start, "strftime_now('%Y-%m-%d')") if "{}" in self.start else _quoted(self.start)
        opening = self.assistant.partition("{}")[0] if self.opening is None else self.opening
        return "".join(
            [
                "{{ bos_token or '' }}" if self.has_bos else "",
                "{{ " + start + " }}{% set chat = namespace(system='') %}",
                FOR_EACH_MESSAGE,
                "{% if message.role == 'system' and loop.first %}" + system,
                "{% elif message.role == 'user' %}{{ " + _filled(self.user, user_text) + " }}",
                "{% set chat.system = '' %}",
                "{% elif message.role == 'assistant' %}{{ " + assistant + " }}",
                "{% endif %}{% endfor %}",
                "{% if add_generation_prompt %}{{ " + _quoted(opening) + " }}{% endif %}",
            ]
        )


# `text` is a message's content, whether that is a string or a list of parts.
FOR_EACH_MESSAGE = (
    "{% for message in messages %}"
    "{% set text = message.content if message.content is string "
    "else message.content | map(attribute='text') | join('\n') %}"
)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _filled(turn: str, expression: str) -> str:
    before, _, after = turn.partition("{}")
    return f"{_quoted(before)} ~ {expression} ~ {_quoted(after)}"


def _turns(layout: str, assistant: str = "assistant") -> tuple[str, str, str]:
    """The user's, the assistant's and the system's turn, where they differ only in the word ROLE."""
    user, answer, system = (layout.replace("ROLE", role) for role in ("user", assistant, "system"))
    return user, answer, system


# The first that fits is taken, so a fine-tune's own format comes before that of the family under it.
FORMATS = (
    FamilyFormat(
        "Vicuna",
        "USER: {} ",
        "ASSISTANT: {}</s>",
        "{} ",
        names="vicuna|wizardlm",
        aliases=("vicuna_v1.1",),
        opening="ASSISTANT:",
    ),
    FamilyFormat(
        "Alpaca",
        "### Instruction:\n{}\n\n",
        "### Response:\n{}\n\n",
        "{}\n\n",
        names=r"(?<!chinese-)alpaca|wizardcoder|nous-hermes-(llama-?2|13b)",
        stops=("\n### Instruction:",),
    ),
    FamilyFormat("Zephyr", *_turns("<|ROLE|>\n{}</s>\n"), names="zephyr-7b|tinyllama.*chat-v1"),
    FamilyFormat(
        "OpenChat",
        "GPT4 Correct User: {}<|end_of_turn|>",
        "GPT4 Correct Assistant: {}<|end_of_turn|>",
        "{}<|end_of_turn|>",
        names=r"openchat.?3\.5|starling-lm",
        opening="GPT4 Correct Assistant:",
        stops=("<|end_of_turn|>",),
    ),
    FamilyFormat(
        "DeepSeek Coder",
        "### Instruction:\n{}\n",
        "### Response:\n{}\n<|EOT|>\n",
        "{}",
        names=r"deepseek-coder-[\d.]+b-instruct",
        stops=("<|EOT|>",),
    ),
    FamilyFormat(
        "DeepSeek V3.1",
        "<｜User｜>{}",
        "<｜Assistant｜></think>{}<｜end▁of▁sentence｜>",
        "{}",
        names=r"deepseek-?v3\.1",
    ),
    FamilyFormat(
        "DeepSeek",
        "<｜User｜>{}",
        "<｜Assistant｜>{}<｜end▁of▁sentence｜>",
        "{}",
        names=r"deepseek-?(r1|v3)(?![.\d])",
        markers=("<｜User｜>", "<｜Assistant｜>"),
    ),
    FamilyFormat(
        "Phi-4",
        *_turns("<|im_start|>ROLE<|im_sep|>{}<|im_end|>"),
        markers=("<|im_start|>", "<|im_sep|>"),
        end="<|im_end|>",
        has_bos=False,
    ),
    FamilyFormat(
        "Kimi K2",
        *_turns("<|im_ROLE|>ROLE<|im_middle|>{}<|im_end|>"),
        markers=("<|im_user|>", "<|im_middle|>"),
        end="<|im_end|>",
        has_bos=False,
        stops=("<|im_end|>",),
    ),
    FamilyFormat(
        "ChatML",
        *_turns("<|im_start|>ROLE\n{}<|im_end|>\n"),
        types="qwen.*|internlm2|lfm2.*",
        aliases=("chatml", "hermes-2", "internlm2-chat", "internvl2_5"),
        markers=("<|im_start|>", "<|im_end|>"),
        end="<|im_end|>",
        has_bos=False,
        stops=("<|im_end|>",),  # Some tokenizers declare it only in their Python code.
    ),
    FamilyFormat(
        "Llama 4",
        *_turns("<|header_start|>ROLE<|header_end|>\n\n{}<|eot|>"),
        types="llama4.*",
        markers=("<|header_start|>", "<|eot|>"),
        end="<|eot|>",
    ),
    FamilyFormat(
        "Llama 3",
        *_turns("<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>"),
        names=r"llama-?3.*instruct",
        markers=("<|start_header_id|>", "<|eot_id|>"),
        end="<|eot_id|>",
    ),
    FamilyFormat(
        "Llama 2",
        "[INST] {} [/INST]",
        " {} </s><s>",
        "<<SYS>>\n{}\n<</SYS>>\n\n",
        names=r"(?<!code)llama-?2.*chat|codellama-(7|13|34)b-instruct|chinese-alpaca-2",
        opening="",
        last_answer=" {} </s>",
        system_is_in_user=True,
    ),
    FamilyFormat(
        "Gemma 4",
        *_turns("<|turn>ROLE\n{}<turn|>\n", "model"),
        types="gemma4.*",
        markers=("<|turn>", "<turn|>"),
        end="<turn|>",
        opening="<|turn>model\n<|channel>thought\n<channel|>",
    ),
    FamilyFormat(
        "Gemma",
        "<start_of_turn>user\n{}<end_of_turn>\n",
        "<start_of_turn>model\n{}<end_of_turn>\n",
        "{}\n\n",
        types="gemma.*",
        markers=("<start_of_turn>", "<end_of_turn>"),
        end="<end_of_turn>",
        system_is_in_user=True,
    ),
    FamilyFormat(
        "harmony",
        "<|start|>user<|message|>{}<|end|>",
        "<|start|>assistant<|channel|>final<|message|>{}<|end|>",
        "<|start|>developer<|message|># Instructions\n\n{}\n\n<|end|>",
        types="gpt.?oss",
        markers=("<|start|>", "<|channel|>", "<|return|>"),
        end="<|return|>",
        has_bos=False,
        start="<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
        "Knowledge cutoff: 2024-06\nCurrent date: {}\n\nReasoning: medium\n\n"
        "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>",
        opening="<|start|>assistant",
        last_answer="<|start|>assistant<|channel|>final<|message|>{}<|return|>",
    ),
    FamilyFormat(
        "GLM 4.7",
        "<|user|>{}",
        "<|assistant|></think>{}",
        "<|system|>{}",
        names=r"glm-?4\.7",
        has_bos=False,
        start="[gMASK]<sop>",
        opening="<|assistant|><think>",
        stops=("<|user|>",),
    ),
    FamilyFormat(
        "GLM",
        *_turns("<|ROLE|>\n{}"),
        types="glm4.*",
        markers=("[gMASK]", "<sop>", "<|user|>"),
        has_bos=False,
        start="[gMASK]<sop>",
        opening="<|assistant|>",
        stops=("<|user|>",),
    ),
    FamilyFormat(
        "ChatGLM3",
        *_turns("<|ROLE|>\n {}"),
        names="chatglm3",
        has_bos=False,
        start="[gMASK]sop",
        opening="<|assistant|>",
        stops=("<|user|>",),
    ),
    FamilyFormat(
        "Phi-4-mini",
        *_turns("<|ROLE|>{}<|end|>"),
        names=r"phi-?4-(mini|multimodal)",
        markers=("<|user|>", "<|assistant|>", "<|end|>", "<|/tool|>"),
        end="<|end|>",
        has_bos=False,
        stops=("<|end|>",),
    ),
    FamilyFormat(
        "Phi-3",
        *_turns("<|ROLE|>\n{}<|end|>\n"),
        names=r"phi-?3.*instruct",
        aliases=("phi3-chat",),
        markers=("<|user|>", "<|assistant|>", "<|end|>"),
        end="<|end|>",
        has_bos=False,
        stops=("<|end|>",),  # A model that is built on Phi-3 may have another end token.
    ),
    FamilyFormat(
        "Granite",
        *_turns("<|start_of_role|>ROLE<|end_of_role|>{}<|end_of_text|>\n"),
        markers=("<|start_of_role|>", "<|end_of_role|>"),
        has_bos=False,
    ),
    FamilyFormat(
        "Command R",
        "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>{}<|END_OF_TURN_TOKEN|>",
        "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>{}<|END_OF_TURN_TOKEN|>",
        "<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>{}<|END_OF_TURN_TOKEN|>",
        types="cohere|command-r",
        markers=("<|START_OF_TURN_TOKEN|>", "<|CHATBOT_TOKEN|>"),
        end="<|END_OF_TURN_TOKEN|>",
    ),
    FamilyFormat(
        "Falcon",
        "\n\nUser: {}",
        "\n\nAssistant: {}",
        "{}",
        names=r"falcon-\d+b-instruct",
        has_bos=False,
        opening="\n\nAssistant:",
        stops=("\nUser:",),
    ),
    FamilyFormat(
        "Mistral v7",
        "[INST]{}[/INST]",
        "{}</s>",
        "[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]",
        types="mistral3|ministral3",
        markers=("[INST]", "[SYSTEM_PROMPT]"),
    ),
    FamilyFormat(
        "Mistral v3", "[INST]{}[/INST]", "{}</s>", "{}\n\n", markers=("[INST]",), system_is_in_user=True
    ),
    FamilyFormat(
        "Mistral v1",
        "[INST] {} [/INST]",
        " {}</s>",
        "{}\n\n",
        names=r"mi[sx]tral-(8x)?7b-instruct-v0\.[12]",
        opening="",
        system_is_in_user=True,
    ),
)
