"""What one request may hold. Each is above what real clients send; docs/api.md lists them."""

from launcher.gateway.upstream import Upstream
from launcher.units import KIB, MIB

LARGEST_BODY = 32 * MIB
DEEPEST_JSON = 64
MOST_JSON_VALUES = 2**20
MOST_MESSAGES = 4096
MOST_TOOLS = 512
LONGEST_NAME = 256  # of a tool or a namespace, where the gateway repeats it
MOST_STOPS = 64
LONGEST_STOP = 256
MOST_BIASES = 1024
MOST_LISTED = 1024  # in any other list of choices, words or tokens
MOST_TOP_LOGPROBS = 20
MOST_REPLIES_TO_ONE_PROMPT = 128
MOST_REPLIES = 512
MOST_INPUTS = 2048  # texts to embed, as OpenAI has it, or documents to rank
MOST_IMAGES = 100
MOST_PIXELS_IN_ALL = 64_000_000
CHARACTERS_FOR_EACH_TOKEN = 32  # Prose has four.
UNKNOWN_CONTEXT = 2**20


def most_characters(upstream: Upstream) -> int:
    """Text beyond this cannot fit the context, so it is not even tokenized."""
    return max(256 * KIB, CHARACTERS_FOR_EACH_TOKEN * (upstream.context or UNKNOWN_CONTEXT))


def largest_body(upstream: Upstream) -> int:
    if upstream.takes_images or upstream.task != "generate":
        return LARGEST_BODY
    return min(LARGEST_BODY, max(8 * MIB, 2 * most_characters(upstream)))
