"""Write backends/architectures/TABLE-kernels.jsonl, from a pinned engine's own code on pretended cards.

After changing a pin, run `scripts/test --all` once, which installs the engine for the CPU, and then
`.venv/bin/python scripts/list_kernels.py TABLE` with vllm-0.35, vllm-0.19 or lmdeploy. Each takes minutes.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.engines import CACHE
from support.kernel_tables import ask_for_kernels, write_table

if __name__ == "__main__":
    table = sys.argv[1]
    python = CACHE / "environments" / table / "bin/python"
    write_table(python, table, ask_for_kernels(python, table))
