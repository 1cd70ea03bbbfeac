"""Print backends/architectures/vllm-RELEASE-parsers.txt: the parsers that a pinned vLLM registers.

After changing that pin, run it with the folder of the installed `vllm` package. It needs no GPU.
"""

import ast
import sys
import textwrap
from pathlib import Path


def registered(module):
    for statement in ast.parse(module.read_text()).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]).endswith("_TO_REGISTER"):
            yield from ast.literal_eval(statement.value)


def main(package):
    names = [f"tool:{name}" for name in registered(package / "tool_parsers/__init__.py")]
    names += [f"reasoning:{name}" for name in registered(package / "reasoning/__init__.py")]
    print("# The parsers that this release of vLLM registers, from scripts/list_vllm_parsers.py")
    print(textwrap.fill(" ".join(sorted(names)), 110, break_on_hyphens=False))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
