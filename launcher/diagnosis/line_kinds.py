"""Tell a line that reports a failure from one that only mentions it."""

import re
from enum import Enum, auto


class LineKind(Enum):
    QUOTED = auto()  # Source code around a traceback, a dump of settings, or a prompt: no evidence at all.
    WARNING = auto()  # A warning or a notice, after which the engine carries on.
    PLAIN = auto()
    EXCEPTION = auto()  # An exception's own message.


_QUOTED = (
    r"│ {2,}\d+ |^ {2,}\d+ {2,}\S|^ {2,}\d+ (?:raise|if|assert) |\bexcept [\w.(]+(?:Error|Exception)"
    r"|(?:Received|Added) request|\bprompt[\"']?[:=] ?[\"']|Generated text:|\"content\": ?\""
    r"|server_args=|non-default args|args: Namespace\(|engine \(v[^)]{1,60}\) with config|: - kv +\d+:"
)
_EXCEPTION = r"(?:Error|Exception): "
_RECOVERED = (
    r"(?i)\b(?:retrying|will retry|falling back|fall(?:s|ing)? ?back to|ignore import error"
    r"|exception ignored|(?:safely|be) ignored?|ignored (?:error|exception)|trying port"
    r"|continuing (?:without|anyway)|will be (?:slower|disabled)|will default to|defaulting to"
    r"|will (?:fall ?back|dequantize)|proceeding without|will (?:use|skip)|(?:casting|switching) to"
    r"|skipping|disabling|truncating|is ignored)\b"
)
# The first level in a line counts. NCCL reports its fatal errors as WARN.
_LEVEL = (
    r"(?P<error>\b(?:ERROR|FATAL|CRITICAL|NCCL WARN)\b|(?:Error|Exception): )"
    r"|(?P<warning>\bWARN(?:ING)?\b|[Ww]arning(?::|\])|\bW\d{4} |\[W[ \d\]]|\.\d{3} W "
    r"|(?:level|name)\W{1,4}warn)"
    r"|(?P<notice>\b(?:INFO|DEBUG|TRACE)\b|level\W{1,4}(?:info|debug))"
)
# Supervisors relay their children's output as notices, whatever it says.
_RELAYED = r"(?:Error|Exception): |\bERROR\b|\berror(?::|=| loading)"


def kind_of(line: str) -> LineKind:
    if re.search(_QUOTED, line):
        return LineKind.QUOTED
    match = re.search(_LEVEL, line)
    level = match.lastgroup if match else None
    if level == "warning" or (level == "notice" and not re.search(_RELAYED, line)):
        return LineKind.WARNING
    if re.search(_EXCEPTION, line):
        return LineKind.EXCEPTION
    return LineKind.WARNING if re.search(_RECOVERED, line) else LineKind.PLAIN
