"""Runs the scripts of tests/differential/architectures, and keeps what they write between runs."""

import subprocess
from pathlib import Path

from support.cache import code_of, made_once

SCRIPTS = Path(__file__).parents[1] / "differential/architectures"
SHARED_CODE = ("miniatures.py", "recipes.py", "references.py")


def made_by(script, python, smollm, *arguments):
    """The folder that the script has filled. It is read-only."""

    def fill(folder):
        command = [python, SCRIPTS / script, smollm, folder / "out", *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]

    code = [code_of(python, SCRIPTS / name) for name in (script, *SHARED_CODE)]
    return made_once(Path(script).stem, [str(python), arguments], code, fill) / "out"
