"""The core knows no engine: neither by its name, nor through a field that only that engine sets."""

import ast
import re
from collections import Counter
from dataclasses import fields

from support.commands import ROOT

from launcher.backend import Api, Backend, Launch, Support
from launcher.facts.gather import load_backends

ENGINE_NAME = re.compile(
    r"(?i)vllm|llama[._-]?(cpp|server)|lmdeploy|(?<![a-z])(mii|tgi)(?![a-z])|mindie|ggml_"
)
# Where a name is not knowledge of how to run an engine.
MAY_NAME = {
    "diagnosis/signatures/": ".*",  # what their logs say
    "gateway/": "tgi",  # a dialect that clients speak
    "gateway/picker_gauges.py": "vllm",  # the names that Kubernetes' endpoint picker reads
    "hardware/": "mindie",  # a key of profiles
    "cli/commands/doctor.py": "mindie",  # shows that key
}
# The transformers library is also a file format and a conversion tool, so only its use as a backend counts.
TRANSFORMERS_AS_BACKEND = re.compile(r"""(backend|engine|name)\W{1,6}transformers\b""")
# Plain data that any engine may need, and on which the core decides nothing.
SET_BY_ONE = {
    "Launch.health",
    "Launch.pid_command",
    "Api.extra_routes",
    "Launch.api",
    # The planner chooses among what these offer. So far only one engine has FP8 at load, and one offloads.
    "Support.fast_quantize",
    "Support.offload_steps",
    # lmdeploy can sleep too, but none of that can be run without a card.
    "Launch.sleep",
    "Support.room_for_sleepers",
}


def code_of(path):
    """The source without comments and docstrings, which may cite an engine as an example."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value = ast.Constant(None)
    return ast.unparse(tree)


def test_the_core_names_no_engine():
    found = set()
    for path in (ROOT / "launcher").rglob("*.py"):
        name, code = str(path.relative_to(ROOT / "launcher")), code_of(path)
        allowed = "|".join(pattern for place, pattern in MAY_NAME.items() if name.startswith(place))
        words = [
            match[0] for regex in (ENGINE_NAME, TRANSFORMERS_AS_BACKEND) for match in regex.finditer(code)
        ]
        found |= {(name, word) for word in words if not re.fullmatch(allowed, word, re.I)}
    assert found == set()


def arguments_in(folder, record):
    """The fields that are given in any call of the record, or of a subclass such as VllmSupport."""
    nodes = (node for path in folder.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(record.__name__):
            yield from (field.name for field in fields(record)[: len(node.args)])
            yield from (keyword.arg for keyword in node.keywords)


def members_set_by(backend):
    yield from (f"Backend.{name}" for name in vars(type(backend)))
    yield from (
        f"Api.{f.name}" for f in fields(Api) if getattr(backend.api, f.name) != getattr(Api(), f.name)
    )
    for record in (Support, Launch):
        yield from (
            f"{record.__name__}.{name}" for name in arguments_in(ROOT / "backends" / backend.name, record)
        )


def test_no_field_of_the_protocol_serves_one_engine():
    built_in = [each for each in load_backends()[0] if type(each).__module__.startswith("launcher.backends.")]
    setters = Counter(member for backend in built_in for member in set(members_set_by(backend)))
    members = {
        f"{record.__name__}.{field.name}" for record in (Support, Launch, Api) for field in fields(record)
    }
    members |= {f"Backend.{name}" for name in Backend.__annotations__}
    assert {member for member in members if setters[member] < 2} == SET_BY_ONE
