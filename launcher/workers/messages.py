"""How a child tells the launcher of its progress, result or error: marked JSON lines in its output."""

import json
import os
from typing import Any

MARK = "@stoker "
UNREACHABLE = 2  # a worker's exit code, if its package channel does not answer


def send(**message: Any) -> None:
    os.write(1, f"\n{MARK}{json.dumps(message)}\n".encode())


def parse(line: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(line.removeprefix(MARK))) if line.startswith(MARK) else None
    except ValueError:
        return None
