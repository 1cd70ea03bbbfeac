"""Adapters that the real peft made, merged and served."""

import json
from pathlib import Path

import pytest
from support.commands import in_process, run, succeed
from support.engines import WITH_ENGINES, with_peft
from support.models import fingerprint

from launcher.provisioning import merge

pytestmark = pytest.mark.slow

TOLERANCE = 1e-5  # of a logit
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
BOTH_ENDS = ["embed_tokens", "lm_head"]
PATTERNS = {"rank_pattern": {"layers.1.self_attn.q_proj": 2}, "alpha_pattern": {"v_proj": 3}}
# The base's family and storage, the adapter's config, and further arguments of make_adapter.
VARIANTS = {
    "rsLoRA with patterns": ("llama", {**ATTENTION, **PATTERNS, "use_rslora": True}),
    "DoRA": ("llama", {"target_modules": "all-linear", "use_dora": True}),
    "PiSSA": ("llama", {**ATTENTION, "init_lora_weights": "pissa"}),
    "one layer": ("llama", {**ATTENTION, "layers_to_transform": [0]}),
    "biases": ("tied", {**ATTENTION, "bias": "all"}),
    "LoRA's bias": ("tied", {**ATTENTION, "lora_bias": True}),
    "IA3": ("tied", {"peft_type": "IA3"}),
    "LoHa": ("llama", {"peft_type": "LOHA", **ATTENTION}),
    "LoKr": ("llama", {"peft_type": "LOKR", **ATTENTION}),
    "OFT": ("llama", {"peft_type": "OFT", **ATTENTION, "oft_block_size": 8}),
    "fan_in_fan_out": ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"], "fan_in_fan_out": True}),
    "renamed on loading": ("llava", {"target_modules": ["q_proj", "patch_embedding"]}),
    "saved modules": ("llama", {**ATTENTION, "modules_to_save": [*BOTH_ENDS, "norm"]}, 104),
    "tied, resized": ("tied", ATTENTION, 104),
    "tied, shrunk": ("tied", ATTENTION, 90),
    "tied, both saved": ("tied", {**ATTENTION, "modules_to_save": BOTH_ENDS}, 104),
    "tied, embedding saved": ("tied", {**ATTENTION, "modules_to_save": ["embed_tokens"]}),
    "tied, embedding saved and resized": ("tied", {**ATTENTION, "modules_to_save": ["embed_tokens"]}, 104),
    "tied, output saved": ("tied", {**ATTENTION, "modules_to_save": ["lm_head"]}),
    "tied, embedding adapted": ("tied", {"target_modules": ["embed_tokens"]}, 104),
    "kept tied, saved": ("tied", {**ATTENTION, "modules_to_save": BOTH_ENDS, "ensure_weight_tying": True}),
    "kept tied, adapted": ("tied", {"target_modules": BOTH_ENDS, "ensure_weight_tying": True}),
    "tied, trained tokens": ("tied", {**ATTENTION, "trainable_token_indices": [3, 100]}, 104),
    "tokens by layer": (
        "llama",
        {**ATTENTION, "trainable_token_indices": {"embed_tokens": [3], "lm_head": [4]}},
    ),
    "tokens alone": ("tied", {"peft_type": "TRAINABLE_TOKENS", "token_indices": [3, 5]}),
    "pickled adapter": ("tied", ATTENTION, 104, True),
    "pickled base": ("tied pickle", ATTENTION),
    "QLoRA": ("llama 4bit", ATTENTION),
    "8-bit base": ("llama 8bit", ATTENTION),
}
TEMPLATE = (
    "<|im_start|>system\nYou are a pirate.<|im_end|>\n{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n\n"
)
MESSAGES, LENGTH = [{"role": "user", "content": "Describe the sea."}], 24


@pytest.fixture(scope="module")
def peft(engine_python):
    with with_peft(engine_python) as call:
        yield call


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("fine tunes 微调")


@pytest.fixture(autouse=True)
def _one_home(root, home, monkeypatch):
    """So that peft is installed once."""
    for name, value in {**WITH_ENGINES, "STOKER_HOME": str(root / "home")}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def make(peft, root, tmp_path):
    def make_adapter(base, *arguments):
        if not (root / base).exists():
            peft("make_base", root / base, *base.split())
        assert peft("make_adapter", root / base, tmp_path / "adapter", *arguments) > 20 * TOLERANCE
        return tmp_path / "adapter"

    return make_adapter


