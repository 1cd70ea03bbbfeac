"""Mistral's own layout and tokenizers. Its library, mistral-common, judges the tokens."""

import base64
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from launcher.backends.llamacpp.answers.chat_template import wrapper
from launcher.backends.llamacpp.install.binary import reads_template
from PIL import Image
from support.commands import in_process, succeed
from support.engines import OUT, WITH_ENGINES, cached_environment, checkpoint, in_torch, reference_answer
from support.models import tensors_of, write_model, write_safetensors
from tokenizers import Tokenizer

from launcher.config import Settings
from launcher.facts.read_model import inspect_model
from launcher.models.answer_rules import read_answer_rules
from launcher.models.templates.mistral import VERSIONS, ChatVersion, mistral_template
from launcher.provisioning.from_mistral import write_tokenizer

TOOLS = "mistral_tools.py"
H100 = ("--profile", "h100")
WORDS = 4096
TEXTS = [
    "Hello, wörld!  Two spaces,\ttabs\n\n\nand 1234567 digits.",
    " 你好，世界 🙂🚂 नमस्ते ΕΛΛΆΔΑ",
    "def f(x):\n        return x//2  # HTTPServer's\r\n",
    Path(json.__file__).read_text()[:6000],
]
WEATHER = {"name": "weather", "description": "Où?", "parameters": {"type": "object", "properties": {}}}
OFFER = [{"type": "function", "function": WEATHER}]


def said(*turns):
    return [{"role": role, "content": text} for role, text in (turn.split(": ", 1) for turn in turns)]


def call(id):
    return {"id": id, "type": "function", "function": {"name": "weather", "arguments": '{"city": "Zürich"}'}}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


CALLS = {"role": "assistant", "content": None, "tool_calls": [call("abcdefgh1"), call("abcdefgh2")]}
LOOP = [*said("user: Rain?"), CALLS, result("abcdefgh1", '{"mm": 3}'), result("abcdefgh2", 'It is "dry".')]
PLAIN_CHATS = [
    {"messages": said("user: Hello")},
    {"messages": said("system: Be brief.", "user: Hi", "assistant: Yes? ", "user: Où est Paris?\n")},
]
TOOL_CHATS = [
    {"messages": said("system: Be brief.", "user: Hi", "assistant: Yes?", "user: Rain?"), "tools": OFFER},
    {"messages": LOOP, "tools": OFFER},
    {"messages": [*LOOP, *said("assistant: Some.", "user: Thanks")], "tools": OFFER},
]
THOUGHT = {"role": "assistant", "content": "Four.", "reasoning_content": "2 and 2."}
THINKING_CHAT = {"messages": [*said("user: 2+2?"), THOUGHT, *said("user: Sure?")]}
PARAMS = {"dim": 64, "n_layers": 2, "n_heads": 4, "hidden_dim": 128, "vocab_size": 100}


@pytest.fixture(scope="session")
def mistral_python():
    return cached_environment("mistral-common", ["mistral-common[sentencepiece,image]==1.13.1"])


def tokenizer_file(python, kind, words=None):
    return next(checkpoint(python, "write_tokenizer", kind, OUT, words, tools=TOOLS).iterdir())


def with_tokenizer_only(folder, file):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink(missing_ok=True)
    shutil.copyfile(file, folder / file.name)
    return folder


def write_native(folder, version="v7", **params):
    folder.mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps(PARAMS | params))
    (folder / "tekken.json").write_text(json.dumps({"config": {"version": version}, "vocab": []}))
    write_safetensors(folder / "consolidated.safetensors", {"tok_embeddings.weight": ("BF16", [100, 64])})
    return folder


