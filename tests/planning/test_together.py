"""Several models on one machine: their list, and their shares."""

import shlex

import pytest
from support.commands import in_process, run
from support.models import OPT_1_3B, SEVEN_B, write_embedder, write_model

from launcher.units import GIB


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("together")
    for name, shape in {"first": SEVEN_B, "second": SEVEN_B, "small": OPT_1_3B}.items():
        write_model(root / name, **shape)
    write_embedder(root / "embedder")
    return root


@pytest.fixture
def plan(models, monkeypatch, tmp_path):
    def make(*arguments, settings=None):
        if settings is not None:
            (tmp_path / "设置 file.toml").write_bytes(settings.replace("\n", "\r\n").encode("utf-8-sig"))
            arguments += ("--config", tmp_path / "设置 file.toml")
        return in_process("plan", *arguments)

    monkeypatch.chdir(models)
    return make


def each(document, key):
    return [plan[key] for plan in document["models"]]


@pytest.mark.parametrize("profile", ["rtx-3060-laptop", "l4:2", "apple-m4-48gb", "cpu-16gb"])
def test_all_of_them_fit_at_once(plan, profile):
    made = plan("small", "first", "embedder", "--profile", profile)
    assert each(made, "name") == ["small", "first", "embedder"]
    assert all(pool["total"] <= pool["available"] for pool in made["memory"])
    planned = sum(each["memory"]["total"] * each["devices"] for each in made["models"])
    assert planned <= sum(pool["total"] for pool in made["memory"])


def test_spare_memory_is_shared_evenly(plan):
    alone, both = plan("first", "--profile", "h100"), plan("first", "second", "--profile", "h100")
    first, second = each(both, "cache_tokens")
    assert first == pytest.approx(second, rel=0.05)
    assert 4 * alone["context"] < first < alone["cache_tokens"] / 2
    assert both["memory"][0]["available"] - both["memory"][0]["total"] > 3 * GIB


def test_two_lose_a_little_before_one_loses_more(plan):
    assert each(plan("first", "second", "--profile", "t4"), "quantization") == ["6bit", "6bit"]


def test_each_gets_a_card_of_its_own_if_there_are_enough(plan):
    made = plan("first", "second", "--profile", "l4:2")
    assert (each(made, "quantization"), each(made, "devices"), len(made["memory"])) == ([None] * 2, [1, 1], 3)


def test_a_refusal_gives_each_ones_numbers_and_commands_that_work(plan):
    refusal = plan("first", "second", "--profile", "rtx-4090", "--strict")
    assert (refusal["error"]["cause"], each(refusal, "name")) == ("out-of-memory", ["first", "second"])
    assert min(each(refusal, "needs_at_least")) > 12 * GIB
    assert "second needs 15." in refusal["error"]["message"]
    commands = [shlex.split(command)[2:] for command in refusal["error"]["commands"]]
    assert commands[0][:2] == ["first", "second"]
    assert all(plan(*command)["ok"] for command in commands)


def test_a_model_that_cannot_run_at_all_is_named(plan):
    error = plan("small", "first", "--profile", "h100", "--context", "4096")["error"]
    assert (error["cause"], error["message"].partition(":")[0]) == ("context-too-long", "small")


def test_sizes_given_for_all_are_for_those_that_generate(plan):
    made = plan("first", "embedder", "--profile", "h100", "--context", "2048", "--cache-tokens", "8192")
    assert (each(made, "context"), each(made, "cache_tokens")) == ([2048, 512], [8192, 0])


LISTED = """
profile = "h100"
context = 1024
[[models]]
model = "first"
name = "chat"
Context = 2048
[[models]]
model = "small"
backend = "transformers"
[[models]]
model = "embedder"
context = 128
"""


def test_each_table_has_its_own_settings_and_a_flag_wins(plan):
    made = plan(settings=LISTED)
    assert (each(made, "name"), each(made, "context")) == (["chat", "small", "embedder"], [2048, 1024, 128])
    assert each(made, "backend")[:2] == ["vllm", "transformers"]
    assert each(plan("--context", "512", settings=LISTED), "context") == [512, 512, 128]


def test_the_command_picks_from_the_list(plan):
    assert [plan(word, settings=LISTED)["context"] for word in ("chat", "first", "second")] == [
        2048,
        2048,
        1024,
    ]


def test_a_file_can_name_one_model(plan):
    assert plan(settings='model = "small"\nprofile = "t4"')["name"] == "small"


@pytest.mark.parametrize(
    ("arguments", "settings", "said"),
    [
        ([], "", "MODEL is missing"),
        (["first", "first"], "", "2 models are called first"),
        (["first", "second", "--name", "x"], "", "--name is for one model"),
        (["first", "second", "--", "--seed", "1"], None, "after `--` are for one model"),
        (["first", "second", "--nodes", "2"], "", "--nodes spreads one model"),
        ([f"m{n}" for n in range(33)], "", "at most 32"),
        ([], '[[models]]\nname = "x"', "model is missing from entry 1"),
        ([], '[[models]]\nmodel = "first"\nport = 1', "a setting of the whole server"),
        ([], '[[models]]\nmodel = "first"\ncontxt = 64', "Did you mean context?"),
        ([], '[[models]]\nmodel = "first"\ncontext = 1', "not valid for context in entry 1"),
        ([], 'model = "small"\n[[models]]\nmodel = "first"', "both `model` and [[models]]"),
        ([], 'models = ["first", "second"]', "[[models]]"),
    ],
)
def test_a_wrong_list_is_explained(plan, arguments, settings, said):
    error = plan(*arguments, settings=settings)["error"]
    assert (error["cause"], said in error["message"] + error["fix"]) == ("usage", True), error


def test_a_template_given_for_all_replaces_a_broken_one(plan, tmp_path):
    broken = write_model(tmp_path / "broken", chat_template="{% if")
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    assert plan(broken, "embedder", "--profile", "l4")["error"]["cause"] == "tokenizer-broken"
    made = plan(broken, "embedder", "--profile", "l4", "--chat-template", template)
    assert each(made, "task") == ["generate", "embed"]


def test_an_attached_model_needs_no_files_and_takes_no_share(plan):
    settings = LISTED + '[[models]]\nmodel = "elsewhere"\nattach = "http://127.0.0.1:8080"'
    assert plan(settings=settings)["models"] == plan(settings=LISTED)["models"]


def test_on_demand_each_gets_the_plan_that_it_would_get_alone(plan):
    laptop = ("--profile", "rtx-4060-laptop")
    alone = plan("first", *laptop)
    in_turns = plan("first", "second", "--on-demand", *laptop)
    for key in ("backend", "quantization", "context", "cache_tokens", "cpu_layers"):
        assert each(in_turns, key) == [alone[key]] * 2
    assert in_turns["memory"][0]["total"] == alone["memory"]["total"]
    assert "Tip      With --on-demand" in run("plan", "first", "second", *laptop).out


def test_on_demand_the_others_get_what_a_pinned_model_leaves(plan):
    tables = "[[models]]\nmodel='small'\npin=true\n[[models]]\nmodel='first'\n"
    made = plan("--on-demand", "--profile", "rtx-3090", settings=tables)
    pinned, other = each(made, "memory")
    assert other["available"] == pinned["available"] - pinned["total"]
