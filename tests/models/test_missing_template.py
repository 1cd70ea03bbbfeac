"""A chat model without a template gets its family's format, or a refusal that asks for one."""

import json

import pytest
from support.commands import in_process
from support.engines import HOME, WITH_ENGINES
from support.models import EIGHT_B, write_model

from launcher.config import Settings
from launcher.facts.read_model import inspect_model
from launcher.models.templates.family_formats import FORMATS
from launcher.models.templates.prompt import PromptTemplate

H100 = ("--profile", "h100")
TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Rain?")]
CHAT = [{"role": role, "content": text} for role, text in TURNS]
LLAMA_3 = ["<|end_of_text|>", "<|start_header_id|>", "<|eot_id|>"]
DEEPSEEK = ["<｜User｜>", "<｜Assistant｜>"]
PHI = ["<|user|>", "<|assistant|>", "<|end|>"]
CHATML = ["<|im_start|>", "<|im_end|>"]


def without_template(folder, markers=(), end=None, in_tokenizer_json=False, **config):
    write_model(folder, **config)
    added = [{"id": id, "content": text} for id, text in enumerate(markers)]
    settings = {"eos_token": end}
    if in_tokenizer_json:
        (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": added}, indent=2))
    else:
        settings["added_tokens_decoder"] = {token["id"]: token for token in added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def template_of(plan):
    assert plan["ok"], plan
    return next((change["to"] for change in plan["changes"] if change["what"] == "chat template"), None)


@pytest.mark.parametrize(
    ("name", "files", "template"),
    [
        ("tuned", {"markers": LLAMA_3, "end": "<|eot_id|>"}, "Llama 3"),
        ("tuned", {"markers": LLAMA_3, "eos_token_id": [0, 2], "in_tokenizer_json": True}, "Llama 3"),
        ("Llama-3-Instruct-tuned", {"markers": LLAMA_3 + CHATML, "end": "<|im_end|>"}, "ChatML"),
        ("tuned-chat", {"markers": LLAMA_3, "end": "<|end_of_text|>"}, "Llama 3"),
        ("Llama-2-13B-chat-GPTQ", {}, "Llama 2"),
        ("chinese-alpaca-2-7b", {}, "Llama 2"),
        ("Nous-Hermes-Llama2-13b", {}, "Alpaca"),
        ("openchat_3.5-AWQ", {}, "OpenChat"),
        ("deepseek-coder-6.7B-instruct-GPTQ", {}, "DeepSeek Coder"),
        ("DeepSeek-V3.1-AWQ", {"markers": DEEPSEEK}, "DeepSeek V3.1"),
        ("Phi-4-mini-instruct", {"markers": PHI}, "Phi-4-mini"),
        ("tuned", {"markers": PHI, "end": "<|end|>"}, "Phi-3"),
        ("tuned", {"markers": [*PHI, "<|/tool|>"], "end": "<|end|>"}, "Phi-4-mini"),
        ("vicuna-7b-v1.5", {}, "Vicuna"),
        ("gemma-2b-it", {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "Gemma"),
        ("Qwen3-8B", {**EIGHT_B, "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}, "ChatML"),
        ("Qwen3-8B-Base", {**EIGHT_B, "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}, "plain"),
        ("Llama-3-8B", {"markers": LLAMA_3, "end": "<|end_of_text|>"}, "plain"),
        ("Llama-3-Base-SFT", {"markers": LLAMA_3}, "Llama 3"),
        ("gpt2-it", {}, "plain"),
        ("InternVL2-4B", {"template": "phi3-chat"}, "Phi-3"),
        ("InternVL2-40B", {"template": "Hermes-2"}, "ChatML"),
        ("InternVL3-8B-Pretrained", {"template": "internvl2_5"}, "plain"),
    ],
)
def test_its_end_token_name_and_markers_show_the_format(tmp_path, name, files, template):
    assert template_of(in_process("plan", without_template(tmp_path / name, **files), *H100)) == template


def test_an_unknown_chat_model_is_refused_until_it_has_a_template(tmp_path):
    folder = without_template(tmp_path / "Novel-7B-Instruct")
    error = in_process("plan", folder, *H100)["error"]
    assert (error["cause"], "--chat-template FILE" in error["fix"]) == ("chat-template-missing", True)
    (file := tmp_path / "own.jinja").write_text("{{ messages }}")
    assert template_of(in_process("plan", folder, *H100, "--chat-template", file)) == "own.jinja"
    assert (
        template_of(in_process("plan", folder, *H100, "--backend", "vllm", "--", "--chat-template", file))
        is None
    )
    assert template_of(in_process("plan", folder, *H100, "--force")) == "plain"


@pytest.mark.parametrize(("stated", "template"), [("chatml", "ChatML"), ("raw", "plain")])
def test_the_generation_config_may_name_the_format(tmp_path, stated, template):
    folder = without_template(tmp_path / "tuned")
    (folder / "generation_config.json").write_text(json.dumps({"chat_format": stated}))
    assert template_of(in_process("plan", folder, *H100)) == template


def test_a_config_that_names_an_unknown_format_is_refused(tmp_path):
    error = in_process("plan", without_template(tmp_path / "tuned", template="novel_v2"), *H100)["error"]
    assert (error["cause"], "novel_v2" in error["message"]) == ("chat-template-missing", True)


def test_a_format_that_only_an_engine_has_leads_to_that_engine(tmp_path):
    names = {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"]}
    folder = without_template(tmp_path / "DeepSeek-V3.2", DEEPSEEK, **EIGHT_B, **names)
    plan = in_process("plan", folder, *H100)
    assert (plan["backend"], template_of(plan)) == ("vllm", None)
    assert "chat-template-missing" in [rejection["cause"] for rejection in plan["rejected"]]


@pytest.mark.parametrize(
    ("name", "file", "messages"),
    [
        ("ChatML", "Qwen-Qwen2.5-7B-Instruct", CHAT),
        ("Gemma", "google-gemma-2-2b-it", CHAT[1:]),
        ("Gemma 4", "google-gemma-4-31B-it", CHAT),
        ("Phi-3", "microsoft-Phi-3.5-mini-instruct", CHAT),
        ("Granite", "ibm-granite-granite-4.0", CHAT),
        ("GLM", "GLM-4.6", CHAT[:2]),
        ("GLM 4.7", "GLM-4.7-Flash", CHAT),
        ("harmony", "openai-gpt-oss-120b", CHAT),
        ("Kimi K2", "moonshotai-Kimi-K2", CHAT),
        ("DeepSeek V3.1", "deepseek-ai-DeepSeek-V4", CHAT),  # The collection's V3.1 is llama.cpp's own edit.
        ("Mistral v3", "mistralai-Mistral-Nemo-Instruct-2407", CHAT[:2]),
        ("Mistral v7", "Mistral-Small-3.2-24B-Instruct-2506", CHAT),
    ],
)
def test_a_format_gives_the_prompt_of_the_familys_own_template(llama_server, name, file, messages):
    own = next(HOME.glob(f"engines/llamacpp-source-*/tree/models/templates/{file}.jinja")).read_text()
    (family,) = [family for family in FORMATS if family.name == name]
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    prompts = [
        PromptTemplate(jinja, tokens).render({"messages": messages}) for jinja in (family.jinja(), own)
    ]
    assert prompts[0] == prompts[1]


@pytest.mark.parametrize(("adds_first", "start"), [(True, "<s><|im_start|>"), (False, "<|im_start|>")])
def test_a_prompt_begins_with_the_first_token_if_the_tokenizer_adds_one(tmp_path, adds_first, start):
    folder = without_template(tmp_path / "tuned", CHATML, "<|im_end|>")
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"add_bos_token": adds_first}))
    (model,) = inspect_model(str(folder), Settings())
    prompt = PromptTemplate(model.chat_template, {"bos_token": "<s>"}).render({"messages": CHAT})
    assert prompt.startswith(start)


def test_a_real_model_that_lost_its_template_answers_as_before(engine_python, smollm, serve, tmp_path):
    (folder := tmp_path / "tuned").mkdir()
    for path in smollm.iterdir():
        (folder / path.name).symlink_to(path)
    settings = json.loads((smollm / "tokenizer_config.json").read_text())
    own = PromptTemplate(settings.pop("chat_template"))
    (folder / "tokenizer_config.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    server = serve(folder, "--backend", "transformers", env=WITH_ENGINES)
    messages = [CHAT[0], {"role": "user", "content": "What is the capital of France?"}]
    reply = server.chat(messages=messages, max_tokens=40).json["choices"][0]
    assert ("Paris" in reply["message"]["content"], reply["finish_reason"]) == (True, "stop")
    assert (
        reply["message"]["content"]
        == server.complete(own.render({"messages": messages}), max_tokens=40)["text"]
    )
