"""The texts that the tuner's own workloads are made of."""

from collections.abc import Iterator
from itertools import count, cycle

TOPICS = """tides glaciers printing railways volcanoes beekeeping telescopes bridges weaving lighthouses
    deserts clocks orchards canals maps windmills""".split()
ITEMS = "order invoice parcel ticket refund booking payment message contract delivery review account".split()
TOKENS_PER_NOTE = 20  # roughly
TOKENS_PER_FUNCTION = 70
# Its next token is sometimes plain and sometimes open, as in most text.
SAMPLE = """\
The lighthouse stood at the end of a narrow spit of land, and for more than a hundred years it had warned
ships away from the rocks. Every evening the keeper climbed the stairs, cleaned the glass and lit the lamp.
In the morning he wrote down the weather, the direction of the wind and the names of the ships that had
passed during the night. When the light was finally connected to the electric grid, there was no longer any
need for a keeper, and the house was turned into a small museum.

Water boils at 100 degrees Celsius at sea level, but at a lower temperature in the mountains, because the
pressure of the air is lower there. That is why it takes longer to cook an egg at high altitude. The same
principle explains how a pressure cooker works: it raises the boiling point, so that the food cooks faster.

def average(numbers):
    if not numbers:
        raise ValueError("the list is empty")
    total = 0
    for number in numbers:
        total += number
    return total / len(numbers)
"""


def notes(seed: str, tokens: int) -> str:
    """A text of about so many tokens. The seed is at its start, so that no other one is in a cache."""
    lines = (
        f"Note {number}: a visitor who asks about {topic} goes to room {number * 37 % 90}.\n"
        for number, topic in zip(range(tokens // TOKENS_PER_NOTE), cycle(TOPICS))
    )
    return f"{seed} Notes for the front desk.\n{''.join(lines)}"


def edit(seed: str, tokens: int) -> tuple[str, str]:
    """A prompt that any model goes on with by copying code, and the right way to go on, of so many tokens."""
    functions = _functions()
    code = "".join(next(functions) for _ in range(tokens // TOKENS_PER_FUNCTION + 1))
    begun = code[: code.index("    found")]
    header = f"{seed} The file before the change:\n```python\nLIMIT = 10\n\n{code}```\n"
    prompt = f"{header}The same file, with a limit of 20:\n```python\nLIMIT = 20\n\n{begun}   "
    return prompt, code[len(begun) + 3 :]


def beginnings(number: int) -> list[str]:
    """So many beginnings of the sample, each of which ends with a whole word."""
    ends = [end for end in range(20, len(SAMPLE)) if SAMPLE[end] == " " and not SAMPLE[end - 1].isspace()]
    number = min(number, len(ends))
    return [SAMPLE[: ends[index * len(ends) // number]] for index in range(number)]


def _functions() -> Iterator[str]:
    for number in count():
        item = ITEMS[number % len(ITEMS)]
        topic = TOPICS[number % len(TOPICS)]
        yield (
            f"def late_{item}s(shop, day):\n"
            f'    """List each {item} about {topic} that is overdue."""\n'
            f"    found = []\n"
            f"    for {item} in shop.open_{item}s():\n"
            f"        if {item}.due < day and not {item}.cancelled:\n"
            f"            found.append({item}.number)\n"
            f"    return sorted(found)[:LIMIT]\n\n"
        )
