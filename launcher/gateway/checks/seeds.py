"""Gives a seed the same meaning on every engine."""

import hashlib

RANDOM = -1
SEEDS = 2**31  # Some engines keep only so many bits, or take a larger seed for "random".


def engine_seed(seed: int, reply: int = 0) -> int:
    """The seed for one of a request's replies. With `seed + reply`, two seeds would share replies."""
    if reply == 0 and 0 <= seed < SEEDS:
        return seed
    return int(hashlib.sha256(f"{seed} {reply}".encode()).hexdigest(), 16) % SEEDS
