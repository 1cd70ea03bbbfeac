"""Print backends/architectures/vllm-RELEASE-drafters.txt: the drafters that a pinned vLLM runs, and for what.

After changing that pin, run it with the folder of the installed `vllm` package. It needs no GPU.
"""

import ast
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

CLASS = re.compile(r"^class (\w+)\(([^)]*)\)", re.M)


def assigned(path, name):
    """The value of the first assignment to this name."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return node.value
    return None


def registered(package, table):
    """The class that each architecture of one of the registry's tables gets."""
    node = assigned(package / "model_executor/models/registry.py", table)
    return {key.value: value.elts[1].value for key, value in zip(node.keys, node.values, strict=True) if key}


def classes_that_show_hidden_states(package):
    bases = defaultdict(set)
    for path in (*package.glob("model_executor/models/**/*.py"), *package.glob("models/**/*.py")):
        for name, listed in CLASS.findall(path.read_text()):
            bases[name] |= set(re.findall(r"\w+", listed))
    found = {"SupportsEagle3"}
    while heirs := {name for name in bases if bases[name] & found} - found:
        found |= heirs
    return found


def names(package):
    for name, kind in registered(package, "_SPECULATIVE_DECODING_MODELS").items():
        if re.search("Eagle3|DFlash", kind):
            yield f"drafter:{name}"
    showing = classes_that_show_hidden_states(package)
    for table in ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS"):
        yield from (f"model:{name}" for name, kind in registered(package, table).items() if kind in showing)
    # Older releases also want one of these words in the model's type.
    if words := assigned(package / "config/speculative.py", "aux_hidden_states_supported"):
        yield from (f"type:{word}" for word in ast.literal_eval(words))


if __name__ == "__main__":
    print(
        "# EAGLE-3 and DFlash classes, and the models that they draft for, from scripts/list_vllm_drafters.py"
    )
    print(textwrap.fill(" ".join(sorted(names(Path(sys.argv[1])))), 110, break_on_hyphens=False))
