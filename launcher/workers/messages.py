"""How a child tells the launcher of its progress, result or error: marked JSON lines in its output."""

import json
import os
import sys
from typing import Any, NoReturn

MARK = "@stoker "
UNREACHABLE = 2  # a worker's exit code, if its package channel does not answer


def send(**message: Any) -> None:
    os.write(1, f"\n{MARK}{json.dumps(message)}\n".encode())


def refuse(cause: str, message: str, fix: str) -> NoReturn:
    send(error={"cause": cause, "message": message, "fix": fix})
    sys.exit(1)


def parse(line: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(line.removeprefix(MARK))) if line.startswith(MARK) else None
    except ValueError:
        return None