@pytest.fixture
def prepare(peft, monkeypatch):
    """The real command, but the worker's function runs in the process that has imported torch already."""

    def run_task(command, *_, **__):
        prepare.merges += 1
        peft("merge", command[-1])

    def prepare(adapter, dtype="float32"):
        engine = ("--profile", "a10", "--backend", "transformers", "--dtype", dtype)
        return Path(in_process("prepare", adapter, *engine)["path"])

    prepare.merges = 0
    monkeypatch.setattr(merge, "run_task", run_task)
    return prepare


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_copy_computes_what_the_adapter_did_in_training(peft, make, prepare, variant):
    adapter = make(*VARIANTS[variant])
    copy = prepare(adapter)
    assert peft("distance", copy, adapter) < TOLERANCE
    assert not list(copy.glob("adapter_*"))
    if variant.startswith("kept tied") or variant in ("tied, resized", "tied, trained tokens"):
        assert json.loads((copy / "config.json").read_text())["tie_word_embeddings"]


def test_a_copy_is_reused_until_the_adapter_or_its_base_changes(peft, root, make, prepare):
    adapter, base = make("llama", {"target_modules": ["q_proj"]}), root / "llama"
    before, first = (fingerprint(adapter), fingerprint(base)), prepare(adapter, "bfloat16")
    assert peft("changed_tensors", base, first) == [
        f"model.layers.{n}.self_attn.q_proj.weight" for n in (0, 1)
    ]
    assert (prepare(adapter, "bfloat16"), prepare.merges) == (first, 1)
    assert (fingerprint(adapter), fingerprint(base)) == before
    copies = {first}
    for changed in (
        adapter / "adapter_model.safetensors",
        adapter / "adapter_config.json",
        min(base.glob("*.safetensors")),
    ):
        changed.touch()
        copies.add(prepare(adapter, "bfloat16"))
    assert len(copies) == 4


def test_both_are_downloaded_and_then_found_without_the_hub(peft, root, make, hub):
    adapter = make("tied", ATTENTION, 1200, True)  # so large that its index is out of reach without ranges
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "org/base"}))
    hub.repos, hub.has_ranges = {"org/base": root / "tied", "me/tuned": adapter}, False
    arguments = ("prepare", "me/tuned", "--backend", "transformers", "--dtype", "float32")
    copy = succeed(*arguments, env=hub.env)["path"]
    assert peft("distance", copy, adapter) < TOLERANCE
    hub.go_away()
    again = run(*arguments, "--offline", env=hub.env)
    assert (again.out.strip(), "Merging" in again.err) == (copy, False)
    listed = {model["reference"]: model["fits"] for model in succeed("list", env=hub.env)["models"]}
    assert (listed["me/tuned"], listed["org/base"]) == (True, True)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        ({"r": 4}, "size mismatch"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"lora_alpha": 1e300}, "NaN"),
    ],
)
def test_a_merge_that_fails_says_why_and_leaves_nothing(root, make, prepare, edit, said):
    config = make("llama", ATTENTION) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edit))
    before = set(root.glob("home/prepared/*"))
    error = in_process("prepare", config.parent, "--backend", "transformers")["error"]
    assert (error["cause"], set(root.glob("home/prepared/*"))) == ("merge-failed", before)
    assert said in error["message"]


@pytest.fixture(scope="module")
def pirate(peft, smollm, root):
    """The adapter, and peft's greedy text."""
    without, text = peft("make_chat_adapter", smollm, root / "pirate", TEMPLATE, MESSAGES, LENGTH)
    assert without != text
    return root / "pirate", text


@pytest.mark.parametrize("backend", ["transformers", "llamacpp"])
def test_an_adapter_is_served_with_pefts_own_text(serve, llama_server, prepare, pirate, backend):
    adapter, text = pirate
    arguments = (adapter, "--backend", backend, "--dtype", "float32", "--context", 512)
    if backend == "llamacpp":  # One start of the merge worker is enough.
        assert in_process("prepare", *arguments)["path"]
    server = serve(*arguments)
    assert server.answer(messages=MESSAGES, max_tokens=LENGTH) == text
    assert server.request("/v1/models").json["data"][0]["id"] == "pirate"


def test_a_gguf_file_is_served_with_the_given_template(serve, smollm_gguf, tmp_path):
    file = tmp_path / "counting.jinja"
    file.write_text("{{ messages[0].content }}: one, two, three, four,", encoding="utf-8-sig")
    server = serve(smollm_gguf, "--chat-template", file, "--context", 512)
    assert server.answer(messages=[{"role": "user", "content": "Count"}]).strip().startswith("five, six")