def changes(plan):
    return {change["what"]: change["to"] for change in plan["changes"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["v1", "v2", "v3", "v7", "tekken v3", "tekken v7", "tekken v11", "tekken v13", "tekken v15"]
)
def test_the_tokens_are_those_of_mistrals_library(mistral_python, tmp_path, kind):
    file = tokenizer_file(mistral_python, kind, None if kind == "tekken v3" else WORDS)
    version = int(kind.rpartition("v")[2])
    chats = PLAIN_CHATS + TOOL_CHATS * (version >= 3) + [THINKING_CHAT] * (version >= 13)
    if version >= 15:
        chats.append({**PLAIN_CHATS[1], "reasoning_effort": "high"})
    expected = reference_answer(mistral_python, "encode", str(file), chats, TEXTS, tools=TOOLS)

    folder = with_tokenizer_only(write_model(tmp_path / "model", vocab_size=131072), file)
    (model,) = inspect_model(str(folder), Settings())
    write_tokenizer(model, folder)
    rules = read_answer_rules(model, folder)
    tokenizer = Tokenizer.from_file(str(rules.tokenizer))
    assert [tokenizer.encode(text).ids for text in TEXTS] == expected["texts"]
    assert [tokenizer.decode(ids) for ids in expected["texts"]] == TEXTS
    for chat, ids in zip(chats, expected["chats"], strict=True):
        effort = {key: value for key, value in chat.items() if key == "reasoning_effort"}
        prompt = rules.template.render({**chat, "chat_template_kwargs": effort})
        ours = tokenizer.encode(prompt, add_special_tokens=False).ids
        assert list(map(tokenizer.id_to_token, ours)) == list(map(tokenizer.id_to_token, ids))
    assert rules.end_tokens == {2: "</s>"}
    assert (model.tool_format == "mistral" and model.shows_tools) == (version >= 3)


@pytest.mark.parametrize(
    ("layout", "kind", "engine"),
    [
        ("mistral", "tekken v13", "transformers"),
        ("mistral", "v3", "llamacpp"),
        ("transformers", "tekken v3", "llamacpp"),
        ("mistral", "tekken v7", "vllm"),
        ("both", "tekken v13", "vllm"),
    ],
)
def test_a_tiny_model_answers_as_the_libraries_do(
    mistral_python, engine_python, serve, tmp_path, request, layout, kind, engine
):
    words = {"v3": 32768, "tekken v3": 131072}.get(
        kind, WORDS
    )  # The converter knows only a whole vocabulary.
    file = tokenizer_file(mistral_python, kind, words)
    made = checkpoint(engine_python, "make_model", OUT, words, tools=TOOLS)
    folder = tmp_path / "tiny"
    for part in ("mistral", "transformers") if layout == "both" else (layout,):
        shutil.copytree(made / part, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    with_tokenizer_only(folder, file)
    chats = [PLAIN_CHATS[1], TOOL_CHATS[1]]
    prompts = reference_answer(mistral_python, "encode", str(file), chats, [], tools=TOOLS)["chats"]
    source = str(made / "transformers")
    expected = reference_answer(engine_python, "continue_greedily", source, prompts[:1], 4, tools=TOOLS)

    flags = ["--backend", engine, "--dtype", "float32", "--context", 1024]
    if engine == "vllm":
        flags += ["--engine-python", request.getfixturevalue("vllm_python")]
    if engine == "llamacpp":
        request.getfixturevalue("llama_server")
    server = serve(folder, *flags, env=WITH_ENGINES)
    reply = server.chat(**chats[0], max_tokens=4, logprobs=True).json
    assert reply["usage"]["prompt_tokens"] == len(prompts[0])
    logprobs = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
    assert logprobs == pytest.approx(expected[0], abs=0.03)
    with_tools = server.chat(**chats[1], max_tokens=2)
    assert with_tools.status == 200, with_tools.text
    assert with_tools.json["usage"]["prompt_tokens"] == len(prompts[1])
    if kind == "tekken v13":  # A reply of three [THINK] tokens is a thought that the first one opens.
        thought = server.chat(max_tokens=3, logit_bias={"22": 100}).json["choices"][0]["message"]
        assert (thought["reasoning_content"], thought["content"] or "") == ("[THINK][THINK]", "")
    assert ("layout" in changes(server.plan)) == (layout == "mistral" and engine != "vllm")


@pytest.mark.parametrize("number", VERSIONS)
def test_llama_cpp_reads_each_template(llama_server, tmp_path, number):
    """It derives its parser of tool calls from the template."""
    (file := tmp_path / "chat.jinja").write_text(wrapper(mistral_template(ChatVersion(number, number > 11))))
    assert reads_template(llama_server, file)


def test_a_vision_model_without_a_processor_reads_an_image(mistral_python, engine_python, serve, tmp_path):
    file = tokenizer_file(mistral_python, "tekken v11", WORDS)
    made = checkpoint(engine_python, "make_vision_model", OUT, WORDS, tools=TOOLS)
    folder = shutil.copytree(made, tmp_path / "tiny", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    Image.new("RGB", (64, 48), "red").save(png := io.BytesIO(), "png")
    image = {"url": "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()}
    parts = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": image}]
    chat = {"messages": [{"role": "user", "content": parts}]}
    (prompt,) = reference_answer(mistral_python, "encode", str(file), [chat], [], tools=TOOLS)["chats"]
    flags = ("--backend", "transformers", "--context", 1024)
    reply = serve(with_tokenizer_only(folder, file), *flags, env=WITH_ENGINES).chat(**chat, max_tokens=1)
    assert reply.status == 200, reply.text
    assert reply.json["usage"]["prompt_tokens"] == len(prompt)


@pytest.mark.parametrize(
    ("case", "architecture", "template"),
    [
        ("mistral-native-layout", "MistralLarge3ForCausalLM", "plain"),  # Its tokenizer is a placeholder.
        ("mistral-tekken-only", "Mistral3ForConditionalGeneration", "Mistral v7"),
    ],
)
def test_the_reported_cases_are_planned_on_vllm(shared, tmp_path, case, architecture, template):
    reports = shared / "cases/reports"
    subprocess.run([sys.executable, reports / "build.py", reports / case, tmp_path / case], check=True)
    subprocess.run(["sh", reports / case / "after.sh", tmp_path / case], check=True)
    plan = in_process("plan", tmp_path / case, "--profile", reports / case / "profile.toml")
    assert (plan["backend"], plan["model"]["architecture"]) == ("vllm", architecture)
    assert changes(plan)["chat template"] == template


@pytest.mark.parametrize(
    ("params", "architecture", "others_can"),
    [
        ({}, "MistralForCausalLM", True),
        ({"sliding_window": [None, 32]}, "MistralForCausalLM", False),
        ({"moe": {"num_experts": 4, "num_experts_per_tok": 2}}, "MixtralForCausalLM", False),
        ({"vision_encoder": {"hidden_size": 32}}, "PixtralForConditionalGeneration", False),
        ({"quantization": {"qformat_weight": "fp8_e4m3"}}, "MistralForCausalLM", False),
    ],
)
def test_vllm_reads_the_layout_and_others_only_a_plain_model(tmp_path, params, architecture, others_can):
    folder = write_native(tmp_path / "model", **params)
    plan = in_process("plan", folder, *H100, "--backend", "vllm")
    assert (plan["model"]["format"], plan["model"]["architecture"]) == ("mistral", architecture)
    assert "layout" not in changes(plan)
    other = in_process("plan", folder, *H100, "--backend", "transformers")
    assert other["ok"] == others_can
    assert others_can or "--backend vllm" in other["error"]["fix"]


def test_params_are_read_as_vllm_reads_them(vllm_python, tmp_path):
    latent = {"kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
    latent["llama_4_scaling"] = {"beta": 0.1, "original_max_position_embeddings": 64}
    variants = [
        {"sliding_window": [None, 32]},
        {"moe": {"num_experts": 4, "num_experts_per_tok": 2}},
        {**latent, "moe": {"num_experts": 4, "num_shared_experts": 1}},
        latent,
        {"model_type": "mamba"},
        {"vision_encoder": {"hidden_size": 32}, "quantization": {"qformat_weight": "fp8_e4m3"}},
        {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "NO_SCALES"}},
    ]
    folders = [write_native(tmp_path / str(number), **each) for number, each in enumerate(variants)]
    for folder, theirs in zip(
        folders, in_torch(vllm_python, "read_with_vllm", folders, tools=TOOLS), strict=True
    ):
        (model,) = inspect_model(str(folder), Settings())
        for key in ("architectures", "quantization_config", "layer_types", "max_position_embeddings"):
            assert model.config.get(key) == theirs.get(key), (key, model.config)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_of_two_layouts_only_one_is_needed(tmp_path, is_sharded):
    folder = write_native(write_model(tmp_path / "both", chat_template=None))
    wanted = {"model.safetensors"}
    if is_sharded:
        (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
        (folder / "consolidated.safetensors").rename(folder / "consolidated-00001-of-00001.safetensors")
        wanted = {"model-00001-of-00001.safetensors"}
        names = dict.fromkeys(tensors_of(json.loads((folder / "config.json").read_text())), *wanted)
        index = {"weight_map": names, "metadata": {"padding": " " * 2**20}}  # too large to fetch for a plan
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (model,) = inspect_model(str(folder), Settings())
    assert {name for name in model.origin.files if name.endswith(".safetensors")} == wanted
    plan = in_process("plan", folder, *H100)
    assert str(folder) not in plan["command"], "vLLM would load consolidated.safetensors from there"


@pytest.mark.parametrize(
    ("damage", "cause", "words"),
    [
        (lambda folder: (folder / "consolidated.safetensors").unlink(), "weights-missing", "consolidated"),
        (lambda folder: (folder / "params.json").write_text("{}"), "config-invalid", "params.json"),
        (lambda folder: (folder / "tekken.json").write_text("{}"), "tokenizer-broken", "no version"),
        (lambda folder: write_native(folder, "v99"), "chat-template-missing", "unknown version 99"),
        (lambda folder: write_native(folder, moe=3), "config-invalid", "wrong kind"),
    ],
)
def test_bad_files_are_refused_in_the_plan(tmp_path, damage, cause, words):
    damage(folder := write_native(tmp_path / "model"))
    error = in_process("plan", folder, *H100)["error"]
    assert (error["cause"], words in error["message"]) == (cause, True), error


@pytest.mark.slow
@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_repository_is_planned_from_the_ends_of_its_tokenizer(hub, tmp_path, has_ranges):
    folder = hub.repos["org/both"] = write_native(write_model(tmp_path / "both"))
    document = {"config": {"version": "v13"}, "vocab": ["a" * 100] * 50_000, "special_tokens": ["[THINK]"]}
    (tmp_path / "tekken.json").write_text(json.dumps(document))
    with_tokenizer_only(folder, tmp_path / "tekken.json")
    (folder / "consolidated.safetensors").write_bytes(bytes(20_000_000))
    hub.has_ranges = has_ranges
    plan = succeed("plan", "org/both", *H100, env=hub.env)
    assert changes(plan)["chat template"] == "Mistral v13"
    assert 5_000_000 < plan["download_bytes"] < 7_000_000
    assert hub.bytes_sent < 1_000_000 or not has_ranges


def test_a_base_model_is_not_given_the_chat_format(tmp_path):
    plan = in_process("plan", write_native(tmp_path / "Mistral-Tiny-Base-2501"), *H100)
    assert changes(plan)["chat template"] == "plain"
