"""Which tokens each engine is told to guess ahead, what that costs, and which drafts are refused."""

import json
from itertools import pairwise

import pytest
from support.cache_shapes import CACHE_SHAPES
from support.commands import in_process
from support.drafter_models import LAYOUTS, write_drafter
from support.models import EIGHT_B, TINY, with_prediction_head, write_model

from launcher.config import Settings
from launcher.errors import StokerError
from launcher.facts.gather import gather_facts
from launcher.planning.planner import make_plan
from launcher.server.remedies import Remedies

SMALL = {**EIGHT_B, "num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 8192}
HYBRID = {**CACHE_SHAPES["Qwen3_5ForCausalLM"], "architectures": ["Qwen3_5ForCausalLM"]}
HYBRID |= {"torch_dtype": "bfloat16"}


def with_tokens(folder, tokens):
    vocabulary = {token: id for id, token in enumerate(tokens)}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    eight = TINY | EIGHT_B
    return {
        **{layout: write_drafter(root / layout, layout, eight) for layout in LAYOUTS},
        "for-2B": write_drafter(root / "for-2B", "eagle3", TINY | SMALL),
        "for-36-layers": write_drafter(root / "for-36", "dflash", eight | {"num_hidden_layers": 36}),
        "for-fewer-tokens": write_drafter(root / "for-fewer", "eagle3", eight | {"vocab_size": 32000}),
        "eagle3.1": write_drafter(root / "eagle3.1", "eagle3", eight, fc_norm=True),
        "dspark": write_drafter(
            root / "dspark", "dflash-speculators", eight, speculators_model_type="dspark"
        ),
        "garbled": write_drafter(root / "garbled", "dflash", eight, dflash_config=[1]),
        "gemma2": write_model(
            root / "gemma2", **EIGHT_B, model_type="gemma2", architectures=["Gemma2ForCausalLM"]
        ),
        "8B": with_tokens(write_model(root / "8B", **EIGHT_B), "abcdefgh"),
        "small": with_tokens(write_model(root / "small", **SMALL), "ABCdefgh"),
        "foreign": with_tokens(write_model(root / "foreign", **SMALL), "abcdefhg"),
        "padded": write_model(root / "padded", **SMALL | {"vocab_size": 128256 + 64}),
        "narrow": write_model(root / "narrow", **SMALL | {"vocab_size": 32000}),
        "hybrid": write_model(root / "hybrid", **HYBRID),
        "headed": with_prediction_head(write_model(root / "headed", **HYBRID)),
    }


@pytest.fixture
def plan(models):
    def make(line, profile="h100"):
        return in_process("plan", "--profile", profile, *(models.get(word, word) for word in line.split()))

    return make


def values(made, flag):
    return [value for word, value in pairwise(made["command"]) if word == flag]


@pytest.mark.parametrize(
    ("line", "methods", "types"),
    [
        ("8B", ["ngram"], ["ngram-simple"]),
        ("8B --no-speculation", [], []),
        ("8B --concurrency 64", [], []),
        ("8B --concurrency 64 -- -b 4096", ["ngram"], ["ngram-simple"]),
        ("8B --draft small", ["draft", "ngram"], ["draft-simple,ngram-simple"]),
        ("8B -- --spec-type none", [], ["none"]),
        ("8B -- --spec-type ngram-mod", ["ngram"], ["ngram-mod"]),
        ("hybrid", [], []),
        ("headed", ["mtp"], ["draft-mtp"]),
        ("headed --no-speculation", [], []),
        ("headed --prefer throughput", [], []),
    ],
)
def test_what_llamacpp_guesses(plan, line, methods, types):
    made = plan(f"--backend llamacpp --from-source {line}")
    assert (made["speculation"]["methods"], values(made, "--spec-type")) == (methods, types)


@pytest.mark.parametrize(
    ("profile", "line", "is_ready", "methods"),
    [
        ("rtx-3090", "8B", True, ["ngram"]),
        ("apple-m4-48gb", "8B", True, ["ngram"]),
        ("rx-7900xtx", "8B --draft small", True, ["draft", "ngram"]),
        ("rtx-3090", "8B --draft small", False, ["draft", "ngram"]),  # It may get an older release.
    ],
)
def test_the_ready_build_guesses_what_it_can(plan, profile, line, is_ready, methods):
    made = plan(f"--backend llamacpp {line}", profile)
    assert ("conda-forge's llama.cpp" in made["install"][0]["what"], made["speculation"]["methods"]) == (
        is_ready,
        methods,
    )


@pytest.mark.parametrize(
    ("line", "methods", "configured"),
    [
        ("8B", [], []),
        ("headed", ["mtp"], ["mtp"]),
        ("headed --no-speculation", [], []),
        ("8B --draft small", ["draft"], ["draft_model"]),
        ('headed -- --speculative-config {"method":"ngram"}', ["ngram"], ["ngram"]),
    ],
)
def test_what_vllm_guesses(plan, line, methods, configured):
    made = plan(f"--backend vllm {line}")
    found = [json.loads(text)["method"] for text in values(made, "--speculative-config")]
    assert (made["speculation"]["methods"], found) == (methods, configured)
    assert "--enable-prompt-tokens-details" in made["command"]


def vllms_config(made):
    (text,) = values(made, "--speculative-config")
    return json.loads(text)


@pytest.mark.parametrize(
    ("layout", "tokens"),
    [("eagle3-llama", 3), ("eagle3-speculators", 4), ("dflash", 15), ("dflash-speculators", 7)],
)
def test_a_drafter_guesses_as_many_tokens_as_it_was_made_for(plan, layout, tokens):
    method = layout.partition("-")[0]
    config = vllms_config(plan(f"8B --draft {layout}"))
    assert (config["method"], config["num_speculative_tokens"]) == (method, tokens)
    made = plan(f"8B --backend llamacpp --draft {layout}")
    assert values(made, "--spec-type") == [f"draft-{method},ngram-simple"]
    assert values(made, "--spec-draft-n-max") == [str(tokens)]


def test_heads_guess_less_as_the_load_grows(plan):
    config = vllms_config(plan("headed"))
    assert config["num_speculative_tokens_per_batch_size"][:2] == [[1, 32, 3], [33, 128, 1]]
    config = vllms_config(plan("8B --draft dflash"))
    assert config["num_speculative_tokens_per_batch_size"] == [[1, 32, 15], [33, 128, 5], [129, 256, 0]]
    copies = plan("headed --devices 0,1", "h100:2")
    assert (copies["data_parallel"], vllms_config(copies)) == (
        2,
        {"method": "mtp", "num_speculative_tokens": 1},
    )
    for flags in ("--prefer throughput", "--concurrency 64"):
        assert plan(f"headed {flags}")["speculation"]["methods"] == []


@pytest.mark.parametrize(("backend", "bytes_per_value"), [("llamacpp", 1), ("vllm", 2)])
def test_a_draft_is_planned_with_its_weights_and_its_cache(plan, backend, bytes_per_value):
    line = f"8B --backend {backend} --context 8192 --cache-tokens 8192"
    plain, drafted = plan(line), plan(f"{line} --draft small")
    added = {part: drafted["memory"][part] - plain["memory"][part] for part in ("weights", "kv_cache_min")}
    parameters = drafted["speculation"]["draft"]["parameters"]
    assert added["weights"] == pytest.approx(parameters * bytes_per_value, rel=0.1)
    assert added["kv_cache_min"] == pytest.approx(8192 * 8 * 2 * 512 * 2, rel=0.05)


@pytest.mark.parametrize("profile", ["rtx-3060-laptop", "rtx-2080ti", "rtx-3090"])
def test_the_default_costs_no_bits_context_or_requests(plan, profile):
    ours, plain = (plan(f"8B --backend llamacpp {flag}", profile) for flag in ("", "--no-speculation"))
    kept = ("quantization", "context", "concurrency", "cpu_layers", "cache_bits")
    assert [ours[key] for key in kept] == [plain[key] for key in kept]


@pytest.mark.parametrize(
    ("line", "cause", "words"),
    [
        ("8B --draft foreign", "draft-mismatch", "token 6 is 'h', not 'g'"),
        ("8B --draft narrow", "draft-mismatch", "32000 tokens"),
        ("8B --draft padded --backend vllm", "draft-mismatch", "needs them equal"),
        ("8B --draft small --backend transformers", "draft-unsupported", "transformers"),
        ("8B --draft for-2B", "draft-mismatch", "hidden states of 2048 values, not 4096"),
        ("8B --draft for-36-layers", "draft-mismatch", "36 layers, not 32"),
        ("8B --draft for-fewer-tokens", "draft-mismatch", "32000 tokens, not 128256"),
        ("8B --draft eagle3.1 --backend llamacpp", "draft-unsupported", "fc_norm"),
        ("8B --draft dspark", "draft-unsupported", "of the kind dspark"),
        ("8B --draft garbled", "config-invalid", "wrong kind"),
        ("gemma2 --draft eagle3 --backend vllm", "draft-unsupported", "drafters for Gemma2ForCausalLM"),
        ("gemma2 --draft eagle3 --backend llamacpp", "architecture-unsupported", "drafters for Gemma2"),
        ("eagle3", "architecture-unsupported", "cannot generate alone"),
        ("8B --draft small --no-speculation", "usage", "--no-speculation"),
        ("8B --draft-revision main", "usage", "no draft"),
        ("8B --draft ./absent", "model-not-found", "--draft: "),
        ("8B --backend vllm -- --speculative-config [1]", "usage", "not a JSON object"),
    ],
)
def test_refusals(plan, line, cause, words):
    error = plan(line)["error"]
    assert (error["cause"], words in error["message"]) == (cause, True), error


def test_a_padded_vocabulary_goes_to_the_engine_that_allows_it(plan):
    assert (plan("8B")["backend"], plan("8B --draft padded")["backend"]) == ("vllm", "llamacpp")


def test_the_engines_own_arguments_win_over_a_draft_as_a_listed_change(plan):
    made = plan("8B --backend llamacpp --draft small -- --spec-type none")
    assert (made["speculation"]["draft"], values(made, "--spec-draft-model")) == (None, [])
    assert "--draft" in [change["what"] for change in made["changes"]]


def test_a_draft_as_large_as_the_model_gets_a_warning(plan):
    assert plan("8B --draft small")["warnings"] == []
    assert "100% of the model's parameters" in plan("8B --draft 8B")["warnings"][0]


def test_a_start_that_fails_with_the_heads_is_tried_without_them(models):
    facts = gather_facts(str(models["headed"]), Settings(profile="h100"), to_run=False)
    first = make_plan(facts)
    changed, _ = Remedies().after(StokerError("engine-failed", "Failed.", phase="start"), first, facts)
    second = make_plan(changed)
    tried = [(made.backend_name, made.setup.speculation.methods) for made in (first, second)]
    assert tried == [("vllm", ("mtp",)), ("vllm", ())]
