"""Write what llama.cpp reads and converts, from the pinned source and from conda-forge's builds.

    scripts/list_gguf_tables.py SOURCE_TREE RELEASE=LLAMA_SERVER...

Run it with Stoker's Python after changing the pin, or the releases in install/ready_build.py.
"""

import ast
import json
import re
import runpy
import sys
import textwrap
from pathlib import Path

from launcher.backends.llamacpp.install import features
from launcher.backends.llamacpp.install.features import Feature

ROOT = Path(__file__).parents[1]
TYPES = ROOT / "launcher/models/formats/gguf_types.json"
CLASS_TABLES = {"llamacpp": "TEXT_MODEL_MAP", "llamacpp-projectors": "MMPROJ_MODEL_MAP"}


def format_types(tree):
    constants = runpy.run_path(str(tree / "gguf-py/gguf/constants.py"))
    sizes = constants["GGML_QUANT_SIZES"]
    file_types = [kind for kind in constants["LlamaFileType"] if kind.name != "GUESSED"]
    return {
        "tensor types": {str(kind.value): [kind.name, *sizes[kind]] for kind in sorted(sizes)},
        "file types": {str(kind.value): kind.name.partition("_")[2] for kind in file_types},
    }


def model_classes(tree):
    """The C++ class of each architecture. One that has only a name cannot be loaded."""
    names = dict(re.findall(r'\{\s*(LLM_ARCH_\w+),\s*"([^"]+)"', (tree / "src/llama-arch.cpp").read_text()))
    factory = (tree / "src/llama-model.cpp").read_text()
    found = re.findall(r"((?:case LLM_ARCH_\w+:\s*)+)return new (llama_model_\w+)", factory)
    return {names[case]: name for cases, name in found for case in re.findall(r"LLM_ARCH_\w+", cases)}


def source_features(tree):
    vocabulary = (tree / "src/llama-vocab.cpp").read_text()
    return {
        *(Feature("architecture", name) for name in model_classes(tree) if name != "clip"),
        *(Feature("tensor type", number) for number in format_types(tree)["tensor types"]),
        *(Feature("tokenizer", name) for name in re.findall(r'tokenizer_model == "(.+?)"', vocabulary)),
        *(Feature("pre-tokenizer", name) for name in re.findall(r'tokenizer_pre == "(.+?)"', vocabulary)),
    }


def architectures_with(tree, word):
    """The architectures whose graph is built in a file that has this word."""
    declarations = (tree / "src/models/models.h").read_text()
    texts = [path.read_text() for path in tree.glob("src/models/*.cpp")]
    having = {
        name for text in texts if word in text for name in re.findall(r"(llama_model_\w+)::graph", text)
    }
    for name, body in re.findall(r"^struct (llama_model_\w+) (.*?)^};", declarations, re.M | re.S):
        borrowed = re.search(r"using graph = (llama_model_\w+)::graph", body)
        if borrowed and borrowed[1] in having:
            having.add(name)
    return sorted(name for name, class_name in model_classes(tree).items() if class_name in having)


def compared_with(tree, variable):
    """The texts that the converter's `dequant_model` compares a variable with."""
    module = ast.parse((tree / "conversion/base.py").read_text())
    (function,) = (node for node in ast.walk(module) if getattr(node, "name", None) == "dequant_model")
    comparisons = (node for node in ast.walk(function) if isinstance(node, ast.Compare))
    sides = (node.comparators[0] for node in comparisons if getattr(node.left, "id", None) == variable)
    values = (getattr(node, "value", None) for side in sides for node in ast.walk(side))
    return sorted({value for value in values if isinstance(value, str)})


def classes_that_repack(tree):
    """The checkpoints' classes whose converter keeps MXFP4 blocks as they are."""
    names = []
    for path in tree.glob("conversion/*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and "self._is_mxfp4:" in ast.unparse(node):
                calls = (call for call in node.decorator_list if ast.unparse(call.func).endswith(".register"))
                names += [argument.value for call in calls for argument in call.args]
    return sorted(names)


def converted_classes(tree, table):
    for node in ast.parse((tree / "conversion/__init__.py").read_text()).body:
        if isinstance(node, ast.AnnAssign) and node.target.id == table:
            return sorted(ast.literal_eval(node.value))
    raise LookupError(table)


def source_facts(tree):
    return {
        "runs prediction heads": architectures_with(tree, "LLM_GRAPH_TYPE_DECODER_MTP"),
        "shows hidden states": architectures_with(tree, "t_layer_inp"),
        "unpacked methods": compared_with(tree, "quant_method"),
        "unpacked compressed-tensors formats": compared_with(tree, "quant_format"),
        "repacks mxfp4": classes_that_repack(tree),
    }


def known_to(server, candidates):
    answers = {feature: features.ask(server, feature) for feature in candidates}
    assert None not in answers.values(), f"{server} gave no answer"
    return {feature for feature, is_known in answers.items() if is_known}


def added_by_each(builds):
    """For each build, oldest first, the features that the one before it lacks."""
    table = {}
    before = set()
    for build, known in builds.items():
        assert before <= known, f"{build} has lost {before - known}"
        added = known - before
        table[build] = {kind: sorted(f.name for f in added if f.kind == kind) for kind in features.REFUSALS}
        before = known
    return table


def as_text(value, indent=""):
    """JSON with each key on a line of its own, and lists filled into lines."""
    inner = f"{indent} "
    if not isinstance(value, dict):
        return textwrap.fill(json.dumps(value), 110, subsequent_indent=inner, break_on_hyphens=False)
    rows = (f"{inner}{json.dumps(key)}: {as_text(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


def main(tree, *servers):
    tree = Path(tree)
    known = source_features(tree)
    releases = sorted((int(release), Path(path)) for release, path in (text.split("=") for text in servers))
    builds = {str(release): known_to(server, known) for release, server in releases}
    table = {"builds": added_by_each({**builds, features.SOURCE: known}), **source_facts(tree)}
    features.TABLE.write_text(as_text(table) + "\n")
    TYPES.write_text(as_text(format_types(tree)) + "\n")
    for name, variable in CLASS_TABLES.items():
        names = textwrap.fill(" ".join(converted_classes(tree, variable)), 110)
        heading = f"# {variable} in the pinned llama.cpp's conversion/__init__.py"
        features.TABLE.with_name(f"{name}.txt").write_text(f"{heading}\n{names}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
