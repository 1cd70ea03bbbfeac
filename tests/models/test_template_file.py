"""--chat-template FILE"""

import json
from pathlib import Path

import pytest
from support.commands import in_process
from support.models import fingerprint, write_gguf, write_model

from launcher.backend import EngineArguments, Environment, Site
from launcher.config import load_settings
from launcher.errors import StokerError
from launcher.facts.gather import gather_facts
from launcher.facts.read_model import inspect_model
from launcher.models.answer_rules import read_answer_rules
from launcher.planning.planner import make_plan

TEMPLATE = "{{ messages }}\n{# <tool_call> 中文 #}{{ '<think>' if enable_thinking else '</think>' }}"


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "我的 template.jinja"
    path.write_bytes(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    return path


def test_tools_and_reasoning_follow_the_file_and_a_broken_template_is_replaced(tmp_path, file):
    folder = write_model(tmp_path / "model", chat_template="{% broken")
    (model,) = inspect_model(str(folder), load_settings({"chat_template": file}))
    assert (model.tool_format, model.reasoning.switches) == ("hermes", ("enable_thinking",))


def test_the_copy_has_no_other_template_and_follows_the_file(home, tmp_path, file):
    folder = write_model(tmp_path / "model")
    (folder / "chat_template.jinja").write_text("own {{ messages }}")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "own {{ messages }}"}))
    before, arguments = fingerprint(folder), (folder, "--profile", "a10", "--chat-template", file)
    copy = Path(in_process("prepare", *arguments)["path"])
    assert (copy / "chat_template.jinja").read_bytes() == TEMPLATE.encode()
    assert json.loads((copy / "tokenizer_config.json").read_text())["chat_template"] == TEMPLATE
    assert not (copy / "chat_template.json").exists()
    assert fingerprint(folder) == before
    file.write_text("other {{ messages }}")
    assert in_process("prepare", *arguments)["path"] != str(copy)


def test_a_gguf_file_stays_as_it_is_and_its_engine_is_handed_the_template(home, tmp_path, file):
    model = write_gguf(tmp_path / "model.gguf", 0.001)
    settings = load_settings({"chat_template": file, "profile": "a10"})
    plan = make_plan(gather_facts(str(model), settings, to_run=False))
    rules = read_answer_rules(plan.model)
    site = Site(Environment(Path("llama-server")), tmp_path, "model", 1, "", tmp_path, rules=rules)
    given = EngineArguments(plan.launch(site).command).text("--chat-template-file")
    assert TEMPLATE in Path(given).read_text()
    assert not plan.recipe.needs_copy


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "Cannot read the chat template"),
        (b" \r\n", "is empty"),
        (b"\x80\x81", "not UTF-8"),
        (b"{% for message in messages %}", "Unexpected end of template"),
        (b"chatml", "leaves the message out"),
        (b"{{ if .System }}{{ .System }}{{ end }}{{ .Prompt }}", "Ollama's Go templates"),
        (b'{"chat_template": "{{ messages }}"}', "is JSON"),
        pytest.param(b"{{ messages }}" * 100_000, "over the limit", id="huge"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_is_looked_for(tmp_path, content, said):
    if content is not None:
        (tmp_path / "template").write_bytes(content)
    with pytest.raises(StokerError) as refusal:
        inspect_model(
            "nobody/model", load_settings({"chat_template": tmp_path / "template", "offline": True})
        )
    assert refusal.value.cause == "usage"
    assert said in f"{refusal.value.message} {refusal.value.fix}"


def test_an_engines_own_flag_is_passed_on_unless_both_are_given(tiny, file):
    theirs = load_settings({"engine_args": ("--chat-template", "theirs.jinja")})
    assert inspect_model(str(tiny), theirs)[0].given_template is None
    with pytest.raises(StokerError, match="both before and after"):
        inspect_model(str(tiny), theirs.with_flags(chat_template=file))
