"""Vectors as float32 arrays, which is also how base64 carries them."""

import math
from array import array
from base64 import b64decode, b64encode
from typing import TypeAlias

Vector: TypeAlias = "array[float]"  # quoted, since it takes a type argument only from Python 3.12


def decode(embedding: str | list[float]) -> Vector:
    return array("f", b64decode(embedding) if isinstance(embedding, str) else embedding)


def to_base64(vector: Vector) -> str:
    return b64encode(vector).decode()


def shorten(vector: Vector, dimensions: int, normalize: bool) -> Vector:
    start = vector[:dimensions]
    length = math.hypot(*start) if normalize else 0
    return array("f", [value / length for value in start]) if length else start


def cosine(one: Vector, other: Vector) -> float:
    lengths = math.hypot(*one) * math.hypot(*other)
    return sum(a * b for a, b in zip(one, other, strict=True)) / lengths if lengths else 0
